// A tensor of which only whether each value is above 0 is kept, which is all that a ReLU's gradient needs.
// It is laid out by plane, with a byte for each vector.
#pragma once

#include "cudaconv/cuda/kernels/common/tile.cuh"

namespace cudaconv::kernels {

template <class Shape, class Place, long long UnitStride>
struct Signs : Shape, Place {
  static constexpr Element type = Element::fp32;
  static constexpr int vector_bytes = 1;

  CUDACONV_INLINE static long long unit(int plane, int pixel) { return plane * UnitStride + pixel; }
  template <class B>
  CUDACONV_INLINE static char* address(const B& block, const Spot& at) {
    return Place::base(block) + unit(at.plane, at.item * Shape::pixels + at.pixel);
  }
  template <class B>
  CUDACONV_INLINE static void prefetch(const B&, const Spot&) {}

  // Gives ones and zeros.
  template <int N>
  CUDACONV_INLINE static void read(const char* vector, int within, float (&values)[N]) {
    const Word bits = *reinterpret_cast<const unsigned char*>(vector);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = (bits & 1U << (within + i)) != 0 ? 1.0F : 0.0F;
  }
  template <int N, class B>
  CUDACONV_INLINE static void load(const B& block, const Spot& at, float (&values)[N]) {
    read(address(block, at), at.within, values);
  }

  template <class B>
  CUDACONV_INLINE static void store(const B& block, const Spot& at, const float (&values)[8]) {
    Word bits = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) bits |= values[i] > 0 ? 1U << i : 0U;
    if (at.valid) *address(block, at) = static_cast<char>(bits);
  }
};

}  // namespace cudaconv::kernels
