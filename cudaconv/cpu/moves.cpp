#include "cudaconv/cpu/moves.h"

#include <algorithm>

namespace cudaconv::cpu {
namespace {

// Along the middle axis of [outer][inputs][inner].
void map_axis(const AxisMap& map, Index outer, Index inputs, Index inner, const float* from, float* to) {
  const Index count = Index{map.outputs()};
  std::fill_n(to, outer * count * inner, 0.0F);
  for (Index o = 0; o < outer; ++o, from += inputs * inner) {
    for (Index output = 0; output < count; ++output, to += inner) {
      for (int k = map.first[output]; k < map.first[output + 1]; ++k) {
        const float weight = map.weight[k];
        const float* source = from + map.index[k] * inner;
        for (Index i = 0; i < inner; ++i) to[i] += weight * source[i];
      }
    }
  }
}

}  // namespace

void transpose(const float* from, Index rows, Index columns, float* to) {
  if (rows == 1 || columns == 1) {
    std::copy_n(from, rows * columns, to);
    return;
  }
  constexpr Index kBand = 16;  // a cache line of each row that is written
  for (Index top = 0; top < rows; top += kBand) {
    const Index bottom = std::min(rows, top + kBand);
    for (Index column = 0; column < columns; ++column) {
      for (Index row = top; row < bottom; ++row) to[column * rows + row] = from[row * columns + column];
    }
  }
}

void copy_channels(Index pixels, Index count, const float* from, Index from_channels, float* to,
                   Index to_channels) {
  for (Index pixel = 0; pixel < pixels; ++pixel) {
    std::copy_n(from + pixel * from_channels, count, to + pixel * to_channels);
  }
}

void spread_evenly(const Shape& shape, const float* totals, float* y) {
  const float share = 1 / static_cast<float>(shape.pixels());
  for (Index c = 0; c < shape.channels; ++c) y[c] = totals[c] * share;
  copy_channels(shape.pixels() - 1, shape.channels, y, 0, y + shape.channels, shape.channels);
}

void zoom(const Framing& framing, const Shape& shape, const float* x, float* y) {
  const Index channels = shape.channels;
  for (int row = 0; row < shape.height; ++row) {
    const Blend down = framing.sample(framing.top + row);
    for (int column = 0; column < shape.width; ++column, y += channels) {
      const Blend across = framing.sample(framing.left + column);
      const auto along = [&](Index line, Index channel) {
        const float* pixels = x + line * framing.side * channels + channel;
        return (1 - across.weight) * pixels[across.low * channels] +
               across.weight * pixels[across.high * channels];
      };
      for (Index c = 0; c < channels; ++c) {
        y[c] = (1 - down.weight) * along(down.low, c) + down.weight * along(down.high, c);
      }
    }
  }
}

Index remap_workspace(const Remap& op, const Shape& from) {
  return Index{op.y.outputs()} * (from.width + Index{op.x.outputs()}) * from.channels;
}

void remap(const Remap& op, const Shape& from, const float* x, float* y, float* workspace) {
  const Index row = Index{from.width} * from.channels;
  float* second = workspace + Index{op.y.outputs()} * row;
  map_axis(op.y, 1, from.height, row, x, workspace);
  map_axis(op.x, Index{op.y.outputs()}, from.width, from.channels, workspace, second);
  map_axis(op.channels, Index{op.y.outputs()} * Index{op.x.outputs()}, from.channels, 1, second, y);
}

}  // namespace cudaconv::cpu
