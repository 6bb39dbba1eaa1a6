#include "cudaconv/cpu/input.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "nvmatrix/random.cuh"

namespace cudaconv::cpu {
namespace {

using nvmatrix::RandomSequence;

// The pixels [first, end) along one axis.
struct Stretch {
  Index first;
  Index end;
};

Stretch clipped(Index first, Index count, Index extent) {
  return {std::clamp<Index>(first, 0, extent), std::clamp<Index>(first + count, 0, extent)};
}

Index reflected(Index i, Index extent) { return std::min(std::abs(i), 2 * (extent - 1) - i); }

float normal(const RandomSequence& draws, unsigned index) {
  return std::sqrt(-2 * std::log(1 - draws.uniform(index))) *
         std::cos(2 * std::numbers::pi_v<float> * draws.uniform(index + 1));
}

class Reader {
 public:
  // `number` is the case's in its batch, before any shuffle.
  Reader(const Input& op, const Shape& shape, const Minibatch& minibatch, Index item, Index number)
      : op_(op),
        shape_(shape),
        draws_(minibatch.pass.seed, minibatch.step, op.source,
               static_cast<unsigned>(minibatch.first_item + item)),
        view_(choose_view(minibatch.pass, number)) {}

  template <class Value>
  void read(const Value* stored, float* y, float* workspace) const {
    if (input_workspace(op_) == 0) {
      read_planes(stored, y);
      return;
    }
    vary_chroma(stored, workspace);
    read_planes(workspace, y);
  }

 private:
  template <class Value>
  void vary_chroma(const Value* stored, float* to) const {
    const float size = 1 + op_.saturation * (2 * draws_.uniform(14) - 1);
    const float angle = 2 * std::numbers::pi_v<float> * op_.hue * (2 * draws_.uniform(15) - 1);
    const float real = size * std::cos(angle);
    const float imaginary = size * std::sin(angle);
    const Index pixels = op_.stored.pixels();
    for (Index i = 0; i < pixels; ++i) {
      std::array<float, 3> rgb{};
      for (Index c = 0; c < 3; ++c) rgb[c] = static_cast<float>(stored[c * pixels + i]);
      recolour(rgb.data(), real, imaginary);
      for (Index c = 0; c < 3; ++c) to[c * pixels + i] = rgb[c];
    }
  }

  template <class Value>
  void read_planes(const Value* stored, float* y) const {
    for (Index c = 0; c < shape_.channels; ++c) {
      const Tint tint = tint_of(c);
      for (Index row = 0; row < shape_.height; ++row) {
        read_row(stored + c * op_.stored.pixels(), view_.top + row,
                 op_.mean.empty() ? nullptr : &op_.mean[(c * shape_.height + row) * shape_.width], tint,
                 y + row * shape_.width * shape_.channels + c);
      }
    }
    if (op_.cutout > 0) cut_out(y);
  }

  // Everything that changes a channel's colours comes to (value + shift) * factor.
  struct Tint {
    float shift;
    float factor;
  };

  [[nodiscard]] View choose_view(const Pass& pass, Index number) const {
    if (pass.view && op_.follows_view) return *pass.view;
    const int slack_y = op_.stored.height - shape_.height;
    const int slack_x = op_.stored.width - shape_.width;
    View view{slack_y / 2, slack_x / 2, false};
    if (op_.random_crop) {
      view.top = static_cast<int>(draws_.below(0, slack_y + 2 * op_.padding + 1)) - op_.padding;
      view.left = static_cast<int>(draws_.below(1, slack_x + 2 * op_.padding + 1)) - op_.padding;
    }
    if (op_.alternate_mirror) {
      const RandomSequence own(pass.seed, pass.batch_number, op_.source, static_cast<unsigned>(number));
      view.mirror = (own.below(3, 2) + pass.epoch) % 2 == 1;
    } else {
      view.mirror = op_.random_mirror && draws_.below(2, 2) == 1;
    }
    return view;
  }

