#include "cudaconv/cpu/moves.h"

#include <algorithm>
#include <cstdint>
#include <iterator>

namespace cudaconv::cpu {
namespace {

View choose_view(const Input& op, const Shape& shape, const Minibatch& minibatch, Index item) {
  const Pass& pass = minibatch.pass;
  if (pass.view && op.follows_view) return *pass.view;
  const int slack_y = op.stored.height - shape.height;
  const int slack_x = op.stored.width - shape.width;
  View view{slack_y / 2, slack_x / 2, false};
  if (pass.goal.mode == Mode::test) return view;
  const nvmatrix::RandomSequence random(pass.seed, minibatch.step, op.source, static_cast<unsigned>(item));
  if (op.random_crop) {
    view.top = static_cast<int>(random.below(0, slack_y + 1));
    view.left = static_cast<int>(random.below(1, slack_x + 1));
  }
  view.mirror = op.random_mirror && random.below(2, 2) == 1;
  return view;
}

template <class Value>
void crop(const Input& op, const Shape& shape, View view, const Value* stored, float* y) {
  const Index step = view.mirror ? -1 : 1;
  const Index first = view.left + (view.mirror ? shape.width - 1 : 0);
  const Index channels = shape.channels;
  const Index width = shape.width;
  const float scale = op.scale;
  for (Index c = 0; c < channels; ++c) {
    for (Index row = 0; row < shape.height; ++row) {
      const Value* from = stored + (c * op.stored.height + view.top + row) * op.stored.width + first;
      const float* mean = op.mean.empty() ? nullptr : &op.mean[(c * shape.height + row) * width];
      float* to = y + row * width * channels + c;
      for (Index x = 0; x < width; ++x) {
        to[x * channels] = (static_cast<float>(from[x * step]) - (mean != nullptr ? mean[x] : 0)) * scale;
      }
    }
  }
}

Index outputs(const AxisMap& map) { return std::ssize(map.first) - 1; }

// Along the middle axis of [outer][inputs][inner].
void map_axis(const AxisMap& map, Index outer, Index inputs, Index inner, const float* from, float* to) {
  const Index count = outputs(map);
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

void read_input(const Input& op, const Shape& shape, const Minibatch& minibatch, Index item, float* y) {
  Index number = minibatch.first_place + item;
  if (const Pass& pass = minibatch.pass; pass.shuffle) {
    number = nvmatrix::RandomSequence(pass.seed, pass.first_step, kShuffleStream, 0)
                 .permuted(static_cast<unsigned>(number), static_cast<unsigned>(minibatch.batch.cases));
  }
  const void* matrix = minibatch.batch.matrices[op.source].data.get();
  const View view = choose_view(op, shape, minibatch, item);
  if (op.element == Element::uint8) {
    crop(op, shape, view, static_cast<const std::uint8_t*>(matrix) + number * op.stored.size(), y);
  } else {
    crop(op, shape, view, static_cast<const float*>(matrix) + number * op.stored.size(), y);
  }
}

Index remap_workspace(const Remap& op, const Shape& from) {
  return outputs(op.y) * (from.width + outputs(op.x)) * from.channels;
}

void remap(const Remap& op, const Shape& from, const float* x, float* y, float* workspace) {
  const Index row = Index{from.width} * from.channels;
  float* second = workspace + outputs(op.y) * row;
  map_axis(op.y, 1, from.height, row, x, workspace);
  map_axis(op.x, outputs(op.y), from.width, from.channels, workspace, second);
  map_axis(op.channels, outputs(op.y) * outputs(op.x), from.channels, 1, second, y);
}

}  // namespace cudaconv::cpu
