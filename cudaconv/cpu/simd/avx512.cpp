#include "cudaconv/cpu/simd/prelude.h"

#ifdef CUDACONV_X86
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx2,fma"))), apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("avx512f,avx2,fma")
#define CUDACONV_FRIEND [[gnu::target("avx512f,avx2,fma")]] friend
#endif

#include "cudaconv/cpu/simd/table.h"

namespace cudaconv::cpu {
namespace {

// Some intrinsics are the masked ones because GCC 12 warns about the insides of their plain forms.
struct Avx512 {
  using V = Avx512;
  static constexpr Index kLanes = 16;
  static constexpr std::array<int, 4> kTileRows{8, 8, 8, 6};
  static constexpr __mmask16 kEvery = 0xFFFF;

  __m512 lanes;

  static __mmask16 first(Index count) { return static_cast<__mmask16>((1U << count) - 1); }

  static V all(float x) { return {_mm512_set1_ps(x)}; }
  static V load(const float* from) { return {_mm512_loadu_ps(from)}; }
  static V load(const float* from, Index count) { return {_mm512_maskz_loadu_ps(first(count), from)}; }
  void store(float* to) const { _mm512_storeu_ps(to, lanes); }
  void store(float* to, Index count) const { _mm512_mask_storeu_ps(to, first(count), lanes); }

  V operator+(V other) const { return {_mm512_add_ps(lanes, other.lanes)}; }
  V operator-(V other) const { return {_mm512_sub_ps(lanes, other.lanes)}; }
  V operator*(V other) const { return {_mm512_mul_ps(lanes, other.lanes)}; }
  V operator/(V other) const { return {_mm512_div_ps(lanes, other.lanes)}; }
  [[nodiscard]] V root() const { return {_mm512_maskz_sqrt_ps(kEvery, lanes)}; }
  [[nodiscard]] float total() const {
    __m512 sums = _mm512_add_ps(lanes, _mm512_maskz_shuffle_f32x4(kEvery, lanes, lanes, 0x4E));
    sums = _mm512_add_ps(sums, _mm512_maskz_shuffle_f32x4(kEvery, sums, sums, 0xB1));
    sums = _mm512_add_ps(sums, _mm512_maskz_permute_ps(kEvery, sums, 0x4E));
    return _mm512_cvtss_f32(_mm512_add_ps(sums, _mm512_maskz_permute_ps(kEvery, sums, 0xB1)));
  }
  static V fused(V a, V b, V c) { return {_mm512_fmadd_ps(a.lanes, b.lanes, c.lanes)}; }

  static V if_less(V a, V b, V yes, V no) {
    return {_mm512_mask_blend_ps(_mm512_cmp_ps_mask(a.lanes, b.lanes, _CMP_LT_OQ), no.lanes, yes.lanes)};
  }
  static V if_equal(V a, V b, V yes, V no) {
    return {_mm512_mask_blend_ps(_mm512_cmp_ps_mask(a.lanes, b.lanes, _CMP_EQ_OQ), no.lanes, yes.lanes)};
  }
  static V clamped(V x, V low, V high) {
    return {_mm512_maskz_min_ps(kEvery, high.lanes, _mm512_maskz_max_ps(kEvery, low.lanes, x.lanes))};
  }
  static V larger(V a, V b) {
    return {_mm512_mask_max_ps(b.lanes, _mm512_cmp_ps_mask(b.lanes, b.lanes, _CMP_ORD_Q), b.lanes, a.lanes)};
  }

  static V power_of_two(V n) { return {_mm512_maskz_scalef_ps(kEvery, _mm512_set1_ps(1), n.lanes)}; }
  static V exponent(V x) { return {_mm512_maskz_getexp_ps(kEvery, x.lanes)}; }
};

}  // namespace

constinit const Kernels kAvx512Kernels = simd::table<Avx512>("avx512");

}  // namespace cudaconv::cpu

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
