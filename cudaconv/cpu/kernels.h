// The loops that are compiled once for each instruction set. Tensors are [y][x][channel].
//
// Loads are not masked: every array must be followed by kSlack readable floats, whatever they hold. Kernels
// marked "whole vectors" also write into that slack.
#pragma once

#include <array>
#include <cstdint>

#include "cudaconv/ir/arithmetic.h"
#include "cudaconv/ir/ops.h"
#include "cudaconv/ir/step_rule.cuh"
#include "nvmatrix/random.cuh"

#if defined(__x86_64__) || defined(_M_X64)
#define CUDACONV_X86
#endif

namespace cudaconv::cpu {

using Index = std::int64_t;

inline constexpr Index kSlack = 16;

// One loop of a Contraction, with its strides in the two arrays that it walks.
struct Axis {
  Index count = 1;
  Index a_stride = 0;
  Index other_stride = 0;  // in c for a row axis, in b for a depth axis
};

// c[row][column] (+)= scale * sum over depth of a[row][depth] * b[depth][column], where a row and a depth
// each have three coordinates, outermost first, and columns are contiguous.
struct Contraction {
  const float* a = nullptr;
  const float* b = nullptr;
  float* c = nullptr;
  std::array<Axis, 3> rows;
  std::array<Axis, 3> depth;
  Index columns = 0;
  float scale = 1;
  bool accumulate = false;
  bool by_column = false;  // each column has its own a[row][depth][column]
};

struct PoolShapes {
  Pool op;
  Shape in;
  Shape out;
};

// One case of a Norm. `workspace` holds norm_workspace(shape) floats.
struct NormCase {
  Norm op;
  Shape shape;
  const float* x;
  const float* u;
  float* workspace;
};

constexpr Index padded_size(const Shape& shape) {
  return round_up(Index{shape.channels} * shape.height * shape.width, kSlack) + kSlack;
}
constexpr Index norm_workspace(const Shape& shape) { return 5 * padded_size(shape); }

// Rows of a matrix, each less `centre`.
struct Centred {
  const float* rows;
  const float* centre;
};

// Arrays of one length, end to end.
struct Runs {
  Index count;
  Index length;
};

// `count` floats in each of `copies` arrays that lie `stride` apart.
struct PartialSums {
  float* data;
  Index count;
  Index copies;
  Index stride;
};

// A Param's arrays from some element on. Those that it does not keep are null.
struct Learnt {
  float* weights;
  float* increments;
  float* squares;
  float* pending;
  float* direction;  // for an optimiser that does not move the weights itself
};

// Unless a comment says otherwise, the output may be the first input.
struct Kernels {
  const char* name;

  // c must overlap neither a nor b.
  void (*contract)(const Contraction& contraction);

  // Whole vectors. `saved` is the input or the output, as the neuron's Formula says.
  void (*neuron)(const Neuron& op, const float* x, float* y, Index count);
  void (*neuron_gradient)(const Neuron& op, const float* g, const float* saved, float* gx, Index count);
  // Whole vectors: p * x + q * z; x * z; max(x, z); g where x equals y.
  void (*blend)(float p, const float* x, float q, const float* z, float* y, Index count);
  void (*multiply)(const float* x, const float* z, float* y, Index count);
  void (*maximum)(const float* x, const float* z, float* y, Index count);
  void (*where_equal)(const float* g, const float* x, const float* y, float* gx, Index count);
  void (*dropout)(nvmatrix::RandomSequence random, float probability, const Shape& shape, const float* x,
                  float* y);

  void (*add_to_rows)(const float* x, const float* row, float* y, Index rows, Index columns);
  void (*multiply_rows)(const float* x, const float* row, float* y, Index rows, Index columns);
  void (*add_up_rows)(const float* x, float* sums, Index rows, Index columns);
  // Adds a * b of each row to `sums`.
  void (*add_up_products)(Centred a, Centred b, float* sums, Index rows, Index columns);
  // y = x * factors + addends, row by row. With a stride of 0 all rows have the same addends. They may be y.
  void (*rescale_rows)(Centred x, const float* factors, const float* addends, Index addend_stride, float* y,
                       Index rows, Index columns);

  // As a GroupNorm whose groups are the runs.
  void (*normalise_runs)(Runs runs, float epsilon, const float* x, float* y);
  void (*normalise_runs_gradient)(Runs runs, float epsilon, const float* g, const float* x, float* gx);

  // y must not overlap x, nor may gx with `one_winner`. The gradient of an average or a sum reads neither x
  // nor y.
  void (*pool)(const PoolShapes& shapes, const float* x, float* y);
  void (*pool_gradient)(const PoolShapes& shapes, const float* x, const float* y, const float* g, float* gx);

  // Whole vectors. The gradient has a term through x, a term through u, or both.
  void (*norm)(const NormCase& norm, float* y);
  void (*norm_gradient)(const NormCase& norm, bool through_x, bool through_u, const float* g, float* gx);

  // Whole vectors. Both leave the sums at zero.
  void (*update)(Optimiser optimiser, const StepRule& rule, const PartialSums& sums, const Learnt& learnt);
  void (*collect)(const PartialSums& sums, float* total);
};

// The widest that this CPU runs and the variable CUDACONVNET_CPU (avx512, avx2 or portable) allows.
const Kernels& choose_kernels();

extern const Kernels kPortableKernels;
#ifdef CUDACONV_X86
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
#endif

// Makes this thread treat denormal numbers as zero for a while. Momentum decays into them, and they can take
// a hundred times as long as other numbers.
class FlushDenormals {
 public:
  FlushDenormals();
  ~FlushDenormals();
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
  std::uint64_t saved_;
};

}  // namespace cudaconv::cpu
