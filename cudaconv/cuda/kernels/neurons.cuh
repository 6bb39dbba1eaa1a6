// The neurons and their gradients, as links.
#pragma once

#include "cudaconv/cuda/kernels/then.cuh"

namespace cudaconv::kernels {

enum class Function : unsigned char {
  logistic,
  relu,
  brelu,
  softrelu,
  abs,
  square,
  sqrt,
  tanh,
  linear,
  lab,
  power
};

inline constexpr float kSoftReluKnee = 4;
inline constexpr float kLabKnee = 0.0088564517F;
inline constexpr float kLabExponent = 0.3333F;
inline constexpr float kLabSlope = 7.787037F;
inline constexpr float kLabIntercept = 0.13793103F;

CUDACONV_INLINE float logistic(float x) { return 1 / (1 + exponential(-x)); }

template <class S>
struct Activate : Link<Activate<S>> {
  // The comparisons let NaN through, so that divergence shows in the cost.
  CUDACONV_INLINE static float of(float x) {
    constexpr Function f = S::function;
    if constexpr (f == Function::logistic) return logistic(x);
    if constexpr (f == Function::relu) return positive_part(x);
    if constexpr (f == Function::brelu) return x > S::a ? S::a : positive_part(x);
    if constexpr (f == Function::softrelu) return x > kSoftReluKnee ? x : logarithm_1p(exponential(x));
    if constexpr (f == Function::abs) return x < 0 ? -x : x;
    if constexpr (f == Function::square) return x * x;
    if constexpr (f == Function::sqrt) return square_root(x);
    if constexpr (f == Function::tanh) return S::a * hyperbolic_tangent(S::b * x);
    if constexpr (f == Function::linear) return S::b == 0 ? S::a * x : S::a * x + S::b;
    if constexpr (f == Function::power) return power(x, S::a);
    return (x > kLabKnee ? power(x, kLabExponent) : kLabSlope * x + kLabIntercept) + S::a;
  }

  template <int N, class B>
  CUDACONV_INLINE static void map(const B&, const Spot&, float (&values)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = of(values[i]);
  }
};

// S::Other is the neuron's input x for softrelu, abs, square and lab, and its output y for the rest.
template <class S>
struct TimesSlope : Combining<TimesSlope<S>, S> {
  CUDACONV_INLINE static float combine(float g, float other) {
    constexpr Function f = S::function;
    if constexpr (f == Function::logistic) return g * other * (1 - other);
    if constexpr (f == Function::relu) return other > 0 ? g : 0.0F;
    if constexpr (f == Function::brelu) {
      float bound = S::a;
      if constexpr (!S::Other::wide) bound = rounded_to_bf16(bound);
      return other > 0 && other < bound ? g : 0.0F;
    }
    if constexpr (f == Function::softrelu) return other > kSoftReluKnee ? g : g * logistic(other);
    if constexpr (f == Function::abs) return other > 0 ? g : -g;
    if constexpr (f == Function::square) return 2 * g * other;
    if constexpr (f == Function::sqrt) return g == 0 ? 0.0F : g / (2 * other);
    if constexpr (f == Function::tanh) {
      constexpr float inverse = S::a == 0 ? 0 : 1 / (S::a == 0 ? 1 : S::a);
      return g * S::b * (S::a - other * other * inverse);
    }
    return g * (other > kLabKnee ? kLabExponent * power(other, kLabExponent - 1) : kLabSlope);
  }
};

}  // namespace cudaconv::kernels
