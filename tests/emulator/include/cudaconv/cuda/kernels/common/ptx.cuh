// The emulated twin of the project's file of this name, which says what each function means.
#pragma once

#include "device.h"

namespace cudaconv::kernels {

using Word = unsigned;

template <int N>
struct alignas(N * 4 < 16 ? N * 4 : 16) Words {
  Word at[N];
};

// ---- Numbers ----

inline float as_float(Word bits) { return __builtin_bit_cast(float, bits); }
inline Word as_word(float value) { return __builtin_bit_cast(Word, value); }
inline float larger(float a, float b) { return a > b || b != b ? a : b; }
inline float magnitude(float x) { return __builtin_fabsf(x); }
inline float positive_part(float x) { return x <= 0 ? 0.0F : x; }
inline float exponential(float x) { return expf(x); }
inline float logarithm(float x) { return logf(x); }
inline float logarithm_1p(float x) { return log1pf(x); }
inline float hyperbolic_tangent(float x) { return tanhf(x); }
inline float cosine_of_turns(float x) { return cosf(6.2831853F * x); }
inline float square_root(float x) { return sqrtf(x); }
inline float error_complement(float x) { return __builtin_erfcf(x); }
inline float power_of_two(float x) { return __builtin_exp2f(x); }
inline float power(float x, float exponent) { return x < 0 ? __builtin_nanf("") : powf(x, exponent); }
inline float inverse_root(float x) { return 1 / square_root(x); }
inline float quotient(float a, float b) { return a / b; }

inline Word pick_bytes(Word a, Word b, Word selector) {
  const unsigned long long bytes = static_cast<unsigned long long>(b) << 32 | a;
  Word picked = 0;
  for (int i = 0; i < 4; ++i) picked |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return picked;
}

inline Word pick_bits(Word mask, Word a, Word b) { return (a & mask) | (b & ~mask); }

inline void clear_unless_positive(Word pair, float& low, float& high) {
  const auto half = [](Word bits) { return __builtin_bit_cast(_Float16, static_cast<unsigned short>(bits)); };
  if (half(pair) <= 0) low = 0;
  if (half(pair >> 16) <= 0) high = 0;
}

namespace halves {

inline Word equal(Word a, Word b) {
  const bool is_nan = (a & 0x7FFF) > 0x7C00;
  return (a == b && !is_nan) || ((a | b) & 0x7FFF) == 0 ? 0xFFFF : 0;
}

#ifdef CUDACONV_FP16
inline constexpr bool kIsFp16 = true;
inline Word rounded(float value) { return __builtin_bit_cast(unsigned short, static_cast<_Float16>(value)); }
inline float widened(Word half) { return __builtin_bit_cast(_Float16, static_cast<unsigned short>(half)); }
#else
inline constexpr bool kIsFp16 = false;
inline Word rounded(float value) {
  const Word bits = as_word(value);
  return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
inline float widened(Word half) { return as_float(half << 16); }
#endif

inline Word sum(Word a, Word b) { return rounded(widened(a) + widened(b)); }

inline Word most(Word a, Word b) {
  const float x = widened(a);
  const float y = widened(b);
  if (x != x || y != y) return 0x7FFF;
  if (x == y) return a & b;  // +0 beats -0
  return x > y ? a : b;
}

template <Word (*Function)(Word, Word)>
Word each(Word a, Word b) {
  return Function(a & 0xFFFF, b & 0xFFFF) | Function(a >> 16, b >> 16) << 16;
}

}  // namespace halves

inline constexpr Word kOnes = halves::kIsFp16 ? 0x3C003C00 : 0x3F803F80;
inline float low_half(Word pair) { return halves::widened(pair); }
inline float high_half(Word pair) { return halves::widened(pair >> 16); }
inline Word equal_halves(Word a, Word b) { return halves::each<halves::equal>(a, b); }
inline Word pack_halves(float low, float high) { return halves::rounded(low) | halves::rounded(high) << 16; }
inline Word add_halves(Word a, Word b) { return halves::each<halves::sum>(a, b); }
inline Word larger_halves(Word a, Word b) { return halves::each<halves::most>(a, b); }
inline Word smaller_halves(Word a, Word b) {
  constexpr Word kSigns = 0x80008000U;
  return larger_halves(a ^ kSigns, b ^ kSigns) ^ kSigns;
}

// ---- Threads ----

inline int thread_index() { return static_cast<int>(threadIdx.x); }
inline int block_x() { return static_cast<int>(blockIdx.x); }
inline int block_y() { return static_cast<int>(blockIdx.y); }
inline void sync_all_threads() { emulator::sync_threads(static_cast<int>(blockDim.x)); }
template <int Threads>
void sync_first_threads() {
  emulator::sync_threads(Threads);
}
inline void store_if(bool wanted, void* to, Word word) {
  if (wanted) *static_cast<Word*>(to) = word;
}
inline void store_if(bool wanted, void* to, const Words<2>& words) {
  if (wanted) *static_cast<Words<2>*>(to) = words;
}
inline Word load_if(bool wanted, const void* from) { return wanted ? *static_cast<const Word*>(from) : 0; }
inline const char* opaque(const char* address) { return address; }
inline int afresh(int value) { return value; }
// The parts of a kernel are one function here, which then returns.
inline void exit_thread() {}
inline void keep_memory() {}
inline void assume(bool fact) {
  if (!fact) __builtin_trap();
}
inline void sync_warp() { emulator::from_lane(0, 0); }
inline bool is_elected() { return threadIdx.x % 32 == 0; }
inline int uniform(int value) { return static_cast<int>(emulator::from_lane(value, 0)); }
inline float from_lane_xor(float value, int mask) {
  return as_float(emulator::from_lane(as_word(value), (thread_index() ^ mask) & 31));
}
inline void pause(int) {}
inline long long nanoseconds() { return static_cast<long long>(__builtin_ia32_rdtsc()); }

template <int Kept>
void give_up_registers() {}
template <int Kept>
void take_registers() {}

// Emulated kernels never overlap.
inline void let_next_kernel_start() {}
inline void wait_for_previous_kernel() {}

inline void prefetch(const void*) {}

// ---- Shared memory ----

inline char* shared_memory() { return emulator::place.shared; }
inline void store_shared_if(bool wanted, int offset, Word word) {
  store_if(wanted, shared_memory() + offset, word);
}
inline Word shared_address(int offset) { return offset; }

inline constexpr bool kHasAsyncCopies = __CUDA_ARCH__ >= 800;

using emulator::commit_copies;
using emulator::copy_async;

template <int Pending>
void wait_for_copies() {
  emulator::wait_for_copies(Pending);
}

// ---- Bulk copies ----

using emulator::arrive_announcing;
using emulator::copy_bulk;
using emulator::init_barrier;
using emulator::wait_for_phase;

inline void arrive(int barrier, int times) {
  for (int i = 0; i < times; ++i) arrive_announcing(barrier, 0);
}
inline void fence_bulk_copies() {}

// ---- Tensor cores ----

template <int N, bool Transposed>
Words<N> load_matrices(int offset) {
  Words<N> m;
  emulator::load_matrices(m.at, N, Transposed, offset);
  return m;
}

using emulator::transpose_matrix;

inline void multiply_add(float (&sums)[4], const Words<4>& a, Word b0, Word b1) {
  const Word words[] = {a.at[0], a.at[1], a.at[2], a.at[3], b0, b1};
  float operands[12];
  for (int i = 0; i < 12; ++i) operands[i] = i % 2 == 0 ? low_half(words[i / 2]) : high_half(words[i / 2]);
  emulator::multiply_add(sums, operands, operands + 8);
}

// ---- Products by a warpgroup. Here each warp does its share by itself, and at once. ----

struct SharedOperand {
  int offset;
  int k_stride;
  int n_stride;

  [[nodiscard]] SharedOperand moved_by(int bytes) const { return {offset + bytes, k_stride, n_stride}; }
};

inline void begin_products() {}
inline void commit_products() {}
template <int Pending = 0>
void finish_products() {}

template <int N>
void pin(float (&)[N][4]) {}

template <int Planes, bool Transposed>
void start_product(float (*sums)[4], Words<4> a, const SharedOperand& b) {
  const int lane = thread_index() % 16;
  for (int n = 0; n < Planes; ++n) {
    const Words<2> halves =
        load_matrices<2, Transposed>(b.offset + n * b.n_stride + lane / 8 * b.k_stride + lane % 8 * 16);
    multiply_add(sums[n], a, halves.at[0], halves.at[1]);
  }
}

}  // namespace cudaconv::kernels
