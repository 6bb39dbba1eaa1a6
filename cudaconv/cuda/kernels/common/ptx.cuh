// Every instruction that plain C++ cannot spell. The kernels use no other inline assembly and no intrinsics,
// so the tests can run them on the CPU by replacing this one file.
//
// A half is a 16-bit element: bf16, which needs capability 8.0, or with CUDACONV_FP16 defined fp16.
#pragma once

#ifdef CUDACONV_FP16
#define CUDACONV_HALF "f16"
#else
#define CUDACONV_HALF "bf16"
#endif

namespace cudaconv::kernels {

using Word = unsigned;

template <int N>
struct alignas(N * 4 < 16 ? N * 4 : 16) Words {
  Word at[N];
};

// ---- Numbers ----

__device__ __forceinline__ float as_float(Word bits) { return __uint_as_float(bits); }
__device__ __forceinline__ Word as_word(float value) { return __float_as_uint(value); }
__device__ __forceinline__ float larger(float a, float b) { return fmaxf(a, b); }
__device__ __forceinline__ float magnitude(float x) { return fabsf(x); }
// max(x, 0), but NaN stays NaN.
__device__ __forceinline__ float positive_part(float x) {
#if __CUDA_ARCH__ >= 800
  float y;
  asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(y) : "f"(x));
  return y;
#else
  return x < 0 ? 0.0F : x;
#endif
}
__device__ __forceinline__ float exponential(float x) { return expf(x); }
__device__ __forceinline__ float logarithm(float x) { return logf(x); }
__device__ __forceinline__ float logarithm_1p(float x) { return log1pf(x); }
__device__ __forceinline__ float hyperbolic_tangent(float x) { return tanhf(x); }
__device__ __forceinline__ float cosine_of_turns(float x) { return cospif(2 * x); }
__device__ __forceinline__ float square_root(float x) { return sqrtf(x); }
__device__ __forceinline__ float error_complement(float x) { return erfcf(x); }
// These four hold to a few units in the last place, away from denormal numbers. A base must be positive.
__device__ __forceinline__ float power_of_two(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
__device__ __forceinline__ float power(float x, float exponent) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return power_of_two(y * exponent);
}
__device__ __forceinline__ float inverse_root(float x) {
  float y;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
__device__ __forceinline__ float quotient(float a, float b) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(b));
  return a * inverse;
}

// Byte i of the result is byte (selector >> 4i) & 7 of the eight in {a, b}.
__device__ __forceinline__ Word pick_bytes(Word a, Word b, Word selector) {
  return __byte_perm(a, b, selector);
}

// Each bit from `a` where the mask has a one, and else from `b`. The compiler would take up to three steps.
__device__ __forceinline__ Word pick_bits(Word mask, Word a, Word b) {
  Word picked;
  asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(picked) : "r"(mask), "r"(a), "r"(b));
  return picked;
}

// Sets each of the two to 0 where that half of `pair` is at most 0. It compares as equal_halves does.
__device__ __forceinline__ void clear_unless_positive(Word pair, float& low, float& high) {
  asm("{ .reg .pred p, q; setp.le.f16x2 p|q, %2, %3; selp.f32 %0, 0f00000000, %0, p; "
      "selp.f32 %1, 0f00000000, %1, q; }"
      : "+f"(low), "+f"(high)
      : "r"(pair), "r"(0));
}

// 0xFFFF in each half where a and b are equal as float16. That suits small integers, and bf16 below 2^121.
__device__ __forceinline__ Word equal_halves(Word a, Word b) {
  Word mask;
  asm("set.eq.u32.f16x2 %0, %1, %2;" : "=r"(mask) : "r"(a), "r"(b));
  return mask;
}

#ifdef CUDACONV_FP16
inline constexpr Word kOnes = 0x3C003C00;

__device__ __forceinline__ float low_half(Word pair) {
  float value;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; cvt.f32.f16 %0, low; }" : "=f"(value) : "r"(pair));
  return value;
}
__device__ __forceinline__ float high_half(Word pair) {
  float value;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; cvt.f32.f16 %0, high; }" : "=f"(value) : "r"(pair));
  return value;
}
#else
inline constexpr Word kOnes = 0x3F803F80;

__device__ __forceinline__ float low_half(Word pair) { return as_float(pair << 16U); }
__device__ __forceinline__ float high_half(Word pair) { return as_float(pair & 0xFFFF0000U); }
#endif

