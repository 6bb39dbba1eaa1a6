// A tensor that is never stored. Whoever reads it loads `Base` and applies the epilogue ops `Ops`, which
// spares a trip through memory in each direction. Every spot must name a real place, present or not.
#pragma once

#include "cudaconv/cuda/kernels/common/epilogue.cuh"

namespace cudaconv::kernels {

// `Last` is the last op, if it can also work on rounded pairs.
template <class Base, Element E, class Ops, class Last = void>
struct Recomputed : Dims<Base::channels, Base::height, Base::width> {
  static constexpr Element type = E;
  static constexpr bool wide = bytes_of(E) == 4;
  static constexpr bool shared = false;
  static constexpr bool clips = requires { Last::of_pair(0); };

  template <int N, class B>
  CUDACONV_INLINE static void unrounded(const B& block, const Spot& at, float (&values)[N], bool present) {
    const Spot spots[1] = {at};
    float mapped[1][N];
    Base::load(block, at, mapped[0]);
    Ops::apply(block, spots, mapped);
#pragma unroll
    for (int i = 0; i < N; ++i)
      values[i] =
          present && (Base::channels % 8 == 0 || at.channel() + i < Base::channels) ? mapped[0][i] : 0.0F;
  }

  template <int N = 4, class B>
  CUDACONV_INLINE static Words<N> words(const B& block, const Spot& at) {
    float values[2 * N];
    unrounded(block, at, values, true);
    Words<N> pairs;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      pairs.at[i] = Pair<E>::pack(values[2 * i], values[2 * i + 1]);
      if constexpr (clips) pairs.at[i] = Last::of_pair(pairs.at[i]);
    }
    return pairs;
  }

  template <class B>
  CUDACONV_INLINE static Words<4> words_if(const B& block, const Spot& at, bool present) {
    Words<4> pairs = words(block, at);
#pragma unroll
    for (Word& pair : pairs.at) pair = present ? pair : 0;
    return pairs;
  }

  template <int N, class B>
  CUDACONV_INLINE static void load(const B& block, const Spot& at, float (&values)[N], bool present = true) {
    unrounded(block, at, values, present);
#pragma unroll
    for (float& value : values) {
      if constexpr (clips) value = Last::of(value);
      value = rounded<E>(value);
    }
  }

  template <class B>
  CUDACONV_INLINE static void prefetch(const B& block, const Spot& at) {
    Base::prefetch(block, at);
    Ops::prefetch(block, at);
  }
};

}  // namespace cudaconv::kernels
