// The norms. Backward computes the denominators again, which costs less than keeping them.
#pragma once

#include "cudaconv/cpu/simd/math.h"
#include "cudaconv/cpu/simd/prelude.h"

namespace cudaconv::cpu::simd {

// How far a neighbourhood reaches to either side.
struct Reach {
  Index before;
  Index after;
};

// to[i] = the sum of `terms` floats from from[i] on, `stride` apart, for i below `count`.
template <class V>
void add_shifted(const float* from, Index terms, Index stride, float* to, Index count) {
  for (Index i = 0; i < count; i += V::kLanes) {
    V sum = V::load(from + i);
    for (Index term = 1; term < terms; ++term) sum = sum + V::load(from + i + term * stride);
    sum.store(to + i, std::min(V::kLanes, count - i));
  }
}

// Along the middle axis of [outer][length][inner].
template <class V>
void sum_along(Index outer, Index length, Index inner, Reach reach, const float* from, float* to) {
  for (Index o = 0; o < outer; ++o) {
    for (Index i = 0; i < length; ++i) {
      const Index begin = std::max<Index>(0, i - reach.before);
      const Index end = std::min(length, i + reach.after + 1);
      add_shifted<V>(from + (o * length + begin) * inner, end - begin, inner, to + (o * length + i) * inner,
                     inner);
    }
  }
}

// Spreads the pixels out with zeros between them, so that no window needs clipping.
template <class V>
void sum_over_channels(Index pixels, Index channels, Reach reach, float* values, float* spread) {
  const Index before = std::min(reach.before, channels - 1);
  const Index after = std::min(reach.after, channels - 1);
  const Index gap = std::max(before, after);
  const Index pitch = channels + gap;
  for (Index pixel = 0; pixel <= pixels; ++pixel) {
    float* to = spread + pixel * pitch;
    for (Index i = 0; i < gap; i += V::kLanes) V::all(0).store(to + i);
    if (pixel == pixels) break;
    for (Index i = 0; i < channels; i += V::kLanes)
      V::load(values + pixel * channels + i).store(to + gap + i);
  }
  for (Index pixel = 0; pixel < pixels; ++pixel) {
    add_shifted<V>(spread + pixel * pitch + gap - before, before + after + 1, 1, values + pixel * channels,
                   channels);
  }
}

template <class V>
void sum_over_blocks(Index pixels, Index channels, Index size, float* values) {
  for (Index pixel = 0; pixel < pixels; ++pixel, values += channels) {
    for (Index begin = 0; begin < channels; begin += size) {
      const Index end = std::min(channels, begin + size);
      float sum = 0;
      for (Index i = begin; i < end; ++i) sum += values[i];
      for (Index i = begin; i < end; ++i) values[i] = sum;
    }
  }
}

// Replaces each of the workspace's first values by the sum over its neighbours or, if `mirrored`, over those
// whose neighbour it is. Uses the last three fifths of the workspace.
template <class V>
void sum_neighbours(const NormCase& norm, bool mirrored) {
  const auto [channels, height, width] = norm.shape;
  float* values = norm.workspace;
  float* spare = values + 2 * padded_size(norm.shape);
  const Index longer = norm.op.size / 2;
  const Index shorter = norm.op.size - 1 - longer;
  const Reach reach = mirrored ? Reach{shorter, longer} : Reach{longer, shorter};
  switch (norm.op.neighbours) {
    case Neighbours::pixels:
      sum_along<V>(height, width, channels, reach, values, spare);
      sum_along<V>(1, height, Index{width} * channels, reach, spare, values);
      break;
    case Neighbours::channels:
      sum_over_channels<V>(norm.shape.pixels(), channels, reach, values, spare);
      break;
    case Neighbours::channel_blocks:
      sum_over_blocks<V>(norm.shape.pixels(), channels, norm.op.size, values);
      break;
  }
}

// Leaves the denominators d first in the workspace and d^-power second. The logarithm and the exponential
// have a loop each, since together they are too long a chain for the processor to overlap with the next.
template <class V>
void find_factors(const NormCase& norm) {
  const Index size = norm.shape.size();
  const float* u = norm.u;
  float* denominators = norm.workspace;
  float* factors = denominators + padded_size(norm.shape);
  for (Index i = 0; i < size; i += V::kLanes) (V::load(u + i) * V::load(u + i)).store(denominators + i);
  sum_neighbours<V>(norm, false);
  const V scale = V::all(norm.op.scale);
  const V offset = V::all(norm.op.offset);
  const V exponent = V::all(-norm.op.power);
  for (Index i = 0; i < size; i += V::kLanes) {
    const V denominator = V::fused(scale, V::load(denominators + i), offset);
    denominator.store(denominators + i);
    (exponent * log(denominator)).store(factors + i);
  }
  for (Index i = 0; i < size; i += V::kLanes) exp(V::load(factors + i)).store(factors + i);
}

template <class V>
void norm(const NormCase& norm, float* y) {
  find_factors<V>(norm);
  const Index size = norm.shape.size();
  const float* x = norm.x;
  const float* factors = norm.workspace + padded_size(norm.shape);
  for (Index i = 0; i < size; i += V::kLanes) (V::load(x + i) * V::load(factors + i)).store(y + i);
}

template <class V>
void norm_gradient(const NormCase& norm, bool through_x, bool through_u, const float* g, float* gx) {
  find_factors<V>(norm);
  const Index size = norm.shape.size();
  const float* x = norm.x;
  const float* u = norm.u;
  float* shares = norm.workspace;
  const float* factors = shares + padded_size(norm.shape);
  if (through_u) {
    for (Index i = 0; i < size; i += V::kLanes) {
      (V::load(g + i) * V::load(x + i) * V::load(factors + i) / V::load(shares + i)).store(shares + i);
    }
    sum_neighbours<V>(norm, true);
  }
  const V slope = V::all(-2 * norm.op.scale * norm.op.power);
  for (Index i = 0; i < size; i += V::kLanes) {
    const V direct = through_x ? V::load(g + i) * V::load(factors + i) : V::all(0);
    (through_u ? V::fused(slope * V::load(u + i), V::load(shares + i), direct) : direct).store(gx + i);
  }
}

}  // namespace cudaconv::cpu::simd