// Rounds to the nearest even. What is too large becomes infinite.
__device__ __forceinline__ Word pack_halves(float low, float high) {
  Word pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn." CUDACONV_HALF "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
  asm("{ .reg .b16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high}; }"
      : "=r"(pair)
      : "f"(low), "f"(high));
#endif
  return pair;
}

__device__ __forceinline__ Word add_halves(Word a, Word b) {
  Word sum;
  asm("fma.rn." CUDACONV_HALF "x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(kOnes), "r"(b));
  return sum;
}

// In both of these NaN wins.
#if __CUDA_ARCH__ >= 800
__device__ __forceinline__ Word larger_halves(Word a, Word b) {
  Word most;
  asm("max.NaN." CUDACONV_HALF "x2 %0, %1, %2;" : "=r"(most) : "r"(a), "r"(b));
  return most;
}

__device__ __forceinline__ Word smaller_halves(Word a, Word b) {
  Word least;
  asm("min.NaN." CUDACONV_HALF "x2 %0, %1, %2;" : "=r"(least) : "r"(a), "r"(b));
  return least;
}
#else
__device__ __forceinline__ Word larger_halves(Word a, Word b) {
  Word greater;
  asm("set.gt.u32.f16x2 %0, %1, %2;" : "=r"(greater) : "r"(a), "r"(b));
  const Word takes_a = greater | ~equal_halves(a, a);
  return (a & takes_a) | (b & ~takes_a);
}

__device__ __forceinline__ Word smaller_halves(Word a, Word b) {
  constexpr Word kSigns = 0x80008000U;
  return larger_halves(a ^ kSigns, b ^ kSigns) ^ kSigns;
}
#endif

// ---- Threads ----

__device__ __forceinline__ int thread_index() { return static_cast<int>(threadIdx.x); }
__device__ __forceinline__ int block_x() { return static_cast<int>(blockIdx.x); }
__device__ __forceinline__ int block_y() { return static_cast<int>(blockIdx.y); }
__device__ __forceinline__ void sync_all_threads() { __syncthreads(); }
template <int Threads>
__device__ __forceinline__ void sync_first_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(Threads) : "memory");
}
// Unlike a return, it also skips the kernel's later parts.
__device__ __forceinline__ void exit_thread() { asm volatile("exit;" ::: "memory"); }
// No load or store is moved across it, or left out on account of what lies beyond it.
__device__ __forceinline__ void keep_memory() { asm volatile("" ::: "memory"); }
__device__ __forceinline__ void assume(bool fact) { __builtin_assume(fact); }
__device__ __forceinline__ void sync_warp() { __syncwarp(); }
// For a value that all lanes share. The compiler then knows that they do.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(0xFFFFFFFF, value, 0); }
// What follows from the result is not moved out of a loop, where it would take registers.
__device__ __forceinline__ int afresh(int value) {
  asm volatile("" : "+r"(value));
  return value;
}
// Constants that are added to the result stay apart from it, and so become parts of the loads.
__device__ __forceinline__ const char* opaque(const char* address) {
  asm("" : "+l"(address));
  return address;
}
__device__ __forceinline__ float from_lane_xor(float value, int mask) {
  return __shfl_xor_sync(0xFFFFFFFF, value, mask);
}
__device__ __forceinline__ void pause(int cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) {
  }
}
// One clock for the whole GPU. Before capability 9.0 it advances a microsecond at a time.
__device__ __forceinline__ long long nanoseconds() {
  long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Moves registers from one warpgroup of three to the other two, which have 504 in all; only capability 9.0.
template <int Kept>
__device__ __forceinline__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Kept));
}
template <int Kept>
__device__ __forceinline__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"((504 - Kept) / 2));
}

// True in one lane of a whole warp. What that lane then works out can stay in uniform registers, where bulk
// copies want their operands. Capability 9.0.
__device__ __forceinline__ bool is_elected() {
  Word elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

// Programmatic dependent launch; capability 9.0.
__device__ __forceinline__ void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
__device__ __forceinline__ void wait_for_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

__device__ __forceinline__ void prefetch(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

// To global memory. The compiler would branch around each such store, and work its address out afresh.
__device__ __forceinline__ void store_if(bool wanted, void* to, Word word) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], %2; }" ::"r"(wanted ? 1 : 0),
               "l"(__cvta_generic_to_global(to)), "r"(word));
}
__device__ __forceinline__ void store_if(bool wanted, void* to, const Words<2>& words) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(wanted ? 1 : 0),
      "l"(__cvta_generic_to_global(to)), "r"(words.at[0]), "r"(words.at[1]));
}

