#include "cudaconv/cpu/simd/prelude.h"

#ifdef CUDACONV_X86
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("avx2,fma")
#define CUDACONV_FRIEND [[gnu::target("avx2,fma")]] friend
#endif

#include "cudaconv/cpu/simd/table.h"

namespace cudaconv::cpu {
namespace {

struct Avx2 {
  using V = Avx2;
  static constexpr Index kLanes = 8;
  static constexpr std::array<int, 2> kTileRows{8, 6};

  __m256 lanes;

  static __m256i first(Index count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(count)),
                              _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
  }

  static V all(float x) { return {_mm256_set1_ps(x)}; }
  static V load(const float* from) { return {_mm256_loadu_ps(from)}; }
  static V load(const float* from, Index count) { return {_mm256_maskload_ps(from, first(count))}; }
  void store(float* to) const { _mm256_storeu_ps(to, lanes); }
  void store(float* to, Index count) const {
    if (count == kLanes) return store(to);
    // In pieces, since a masked store takes AMD's processors many cycles.
    __m128 rest = _mm256_castps256_ps128(lanes);
    if ((count & 4) != 0) {
      _mm_storeu_ps(to, rest);
      rest = _mm256_extractf128_ps(lanes, 1);
      to += 4;
    }
    if ((count & 2) != 0) {
      _mm_storeu_si64(to, _mm_castps_si128(rest));
      rest = _mm_movehl_ps(rest, rest);
      to += 2;
    }
    if ((count & 1) != 0) _mm_store_ss(to, rest);
  }

  V operator+(V other) const { return {_mm256_add_ps(lanes, other.lanes)}; }
  V operator-(V other) const { return {_mm256_sub_ps(lanes, other.lanes)}; }
  V operator*(V other) const { return {_mm256_mul_ps(lanes, other.lanes)}; }
  V operator/(V other) const { return {_mm256_div_ps(lanes, other.lanes)}; }
  [[nodiscard]] V root() const { return {_mm256_sqrt_ps(lanes)}; }
  [[nodiscard]] float total() const {
    const __m128 four = _mm_add_ps(_mm256_castps256_ps128(lanes), _mm256_extractf128_ps(lanes, 1));
    const __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
  }
  static V fused(V a, V b, V c) { return {_mm256_fmadd_ps(a.lanes, b.lanes, c.lanes)}; }

  static V if_less(V a, V b, V yes, V no) {
    return {_mm256_blendv_ps(no.lanes, yes.lanes, _mm256_cmp_ps(a.lanes, b.lanes, _CMP_LT_OQ))};
  }
  static V if_equal(V a, V b, V yes, V no) {
    return {_mm256_blendv_ps(no.lanes, yes.lanes, _mm256_cmp_ps(a.lanes, b.lanes, _CMP_EQ_OQ))};
  }
  static V clamped(V x, V low, V high) {
    return {_mm256_min_ps(high.lanes, _mm256_max_ps(low.lanes, x.lanes))};
  }
  static V larger(V a, V b) {
    return {_mm256_or_ps(_mm256_max_ps(b.lanes, a.lanes), _mm256_cmp_ps(b.lanes, b.lanes, _CMP_UNORD_Q))};
  }

  static V power_of_two(V n) {
    return {_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtps_epi32((n + all(127)).lanes), 23))};
  }
  static V exponent(V x) {
    return V{_mm256_cvtepi32_ps(_mm256_srli_epi32(_mm256_castps_si256(x.lanes), 23))} - all(127);
  }
};

}  // namespace

constinit const Kernels kAvx2Kernels = simd::table<Avx2>("avx2");

}  // namespace cudaconv::cpu

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
