// The neurons and their gradients, as epilogue ops.
#pragma once

#include "cudaconv/cuda/kernels/common/epilogue.cuh"
#include "cudaconv/cuda/kernels/common/number.cuh"
#include "cudaconv/ir/neurons.cuh"

namespace cudaconv::kernels {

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
struct Activate : EpilogueOp<Activate<S>> {
  CUDACONV_INLINE static float of(float x) {
    if constexpr (S::quick && S::function == Function::gelu) return quick_gelu(x);
    return Formula<S::function, Number<S::quick>>::value(x, S::a, S::b).v;
  }

  // Clipping commutes with rounding. Only for relu and brelu.
  CUDACONV_INLINE static Word of_pair(Word x) {
    const Word positive = larger_halves(x, 0);
    return S::function == Function::relu ? positive : smaller_halves(positive, pack_halves(S::a, S::a));
  }

  template <int N, class B>
  CUDACONV_INLINE static void map(const B&, const Spot&, float (&values)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = of(values[i]);
  }
};

// NVRTC 12.0 refuses such a constraint inside a function.
template <class T>
concept TileOfHalves = requires {
  T::case_stride;
  requires !T::wide;
};

// S::Other is the neuron's input or its output, as its Formula says.
template <class S>
struct TimesSlope : Combining<TimesSlope<S>, S> {
  template <int M, int N, class B>
  CUDACONV_INLINE static void apply(const B& block, const Spot (&at)[M], float (&values)[M][N]) {
    // A ReLU's outputs need not be unpacked to tell which are positive.
    if constexpr (S::function == Function::relu && TileOfHalves<typename S::Other>) {
#pragma unroll
      for (int m = 0; m < M; ++m) {
        const Words<N / 2> outputs = S::Other::template words<N / 2>(block, at[m]);
#pragma unroll
        for (int i = 0; i < N / 2; ++i)
          clear_unless_positive(outputs.at[i], values[m][2 * i], values[m][2 * i + 1]);
      }
    } else {
      Combining<TimesSlope, S>::apply(block, at, values);
    }
  }

  CUDACONV_INLINE static float combine(float g, float other) {
    if constexpr (S::quick && S::function == Function::gelu) return g * quick_gelu_slope(other);
    return Formula<S::function, Number<S::quick, S::Other::type>>::gradient(g, other, S::a, S::b).v;
  }
};

}  // namespace cudaconv::kernels
