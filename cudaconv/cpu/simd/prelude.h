// Everything that the vector code uses from elsewhere.
//
// Each instruction set has one source file, which includes this header, switches the instructions on by a
// pragma, defines its vector type V and includes table.h. A compiler flag would also apply to the inline
// functions of these headers, and the linker could then hand their wide versions to code for any CPU. For the
// same reason, all that table.h brings in is a template on V.
//
// V has kLanes floats and these members:
//   all(x), load(p), load(p, count), store(p), store(p, count), + - * /, root(), fused(a, b, c) = a * b + c
//   total(), the sum of the lanes; load(p, count) gives 0 in the other lanes
//   if_less(a, b, yes, no), if_equal(a, b, yes, no), and larger(a, b) and clamped(x, low, high), which keep a
//   NaN power_of_two(n) for whole n in [-126, 127]; exponent(x) = floor(log2 x) for normal positive x
//   kTileRows[n - 1]: how many rows of n vectors fit in the registers beside their operands
#pragma once

// IWYU pragma: begin_exports
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <limits>
#include <utility>
// IWYU pragma: end_exports

#include "cudaconv/cpu/kernels.h"

#ifdef CUDACONV_X86
#include <immintrin.h>
#endif

// MSVC has no such pragma, and decides for itself.
#if defined(__GNUC__) || defined(__clang__)
#define CUDACONV_UNROLLED _Pragma("GCC unroll 16")
#define CUDACONV_INLINED [[gnu::always_inline]] inline
#define CUDACONV_PREFETCH(address) __builtin_prefetch(address)
// Stops the compiler from trading this variable for others that it derives, which would not fit the
// registers.
#define CUDACONV_OPAQUE(variable) __asm__("" : "+r"(variable))
#else
#define CUDACONV_UNROLLED
#define CUDACONV_INLINED __forceinline
#define CUDACONV_PREFETCH(address) static_cast<void>(address)
#define CUDACONV_OPAQUE(variable)
#endif