// Likewise from global memory, or else 0.
__device__ __forceinline__ Word load_if(bool wanted, const void* from) {
  Word word = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.b32 %0, [%2]; }"
               : "+r"(word)
               : "r"(wanted ? 1 : 0), "l"(__cvta_generic_to_global(from)));
  return word;
}

// ---- Shared memory ----

// The block's dynamic shared memory, aligned to 128 bytes.
__device__ __forceinline__ char* shared_memory() {
  extern __shared__ __align__(128) char dynamic_shared[];
  return dynamic_shared;
}

__device__ __forceinline__ Word shared_address(int offset) {
  return static_cast<Word>(__cvta_generic_to_shared(shared_memory())) + offset;
}

// As store_if.
__device__ __forceinline__ void store_shared_if(bool wanted, int offset, Word word) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.shared.b32 [%1], %2; }" ::"r"(wanted ? 1 : 0),
               "r"(shared_address(offset)), "r"(word));
}

inline constexpr bool kHasAsyncCopies = __CUDA_ARCH__ >= 800;

// Starts copying 16 bytes to shared memory.
__device__ __forceinline__ void copy_async(int offset, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(offset)), "l"(from)
               : "memory");
}

__device__ __forceinline__ void commit_copies() {
  if constexpr (kHasAsyncCopies) asm volatile("cp.async.commit_group;" ::: "memory");
}

// Until at most Pending of this thread's committed groups are unfinished.
template <int Pending>
__device__ __forceinline__ void wait_for_copies() {
  if constexpr (kHasAsyncCopies) asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// ---- Bulk copies and their 8-byte barriers; capability 9.0 ----

// A barrier's phase ends once it has had `arrivals`, and all the bytes that they announced have landed.
__device__ __forceinline__ void init_barrier(int barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals)
               : "memory");
}

__device__ __forceinline__ void arrive(int barrier, int times) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(times)
               : "memory");
}

__device__ __forceinline__ void arrive_announcing(int barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(bytes)
               : "memory");
}

// Phases count from 0. The barrier tells only odd from even, so the one before must be known to have ended.
__device__ __forceinline__ void wait_for_phase(int barrier, int phase) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; "
      "}" ::"r"(shared_address(barrier)),
      "r"(phase & 1)
      : "memory");
}

// Orders ordinary writes to shared memory before bulk copies to it.
__device__ __forceinline__ void fence_bulk_copies() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// On capability 12.0, a copy to a cluster compiles to a call into the driver. The other name needs
// NVRTC 12.8, as these capabilities do anyway.
#if __CUDA_ARCH__ >= 1000
#define CUDACONV_OWN_SHARED "shared::cta"
#else
#define CUDACONV_OWN_SHARED "shared::cluster"
#endif

// The source must not have been written by this kernel, which would need a far slower fence.
__device__ __forceinline__ void copy_bulk(int offset, const void* from, int bytes, int barrier) {
  asm volatile("cp.async.bulk." CUDACONV_OWN_SHARED
               ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(shared_address(offset)),
               "l"(from), "r"(bytes), "r"(shared_address(barrier))
               : "memory");
}

// ---- Tensor cores. A whole warp calls each of these together. ----

// Loads N (2 or 4) 8x8 matrices of 16-bit values. Lane 8i + r gives the offset of row r of matrix i. Lane l
// receives, of each matrix or its transpose, row l / 4 at columns 2 (l % 4) and 2 (l % 4) + 1.
template <int N, bool Transposed>
__device__ __forceinline__ Words<N> load_matrices(int offset) {
  Words<N> m;
  const Word address = shared_address(offset);
  if constexpr (N == 4 && Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.at[0]), "=r"(m.at[1]), "=r"(m.at[2]), "=r"(m.at[3])
                 : "r"(address));
  } else if constexpr (N == 4) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.at[0]), "=r"(m.at[1]), "=r"(m.at[2]), "=r"(m.at[3])
                 : "r"(address));
  } else if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(m.at[0]), "=r"(m.at[1])
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(m.at[0]), "=r"(m.at[1])
                 : "r"(address));
  }
  return m;
}