  [[nodiscard]] Tint tint_of(Index c) const {
    Tint tint{0, op_.scale};
    if (!op_.channel_means.empty()) tint = {-op_.channel_means[c], op_.scale / op_.channel_deviations[c]};
    if (op_.colour_noise > 0) {
      for (unsigned k = 0; k < 3; ++k) {
        tint.shift += op_.colour_noise * op_.colour_axes[3 * c + k] * normal(draws_, 8 + 2 * k);
      }
      tint.factor /= 1 + op_.colour_noise;
    }
    if (op_.brightness > 0) tint.shift += op_.brightness * (2 * draws_.uniform(6) - 1) / tint.factor;
    if (op_.contrast > 0) tint.factor *= 1 + op_.contrast * (2 * draws_.uniform(7) - 1);
    return tint;
  }

  template <class Value>
  void read_row(const Value* plane, Index row, const float* mean, Tint tint, float* to) const {
    const Index channels = shape_.channels;
    const Index width = shape_.width;
    const Index step = view_.mirror ? -1 : 1;
    const Index first = view_.left + (view_.mirror ? width - 1 : 0);
    const Value* from = plane + reflected(row, op_.stored.height) * op_.stored.width;
    const auto tinted = [=](Index column, Index x) {
      return (static_cast<float>(from[column]) - (mean != nullptr ? mean[x] : 0) + tint.shift) * tint.factor;
    };
    const auto beyond_edge = [&](Index begin, Index end) {
      for (Index x = begin; x < end; ++x) {
        to[x * channels] =
            op_.edge == Edge::reflect ? tinted(reflected(first + x * step, op_.stored.width), x) : 0;
      }
    };
    Stretch inside = clipped(view_.mirror ? first + 1 - op_.stored.width : -first, op_.stored.width, width);
    if (row < 0 || row >= op_.stored.height) inside = {0, 0};
    beyond_edge(0, inside.first);
    for (Index x = inside.first; x < inside.end; ++x) to[x * channels] = tinted(first + x * step, x);
    beyond_edge(inside.end, width);
  }

  void cut_out(float* y) const {
    const auto side = [&](unsigned index, int extent) {
      return clipped(Index{draws_.below(index, extent)} - op_.cutout / 2, op_.cutout, extent);
    };
    const Stretch rows = side(4, shape_.height);
    const Stretch columns = side(5, shape_.width);
    for (Index row = rows.first; row < rows.end; ++row) {
      std::fill_n(y + (row * shape_.width + columns.first) * shape_.channels,
                  (columns.end - columns.first) * shape_.channels, 0.0F);
    }
  }

  const Input& op_;
  const Shape& shape_;
  RandomSequence draws_;
  View view_;
};

}  // namespace

Index input_workspace(const Input& op) { return op.saturation > 0 || op.hue > 0 ? op.stored.size() : 0; }

void read_input(const Input& op, const Shape& shape, const Minibatch& minibatch, Index item, float* y,
                float* workspace) {
  const Pass& pass = minibatch.pass;
  if (op.partner) {
    // It may be another rank's, and so lie outside this one's share.
    item = partner_of(static_cast<int>(minibatch.first_item + item), static_cast<int>(minibatch.all_cases),
                      pass.seed, minibatch.step) -
           minibatch.first_item;
  }
  Index number = minibatch.first_place + item;
  if (pass.shuffle) {
    number = RandomSequence(pass.seed, pass.first_step, kShuffleStream, 0)
                 .permuted(static_cast<unsigned>(number), static_cast<unsigned>(minibatch.batch.cases));
  }
  if (pass.chosen_cases) number = (*pass.chosen_cases)[number];
  const void* matrix = minibatch.batch.matrices[op.source].data.get();
  const Reader reader(op, shape, minibatch, item, number);
  const Index row = minibatch.batch.share ? minibatch.first_row + item : number;
  if (op.element == DataType::uint8) {
    reader.read(static_cast<const std::uint8_t*>(matrix) + row * op.stored.size(), y, workspace);
  } else {
    reader.read(static_cast<const float*>(matrix) + row * op.stored.size(), y, workspace);
  }
}

}  // namespace cudaconv::cpu
