// Exponentials and logarithms of vectors, good to a few units in the last place. NaN goes through them all.
#pragma once

#include "cudaconv/cpu/simd/prelude.h"

namespace cudaconv::cpu::simd {

// ln 2 in two parts, the first so short that its product with an exponent is exact.
inline constexpr float kLn2High = 0x1.62ep-1F;
inline constexpr float kLn2Low = 3.19461849e-5F;

template <class V>
V clamped(V x, float low, float high) {
  return V::clamped(x, V::all(low), V::all(high));
}

// e^x - minus, without cancellation near x = 0 when `minus` is 1. Saturates at e^-87 and e^88.
template <class V>
inline V exp_minus(V x, float minus) {
  x = clamped(x, -87, 88);
  const V rounder = V::all(0x1.8p23F);
  const V n = V::fused(x, V::all(1.44269504F), rounder) - rounder;
  const V r = V::fused(n, V::all(-kLn2Low), V::fused(n, V::all(-kLn2High), x));
  V series = V::fused(r, V::all(1.0F / 5040), V::all(1.0F / 720));
  series = V::fused(r, series, V::all(1.0F / 120));
  series = V::fused(r, series, V::all(1.0F / 24));
  series = V::fused(r, series, V::all(1.0F / 6));
  series = V::fused(r, series, V::all(0.5F));
  series = V::fused(r, series, V::all(1));
  const V power = V::power_of_two(n);
  return V::fused(power, r * series, power - V::all(minus));
}

template <class V>
V exp(V x) {
  return exp_minus(x, 0);
}

// For x = 2^e * m with m near 1, ln m = 2 artanh((m - 1) / (m + 1)). Zero and infinity give -88 and 88 or so.
template <class V>
inline V log(V x) {
  const V one = V::all(1);
  const V finite = clamped(x, 0x1p-126F, 0x1p126F);
  const V e = V::exponent(finite * V::all(1.41421356F));
  const V m = finite * V::power_of_two(V::all(0) - e);
  const V s = (m - one) / (m + one);
  const V s2 = s * s;
  V series = V::fused(s2, V::all(2.0F / 9), V::all(2.0F / 7));
  series = V::fused(s2, series, V::all(2.0F / 5));
  series = V::fused(s2, series, V::all(2.0F / 3));
  series = V::fused(s2, series, V::all(2));
  const V result = V::fused(e, V::all(kLn2High), V::fused(e, V::all(kLn2Low), s * series));
  return V::if_less(x, V::all(0), V::all(std::numeric_limits<float>::quiet_NaN()), result);
}

template <class V>
V logistic(V x) {
  return V::all(1) / (V::all(1) + exp(V::all(0) - x));
}

template <class V>
V tanh(V x) {
  const V grown = exp_minus(clamped(x + x, -40, 40), 1);
  return grown / (grown + V::all(2));
}

// The standard normal distribution function and its density.
template <class V>
struct Normal {
  V below;
  V density;
};

// A tail is exp(-x^2 / 2) times a polynomial in 1 / (1 + |x| / 4), fitted for least relative error.
template <class V>
inline Normal<V> normal(V x) {
  const V zero = V::all(0);
  const V distance = V::if_less(x, zero, zero - x, x);
  const V bell = V::if_less(V::all(13), distance, zero, exp(V::all(-0.5F) * x * x));
  const V u = V::all(1) / V::fused(distance, V::all(0.25F), V::all(1));
  V series = V::all(0.026891943F);
  for (const float coefficient : {-0.158599809F, 0.308353864F, -0.220140298F, 0.211978073F, 0.028419141F,
                                  0.104948446F, 0.098340181F, 0.099808436F}) {
    series = V::fused(series, u, V::all(coefficient));
  }
  const V tail = bell * u * series;
  return {V::if_less(x, zero, tail, V::all(1) - tail), bell * V::all(0.39894228F)};
}

// ln(1 + x). The second term puts back what the addition rounded away.
template <class V>
V log_of_one_plus(V x) {
  const V sum = V::all(1) + x;
  return log(sum) + (x - (sum - V::all(1))) / sum;
}

}  // namespace cudaconv::cpu::simd