// Transposes an 8x8 matrix that is spread over the warp as load_matrices leaves it.
__device__ __forceinline__ Word transpose_matrix(Word matrix) {
  Word transposed;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(matrix));
  return transposed;
}

// sums (16 x 8) += a (16 x 16) * b (16 x 8), in halves with float32 sums.
//   a: matrices [m][k] for (m, k) from (0, 0), (8, 0), (0, 8), (8, 8).   b0, b1: [n][k] for k from 0, 8.
//   Lane l holds the sums of columns 2 (l % 4) and 2 (l % 4) + 1: in row l / 4, then in row l / 4 + 8.
__device__ __forceinline__ void multiply_add(float (&sums)[4], const Words<4>& a, Word b0, Word b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32." CUDACONV_HALF "." CUDACONV_HALF
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1));
#else
  // Turing reduces 8 at a time.
#pragma unroll
  for (int k = 0; k < 2; ++k) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.at[2 * k]), "r"(a.at[2 * k + 1]), "r"(k == 0 ? b0 : b1));
  }
#endif
}

// ---- Products by a warpgroup: four warps that call these together. Only capability 9.0 has them. ----

// Where shared memory starts, as descriptors count it. The compiler may keep shared_address in an ordinary
// register, and would then move every descriptor from there to the uniform registers that products read.
__device__ __forceinline__ Word descriptor_origin() {
  Word origin;
  asm volatile("{ .reg .u64 a; cvta.to.shared.u64 a, %1; cvt.u32.u64 %0, a; and.b32 %0, %0, 0x3FFFF; }"
               : "=r"(origin)
               : "l"(shared_memory()));
  return origin;
}

// A 16 x N operand in shared memory, made of 8x8 matrices that lie `k_stride` and `n_stride` bytes apart.
struct SharedOperand {
  Word low;
  Word high;

  __device__ __forceinline__ SharedOperand(int offset, int k_stride, int n_stride)
      : low(((descriptor_origin() + offset) >> 4U) + (static_cast<Word>(k_stride) << 12U)),
        high(n_stride / 16) {}

  [[nodiscard]] __device__ __forceinline__ SharedOperand moved_by(int bytes) const {
    SharedOperand moved = *this;
    moved.low += bytes / 16;
    return moved;
  }
};

// From here to finish_products, nothing else may touch the products' registers.
__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
// Until at most Pending of the committed groups are unfinished.
template <int Pending = 0>
__device__ __forceinline__ void finish_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving other uses of the sums across the calls above.
template <int N>
__device__ __forceinline__ void pin(float (&sums)[N][4]) {
#pragma unroll
  for (int n = 0; n < N; ++n)
    asm volatile("" : "+f"(sums[n][0]), "+f"(sums[n][1]), "+f"(sums[n][2]), "+f"(sums[n][3]));
}

