// Pooling, with vectors along the channels. Backward, each input gathers from the windows that cover it,
// unless only one may win.
#pragma once

#include "cudaconv/cpu/simd/prelude.h"

namespace cudaconv::cpu::simd {

struct Range {
  Index begin = 0;
  Index end = 0;
};

template <class V>
Range clipped(const Window& window, Index output, Index inputs) {
  const Index begin = window.start + output * window.stride;
  return {std::max<Index>(begin, 0), std::min(begin + window.size, inputs)};
}

// Moves `outputs` on to those that cover `input`, without dividing.
template <class V>
void advance(Range& outputs, const Window& window, Index input, Index count) {
  while (outputs.end < count && window.start + outputs.end * window.stride <= input) ++outputs.end;
  while (outputs.begin < outputs.end && window.start + outputs.begin * window.stride + window.size <= input) {
    ++outputs.begin;
  }
}

template <class V, int kVectors>
void store_vectors(const V* vectors, float* to, Index last_lanes) {
  CUDACONV_UNROLLED for (int v = 0; v < kVectors - 1; ++v) vectors[v].store(to + v * V::kLanes);
  vectors[kVectors - 1].store(to + (kVectors - 1) * V::kLanes, last_lanes);
}

template <class V, Pooling kPooling>
V pooled_with(V pooled, V value) {
  if constexpr (kPooling == Pooling::max) return V::larger(pooled, value);
  if constexpr (kPooling == Pooling::maxabs) {
    const auto magnitude = [](V x) { return V::larger(x, V::all(0) - x); };
    return V::if_equal(pooled, pooled, V::if_less(magnitude(value), magnitude(pooled), pooled, value),
                       pooled);
  }
  return pooled + value;
}

// Both loops take kVectors vectors of channels, starting at the pointers, across the whole image.
template <class V, Pooling kPooling, int kVectors>
void pool_channels(const PoolShapes shapes, const float* x, float* y, Index last_lanes) {
  const auto& [op, in, out] = shapes;
  const Index channels = in.channels;
  for (Index oy = 0; oy < out.height; ++oy) {
    const Range ys = clipped<V>(op.y, oy, in.height);
    for (Index ox = 0; ox < out.width; ++ox) {
      const Range xs = clipped<V>(op.x, ox, in.width);
      V pooled[kVectors];  // NOLINT(*-avoid-c-arrays)
      CUDACONV_UNROLLED for (int v = 0; v < kVectors; ++v) {
        pooled[v] = V::all(kPooling == Pooling::max ? -std::numeric_limits<float>::infinity() : 0);
      }
      for (Index iy = ys.begin; iy < ys.end; ++iy) {
        for (Index ix = xs.begin; ix < xs.end; ++ix) {
          CUDACONV_UNROLLED for (int v = 0; v < kVectors; ++v) {
            const V value = V::load(x + (iy * in.width + ix) * channels + v * V::kLanes);
            pooled[v] = pooled_with<V, kPooling>(pooled[v], value);
          }
        }
      }
      if constexpr (kPooling == Pooling::average) {
        const V area = V::all(static_cast<float>((ys.end - ys.begin) * (xs.end - xs.begin)));
        CUDACONV_UNROLLED for (int v = 0; v < kVectors; ++v) pooled[v] = pooled[v] / area;
      }
      store_vectors<V, kVectors>(pooled, y + (oy * out.width + ox) * channels, last_lanes);
    }
  }
}

template <class V, Pooling kPooling, int kVectors>
void unpool_channels(const PoolShapes shapes, const float* x, const float* y, const float* g, float* gx,
                     Index last_lanes) {
  const auto& [op, in, out] = shapes;
  const Index channels = in.channels;
  Range ys;
  for (Index iy = 0; iy < in.height; ++iy) {
    advance<V>(ys, op.y, iy, out.height);
    Range xs;
    for (Index ix = 0; ix < in.width; ++ix) {
      advance<V>(xs, op.x, ix, out.width);
      const Index here = (iy * in.width + ix) * channels;
      V sums[kVectors];  // NOLINT(*-avoid-c-arrays)
      CUDACONV_UNROLLED for (int v = 0; v < kVectors; ++v) sums[v] = V::all(0);
      for (Index oy = ys.begin; oy < ys.end; ++oy) {
        for (Index ox = xs.begin; ox < xs.end; ++ox) {
          const Index there = (oy * out.width + ox) * channels;
          if constexpr (kPooling == Pooling::max) {
            CUDACONV_UNROLLED for (int v = 0; v < kVectors; ++v) {
              const Index lane = v * V::kLanes;
              sums[v] = V::if_equal(V::load(x + here + lane), V::load(y + there + lane),
                                    sums[v] + V::load(g + there + lane), sums[v]);
            }
          } else {
            const Range rows = clipped<V>(op.y, oy, in.height);
            const Range columns = clipped<V>(op.x, ox, in.width);
            const auto area = static_cast<float>((rows.end - rows.begin) * (columns.end - columns.begin));
            const V share = V::all(kPooling == Pooling::average ? 1 / area : 1);
            CUDACONV_UNROLLED for (int v = 0; v < kVectors; ++v) {
              sums[v] = V::fused(V::load(g + there + v * V::kLanes), share, sums[v]);
            }
          }
        }
      }
      store_vectors<V, kVectors>(sums, gx + here, last_lanes);
    }
  }
}

// Each window hands its gradient to the first of its maxima.
template <class V>
void unpool_to_winners(const PoolShapes shapes, const float* x, const float* y, const float* g, float* gx) {
  const auto& [op, in, out] = shapes;
  const Index channels = in.channels;
  const V zero = V::all(0);
  Index cleared = 0;  // rows, each just before its first use
  for (Index oy = 0; oy < out.height; ++oy) {
    const Range ys = clipped<V>(op.y, oy, in.height);
    std::fill(gx + cleared * in.width * channels, gx + ys.end * in.width * channels, 0.0F);
    cleared = ys.end;
    for (Index ox = 0; ox < out.width; ++ox, y += channels, g += channels) {
      const Range xs = clipped<V>(op.x, ox, in.width);
      for (Index c = 0; c < channels; c += V::kLanes) {
        const Index lanes = std::min(V::kLanes, channels - c);
        const V largest = V::load(y + c);
        V unclaimed = V::load(g + c);
        for (Index iy = ys.begin; iy < ys.end; ++iy) {
          for (Index ix = xs.begin; ix < xs.end; ++ix) {
            const Index at = (iy * in.width + ix) * channels + c;
            const V value = V::load(x + at);
            (V::load(gx + at) + V::if_equal(value, largest, unclaimed, zero)).store(gx + at, lanes);
            unclaimed = V::if_equal(value, largest, zero, unclaimed);
          }
        }
      }
    }
  }
  std::fill(gx + cleared * in.width * channels, gx + in.size(), 0.0F);
}

// Takes the channels from `first` on, four vectors at a time while it can, then two, then one.
template <class V, Pooling kPooling, int kVectors = 4>
void pool_from(Index first, const PoolShapes& shapes, const float* x, float* y) {
  constexpr Index kAllButLast = (kVectors - 1) * V::kLanes;
  for (Index left = 0; (left = shapes.in.channels - first - kAllButLast) > 0; first += kVectors * V::kLanes) {
    pool_channels<V, kPooling, kVectors>(shapes, x + first, y + first, std::min(left, V::kLanes));
  }
  if constexpr (kVectors > 1) pool_from<V, kPooling, kVectors / 2>(first, shapes, x, y);
}

template <class V, Pooling kPooling, int kVectors = 4>
void unpool_from(Index first, const PoolShapes& shapes, const float* x, const float* y, const float* g,
                 float* gx) {
  constexpr Index kAllButLast = (kVectors - 1) * V::kLanes;
  for (Index left = 0; (left = shapes.in.channels - first - kAllButLast) > 0; first += kVectors * V::kLanes) {
    unpool_channels<V, kPooling, kVectors>(shapes, x + first, y + first, g + first, gx + first,
                                           std::min(left, V::kLanes));
  }
  if constexpr (kVectors > 1) unpool_from<V, kPooling, kVectors / 2>(first, shapes, x, y, g, gx);
}

template <class V>
void pool(const PoolShapes& shapes, const float* x, float* y) {
  switch (shapes.op.pooling) {
    case Pooling::max:
      return pool_from<V, Pooling::max>(0, shapes, x, y);
    case Pooling::average:
      return pool_from<V, Pooling::average>(0, shapes, x, y);
    case Pooling::maxabs:
      return pool_from<V, Pooling::maxabs>(0, shapes, x, y);
    case Pooling::sum:
      return pool_from<V, Pooling::sum>(0, shapes, x, y);
  }
}

template <class V>
void pool_gradient(const PoolShapes& shapes, const float* x, const float* y, const float* g, float* gx) {
  if (shapes.op.one_winner) return unpool_to_winners<V>(shapes, x, y, g, gx);
  switch (shapes.op.pooling) {
    case Pooling::max:
    case Pooling::maxabs:
      return unpool_from<V, Pooling::max>(0, shapes, x, y, g, gx);
    case Pooling::average:
      return unpool_from<V, Pooling::average>(0, shapes, g, g, g, gx);
    case Pooling::sum:
      return unpool_from<V, Pooling::sum>(0, shapes, g, g, g, gx);
  }
}

}  // namespace cudaconv::cpu::simd
