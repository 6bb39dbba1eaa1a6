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
  gelu,
  silu,
  log,
  drelu,
  power,
  // For results that will be rounded to bf16.
  quick_gelu,
  quick_silu,
};

inline constexpr float kSoftReluKnee = 4;
inline constexpr float kLabKnee = 0.0088564517F;
inline constexpr float kLabExponent = 0.3333F;
inline constexpr float kLabSlope = 7.787037F;
inline constexpr float kLabIntercept = 0.13793103F;

CUDACONV_INLINE float logistic(float x) { return 1 / (1 + exponential(-x)); }
CUDACONV_INLINE float quick_logistic(float x) { return quotient(1, 1 + power_of_two(x * -1.44269504F)); }

// The standard normal distribution function.
CUDACONV_INLINE float normal_below(float x) { return 0.5F * error_complement(x * -0.70710678F); }

// The quick GELU works from the tail at t = |x|, whose logarithm is nearly a polynomial. The fits keep value
// and slope within a relative 2e-4 wherever they exceed 1e-3, and their last terms take the tail to 0 beyond.
CUDACONV_INLINE float two_to_polynomial(float t, const float (&terms)[6]) {
  float sum = terms[5];
#pragma unroll
  for (int i = 4; i >= 0; --i) sum = sum * t + terms[i];
  return power_of_two(sum);
}

CUDACONV_INLINE float quick_gelu(float x) {
  const float t = magnitude(x);
  return positive_part(x) - t * two_to_polynomial(t, {-1.00005995F, -1.15005F, -0.462148698F, -0.0497656956F,
                                                      6.30344918e-3F, -3.71795771e-4F});
}

// The slopes at x and -x add up to 1, and the one at -t has a single root.
CUDACONV_INLINE float quick_gelu_slope(float x) {
  const float t = magnitude(x);
  const float beyond_half =
      0.5F + (t - 0.751791525F) * two_to_polynomial(t, {-0.588600549F, -0.379342056F, -0.572995126F,
                                                        -0.0400445432F, 6.31974359e-3F, -4.25748874e-4F});
  return 0.5F + as_float(as_word(beyond_half) ^ (as_word(x) & 0x80000000U));
}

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
    if constexpr (f == Function::gelu) return x * normal_below(x);
    if constexpr (f == Function::quick_gelu) return quick_gelu(x);
    if constexpr (f == Function::silu) return x * logistic(x);
    if constexpr (f == Function::quick_silu) return x * quick_logistic(x);
    if constexpr (f == Function::log) return logarithm(S::a + x);
    if constexpr (f == Function::drelu) return x - S::a * hyperbolic_tangent(x / S::a);
    if constexpr (f == Function::power) return power(x, S::a);
    return (x > kLabKnee ? power(x, kLabExponent) : kLabSlope * x + kLabIntercept) + S::a;
  }

  template <int N, class B>
  CUDACONV_INLINE static void map(const B&, const Spot&, float (&values)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = of(values[i]);
  }
};

// S::Other is the neuron's input or its output, as slope_needs_input says.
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
    if constexpr (f == Function::gelu) {
      return g * (normal_below(other) + other * 0.39894228F * exponential(-0.5F * other * other));
    }
    if constexpr (f == Function::quick_gelu) return g * quick_gelu_slope(other);
    if constexpr (f == Function::silu || f == Function::quick_silu) {
      const float gate = f == Function::silu ? logistic(other) : quick_logistic(other);
      return g * gate * (1 + other * (1 - gate));
    }
    if constexpr (f == Function::log) return g == 0 ? 0.0F : g / (S::a + other);
    if constexpr (f == Function::drelu) {
      const float root = hyperbolic_tangent(other / S::a);
      return g * root * root;
    }
    return g * (other > kLabKnee ? kLabExponent * power(other, kLabExponent - 1) : kLabSlope);
  }
};

}  // namespace cudaconv::kernels