// The instruction names each register, so every width needs a text of its own.
#define CUDACONV_NAMES_1 "%5, %6, %7, %8"
#define CUDACONV_NAMES_2 CUDACONV_NAMES_1 ", %9, %10, %11, %12"
#define CUDACONV_NAMES_3 CUDACONV_NAMES_2 ", %13, %14, %15, %16"
#define CUDACONV_NAMES_4 CUDACONV_NAMES_3 ", %17, %18, %19, %20"
#define CUDACONV_NAMES_5 CUDACONV_NAMES_4 ", %21, %22, %23, %24"
#define CUDACONV_NAMES_6 CUDACONV_NAMES_5 ", %25, %26, %27, %28"
#define CUDACONV_NAMES_7 CUDACONV_NAMES_6 ", %29, %30, %31, %32"
#define CUDACONV_NAMES_8 CUDACONV_NAMES_7 ", %33, %34, %35, %36"
#define CUDACONV_NAMES_9 CUDACONV_NAMES_8 ", %37, %38, %39, %40"
#define CUDACONV_NAMES_10 CUDACONV_NAMES_9 ", %41, %42, %43, %44"
#define CUDACONV_NAMES_11 CUDACONV_NAMES_10 ", %45, %46, %47, %48"
#define CUDACONV_NAMES_12 CUDACONV_NAMES_11 ", %49, %50, %51, %52"
#define CUDACONV_NAMES_13 CUDACONV_NAMES_12 ", %53, %54, %55, %56"
#define CUDACONV_NAMES_14 CUDACONV_NAMES_13 ", %57, %58, %59, %60"
#define CUDACONV_NAMES_15 CUDACONV_NAMES_14 ", %61, %62, %63, %64"
#define CUDACONV_NAMES_16 CUDACONV_NAMES_15 ", %65, %66, %67, %68"
#define CUDACONV_SUMS_OF(n) "+f"(sums[n][0]), "+f"(sums[n][1]), "+f"(sums[n][2]), "+f"(sums[n][3])
#define CUDACONV_SUMS_1 CUDACONV_SUMS_OF(0)
#define CUDACONV_SUMS_2 CUDACONV_SUMS_1, CUDACONV_SUMS_OF(1)
#define CUDACONV_SUMS_3 CUDACONV_SUMS_2, CUDACONV_SUMS_OF(2)
#define CUDACONV_SUMS_4 CUDACONV_SUMS_3, CUDACONV_SUMS_OF(3)
#define CUDACONV_SUMS_5 CUDACONV_SUMS_4, CUDACONV_SUMS_OF(4)
#define CUDACONV_SUMS_6 CUDACONV_SUMS_5, CUDACONV_SUMS_OF(5)
#define CUDACONV_SUMS_7 CUDACONV_SUMS_6, CUDACONV_SUMS_OF(6)
#define CUDACONV_SUMS_8 CUDACONV_SUMS_7, CUDACONV_SUMS_OF(7)
#define CUDACONV_SUMS_9 CUDACONV_SUMS_8, CUDACONV_SUMS_OF(8)
#define CUDACONV_SUMS_10 CUDACONV_SUMS_9, CUDACONV_SUMS_OF(9)
#define CUDACONV_SUMS_11 CUDACONV_SUMS_10, CUDACONV_SUMS_OF(10)
#define CUDACONV_SUMS_12 CUDACONV_SUMS_11, CUDACONV_SUMS_OF(11)
#define CUDACONV_SUMS_13 CUDACONV_SUMS_12, CUDACONV_SUMS_OF(12)
#define CUDACONV_SUMS_14 CUDACONV_SUMS_13, CUDACONV_SUMS_OF(13)
#define CUDACONV_SUMS_15 CUDACONV_SUMS_14, CUDACONV_SUMS_OF(14)
#define CUDACONV_SUMS_16 CUDACONV_SUMS_15, CUDACONV_SUMS_OF(15)
#define CUDACONV_PRODUCT(planes, width, last)                                                          \
  if constexpr (Planes == (planes)) {                                                                  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." CUDACONV_HALF "." CUDACONV_HALF \
                 " {" CUDACONV_NAMES_##planes "}, {%0, %1, %2, %3}, %4, 1, 1, 1, %" #last ";"          \
                 : "+r"(a.at[0]), "+r"(a.at[1]), "+r"(a.at[2]), "+r"(a.at[3]), "+l"(descriptor),       \
                   CUDACONV_SUMS_##planes                                                              \
                 : "n"(Transposed ? 1 : 0));                                                           \
  }

// Starts what multiply_add would do for each of `Planes` (1 to 16) matrices along n. Each warp has its own
// `a`. The matrices of `b` are [n][k], or if Transposed [k][n].
template <int Planes, bool Transposed>
__device__ __forceinline__ void start_product(float (*sums)[4], Words<4> a, const SharedOperand& b) {
  unsigned long long descriptor = static_cast<unsigned long long>(b.high) << 32U | b.low;
  CUDACONV_PRODUCT(1, 8, 9)
  CUDACONV_PRODUCT(2, 16, 13)
  CUDACONV_PRODUCT(3, 24, 17)
  CUDACONV_PRODUCT(4, 32, 21)
  CUDACONV_PRODUCT(5, 40, 25)
  CUDACONV_PRODUCT(6, 48, 29)
  CUDACONV_PRODUCT(7, 56, 33)
  CUDACONV_PRODUCT(8, 64, 37)
  CUDACONV_PRODUCT(9, 72, 41)
  CUDACONV_PRODUCT(10, 80, 45)
  CUDACONV_PRODUCT(11, 88, 49)
  CUDACONV_PRODUCT(12, 96, 53)
  CUDACONV_PRODUCT(13, 104, 57)
  CUDACONV_PRODUCT(14, 112, 61)
  CUDACONV_PRODUCT(15, 120, 65)
  CUDACONV_PRODUCT(16, 128, 69)
}

}  // namespace cudaconv::kernels
