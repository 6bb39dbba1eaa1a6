// Along each axis, a convolution links input i, tap k and output o where i = start + o * stride + k *
// dilation. Cutting those links into strips that the image's edge clips alike turns it into a few dense
// Contractions, with no padded copy, no im2col and no product with a zero of the padding.
#include "cudaconv/cpu/conv.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <numeric>
#include <utility>
#include <vector>

#include "cudaconv/cpu/moves.h"
#include "nvmatrix/blas.h"

namespace cudaconv::cpu {
namespace {

constexpr Index kLargeWeights = Index{192} << 10U;
constexpr Index kTileRows = 8;
constexpr Index kTransposedPerTask = 16384;

struct Link {
  Index input = 0;
  Index tap = 0;
  Index output = 0;

  bool operator==(const Link&) const = default;
};

// The links origin + m * kept_step + n * summed_step, for m below `kept` and n below `summed`.
struct Strip {
  Link origin;
  Index kept = 1;
  Link kept_step;
  Index summed = 0;
  Link summed_step;
};

using Strips = std::vector<Strip>;

// One axis of a convolution.
struct Line {
  Window window;
  Index dilation;
  Index inputs;
  Index outputs;
  bool local;
};

Line rows_of(const Conv& op, const Shape& in, const Shape& out) {
  return {op.y, op.y_dilation, in.height, out.height, op.local};
}
Line columns_of(const Conv& op, const Shape& in, const Shape& out) {
  return {op.x, op.x_dilation, in.width, out.width, op.local};
}

Index floor_divide(Index number, Index divisor) { return number / divisor - (number % divisor < 0 ? 1 : 0); }

// Lengthens the last strip if the new one carries on from it.
void append(Strips& strips, const Strip& next, bool may_join) {
  if (may_join && !strips.empty()) {
    Strip& last = strips.back();
    const Link expected{last.origin.input + last.kept * last.kept_step.input,
                        last.origin.tap + last.kept * last.kept_step.tap,
                        last.origin.output + last.kept * last.kept_step.output};
    if (next.summed == last.summed && next.origin == expected) {
      ++last.kept;
      return;
    }
  }
  strips.push_back(next);
}

// Outputs kept, taps summed. No two outputs of a local layer share weights, so none share a strip.
Strips by_output(const Line& line) {
  const auto& [window, dilation, inputs, outputs, local] = line;
  Strips strips;
  for (Index o = 0; o < outputs; ++o) {
    const Index corner = window.start + o * window.stride;
    const Index first = std::max<Index>(0, -floor_divide(corner, dilation));
    const Index taps = std::min<Index>(window.size, floor_divide(inputs - 1 - corner, dilation) + 1) - first;
    append(
        strips,
        taps > 0
            ? Strip{{corner + first * dilation, first, o}, 1, {window.stride, 0, 1}, taps, {dilation, 1, 0}}
            : Strip{{0, 0, o}, 1, {0, 0, 1}, 0, {}},
        !local);
  }
  return strips;
}

// Taps kept, outputs summed.
Strips by_tap(const Line& line) {
  const auto& [window, dilation, inputs, outputs, local] = line;
  Strips strips;
  for (Index k = 0; k < window.size; ++k) {
    const Index corner = window.start + k * dilation;
    const Index first = std::max<Index>(0, -floor_divide(corner, window.stride));
    const Index count = std::min(outputs, floor_divide(inputs - 1 - corner, window.stride) + 1) - first;
    if (count <= 0) continue;
    append(strips,
           {{corner + first * window.stride, k, first}, 1, {dilation, 1, 0}, count, {window.stride, 0, 1}},
           true);
  }
  return strips;
}

// Inputs kept, outputs summed. Inputs a stride apart meet the same taps.
Strips by_input(const Line& line) {
  const auto& [window, dilation, inputs, outputs, local] = line;
  const Index stride = window.stride;
  const Index common = std::gcd(stride, dilation);
  const Link step{0, stride / common, -dilation / common};
  Strips strips;
  for (Index phase = 0; phase < std::min(stride, inputs); ++phase) {
    for (Index i = phase; i < inputs; i += stride) {
      const Index distance = i - window.start;
      const Index last_tap = std::min<Index>(window.size - 1, floor_divide(distance, dilation));
      Index tap = std::max<Index>(0, -floor_divide((outputs - 1) * stride - distance, dilation));
      while (tap <= last_tap && (distance - tap * dilation) % stride != 0) ++tap;
      const Link origin{i, tap, (distance - tap * dilation) / stride};
      append(strips,
             tap <= last_tap ? Strip{origin, 1, {stride, 0, 1}, (last_tap - tap) / step.tap + 1, step}
                             : Strip{{i, 0, 0}, 1, {stride, 0, 0}, 0, {}},
             !local);
    }
  }
  return strips;
}

Strips with_roles_swapped(Strips strips) {
  for (Strip& strip : strips) {
    std::swap(strip.kept, strip.summed);
    std::swap(strip.kept_step, strip.summed_step);
  }
  return strips;
}

// What a link along one axis amounts to in each array.
struct Pitches {
  Index input;
  Index tap;
  Index position;
  Index output;

  [[nodiscard]] Index x(const Link& link) const { return link.input * input; }
  [[nodiscard]] Index w(const Link& link) const { return link.tap * tap + link.output * position; }
  [[nodiscard]] Index y(const Link& link) const { return link.output * output; }
};

// A block is a strip of each axis, in one group. Where each filter has a channel to itself, a group would use
// one lane of a vector, so a block takes all the groups side by side.
struct Blocks {
  Blocks(const Conv& op, const Shape& in, const Shape& out, Strips down_strips, Strips across_strips)
      : downs(std::move(down_strips)),
        acrosses(std::move(across_strips)),
        depthwise(op.groups > 1 && op.groups == in.channels && op.groups == out.channels),
        groups(depthwise ? 1 : op.groups),
        channels(in.channels / op.groups),
        filters(out.channels / op.groups),
        across{in.channels, channels * out.channels,
               op.local ? channels * out.channels * op.y.size * op.x.size : 0, out.channels},
        down{across.input * in.width, across.tap * op.x.size, across.position * out.width,
             across.output * out.width} {}

  struct Block {
    const Strip& y;
    const Strip& x;
    Index group;
  };

  [[nodiscard]] Index count() const { return std::ssize(downs) * std::ssize(acrosses) * groups; }
  [[nodiscard]] Block operator[](Index number) const {
    const Index strips = number / groups;
    return {downs[strips / std::ssize(acrosses)], acrosses[strips % std::ssize(acrosses)], number % groups};
  }

  Strips downs;
  Strips acrosses;
  bool depthwise;
  Index groups;
  Index channels;  // of a group
  Index filters;   // of a group
  Pitches across;
  Pitches down;
};

// Makes the innermost loop as long as it can be.
void join_depth(std::array<Axis, 3>& depth) {
  auto& [outer, middle, inner] = depth;
  for (int turn = 0; turn < 2; ++turn) {
    if (inner.count == 1) {
      inner = middle;
    } else if (middle.count == 1 || (middle.a_stride == inner.count * inner.a_stride &&
                                     middle.other_stride == inner.count * inner.other_stride)) {
      inner.count *= middle.count;
    } else {
      return;
    }
    middle = std::exchange(outer, Axis{});
  }
}

// Has `work` run describe(frame, blocks, block, part, parts) for every block: all of them for each piece, or,
// given some `parts`, each part of each block as a task.
template <class Describe>
Work over_blocks(Work work, Blocks blocks, Index parts, Describe describe) {
  work.tasks = parts == 0 ? 0 : std::max<Index>(1, blocks.count() * parts);
  work.run = [blocks = std::move(blocks), parts, describe](const Frame& frame) {
    const Index first = parts == 0 ? 0 : frame.task / parts;
    const Index end = parts == 0 ? blocks.count() : std::min(first + 1, blocks.count());
    for (Index number = first; number < end; ++number) {
      Contraction product = parts == 0 ? describe(frame, blocks, blocks[number], 0, 1)
                                       : describe(frame, blocks, blocks[number], frame.task % parts, parts);
      join_depth(product.depth);
      product.by_column = blocks.depthwise;
      if (blocks.depthwise) product.columns = blocks.across.output;
      frame.kernels.contract(product);
    }
  };
  return work;
}

// Each task takes a slice of the longer side of the product that describe(frame) gives.
template <class Describe>
Work through_blas(Work work, Index threads, Describe describe) {
  work.name += " (BLAS)";
  work.tasks = threads;
  work.run = [threads, describe](const Frame& frame) {
    nvmatrix::Product product = describe(frame);
    const bool by_rows = product.rows > product.columns;
    Index& side = by_rows ? product.rows : product.columns;
    const Index width = round_up(ceil_div(side, threads), kSlack);
    const Index first = frame.task * width;
    if (first >= side) return;
    side = std::min(width, side - first);
    if (by_rows) {
      product.a.data += first * (product.a.transposed ? 1 : product.a.row_stride);
      product.c += first * product.c_row_stride;
    } else {
      product.b.data += first * (product.b.transposed ? product.b.row_stride : 1);
      product.c += first;
    }
    nvmatrix::multiply_on_cpu(product);
  };
  return work;
}

}  // namespace

bool is_large(const Param& weights) { return weights.size() > kLargeWeights; }

Convolution::Convolution(const Graph& graph, NodeId id, int minibatch, int threads)
    : op_(std::get<Conv>(graph.node(id).op)),
      in_(graph.node(graph.node(id).inputs[0]).shape),
      out_(graph.node(id).shape),
      weights_(graph.param_offset(op_.weights)),
      weight_count_(graph.param(op_.weights).size()),
      is_large_(is_large(graph.param(op_.weights))),
      minibatch_(minibatch),
      threads_(threads) {
  if (is_dense()) {
    in_ = {in_.size(), 1, 1};
    op_.y = op_.x = {};
  }
}

bool Convolution::is_dense() const {
  return out_.pixels() == 1 && op_.groups == 1 && op_.y.start == 0 && op_.x.start == 0 &&
         op_.y.size == in_.height && op_.x.size == in_.width && op_.y_dilation == 1 && op_.x_dilation == 1;
}

Work Convolution::described(const char* name, std::vector<TensorId> reads) const {
  const char* kind = op_.local ? "local" : "conv";
  Work work{std::string(is_dense() ? "fc" : kind) + name, std::move(reads)};
  work.flops = 2.0 * static_cast<double>(weight_count_) * (op_.local ? 1 : out_.pixels());
  work.param_bytes = static_cast<double>(weight_count_) * sizeof(float);
  return work;
}

// Into how many tasks to cut each block. Those of a local layer are all of about one size.
Index Convolution::parts(Index blocks, Index most) const {
  if (!is_large_) return 0;
  if (threads_ == 1) return 1;
  const Index wanted = op_.local ? ceil_div(4 * threads_, std::max<Index>(1, blocks)) : 2 * threads_;
  return std::clamp<Index>(most, 1, wanted);
}

Work Convolution::forward(TensorId x) const {
  Work work = described("", {x});
  if (uses_blas()) {
    return through_blas(std::move(work), threads_, [*this](const Frame& frame) -> nvmatrix::Product {
      return {frame.cases,
              out_.channels,
              in_.channels,
              {frame.in[0].data, frame.in[0].stride},
              {frame.weights(weights_), out_.channels},
              frame.out.data,
              frame.out.stride};
    });
  }
  Blocks all(op_, in_, out_, by_output(rows_of(op_, in_, out_)), by_output(columns_of(op_, in_, out_)));
  const Index cuts = parts(all.count(), minibatch_ / kTileRows);
  const auto describe = [weights = weights_](const Frame& frame, const Blocks& blocks, Blocks::Block block,
                                             Index part, Index parts) {
    const auto& [y, x, group] = block;
    const Pitches& down = blocks.down;
    const Pitches& across = blocks.across;
    const Share cases = share(frame.cases, part, parts);
    return Contraction{
        .a = frame.in[0][cases.first] + down.x(y.origin) + across.x(x.origin) + group * blocks.channels,
        .b = frame.weights(weights) + down.w(y.origin) + across.w(x.origin) + group * blocks.filters,
        .c = frame.out[cases.first] + down.y(y.origin) + across.y(x.origin) + group * blocks.filters,
        .rows = {{{cases.count, frame.in[0].stride, frame.out.stride},
                  {y.kept, down.x(y.kept_step), down.y(y.kept_step)},
                  {x.kept, across.x(x.kept_step), across.y(x.kept_step)}}},
        .depth = {{{y.summed, down.x(y.summed_step), down.w(y.summed_step)},
                   {x.summed, across.x(x.summed_step), across.w(x.summed_step)},
                   {blocks.channels, 1, across.output}}},
        .columns = blocks.filters};
  };
  return over_blocks(std::move(work), std::move(all), cuts, describe);
}

Work Convolution::transpose_weights(Index offset) const {
  const Index channels = in_.channels / op_.groups;
  const Index filters = out_.channels;
  const Index size = channels * filters;
  const Index per_task = ceil_div(kTransposedPerTask, size) * size;
  Work work{"transpose weights", {}, [=, weights = weights_, count = weight_count_](const Frame& frame) {
              const Index end = std::min(count, (frame.task + 1) * per_task);
              for (Index at = frame.task * per_task; at < end; at += size) {
                transpose(frame.weights(weights + at), channels, filters,
                          frame.minibatch.arena + offset + at);
              }
            }};
  work.tasks = ceil_div(weight_count_, per_task);
  work.param_bytes = 2.0 * static_cast<double>(weight_count_) * sizeof(float);
  return work;
}

Work Convolution::input_gradient(TensorId g, Index offset) const {
  Work work = described(" input gradient", {g});
  if (uses_blas()) {
    return through_blas(std::move(work), threads_, [*this](const Frame& frame) -> nvmatrix::Product {
      return {frame.cases,
              in_.channels,
              out_.channels,
              {frame.in[0].data, frame.in[0].stride},
              {frame.weights(weights_), out_.channels, true},
              frame.out.data,
              frame.out.stride};
    });
  }
  Blocks all(op_, in_, out_, by_input(rows_of(op_, in_, out_)), by_input(columns_of(op_, in_, out_)));
  const Index cuts = parts(all.count(), minibatch_ / kTileRows);
  const auto describe = [offset](const Frame& frame, const Blocks& blocks, Blocks::Block block, Index part,
                                 Index parts) {
    const auto& [y, x, group] = block;
    const Pitches& down = blocks.down;
    const Pitches& across = blocks.across;
    const Share cases = share(frame.cases, part, parts);
    const float* weights = frame.minibatch.arena + offset + group * blocks.filters * blocks.channels;
    return Contraction{
        .a = frame.in[0][cases.first] + down.y(y.origin) + across.y(x.origin) + group * blocks.filters,
        .b = weights + down.w(y.origin) + across.w(x.origin),
        .c = frame.out[cases.first] + down.x(y.origin) + across.x(x.origin) + group * blocks.channels,
        .rows = {{{cases.count, frame.in[0].stride, frame.out.stride},
                  {y.kept, down.y(y.kept_step), down.x(y.kept_step)},
                  {x.kept, across.y(x.kept_step), across.x(x.kept_step)}}},
        .depth = {{{y.summed, down.y(y.summed_step), down.w(y.summed_step)},
                   {x.summed, across.y(x.summed_step), across.w(x.summed_step)},
                   {blocks.filters, 1, blocks.channels}}},
        .columns = blocks.channels};
  };
  return over_blocks(std::move(work), std::move(all), cuts, describe);
}

Work Convolution::weight_gradient(TensorId x, TensorId g, GradientSums sums) const {
  Work work = described(" weight gradient", {x, g});
  if (uses_blas()) {
    return through_blas(std::move(work), threads_, [*this, sums](const Frame& frame) -> nvmatrix::Product {
      return {in_.channels,
              out_.channels,
              frame.cases,
              {frame.in[0].data, frame.in[0].stride, true},
              {frame.in[1].data, frame.in[1].stride},
              sums.of(frame, 0),
              out_.channels,
              op_.gradient_scale,
              1};
    });
  }
  // Strips by tap have the longest sums, and no two write the same weights. But each tap of a few channels
  // would not fill a tile, so then all the taps go together, over the outputs that the edge clips alike.
  const Index channels = in_.channels / op_.groups;
  const bool taps_together = op_.local || (channels < kTileRows && !is_large_);
  const auto strips = [&](const Line& line) {
    return taps_together ? with_roles_swapped(by_output(line)) : by_tap(line);
  };
  Blocks all(op_, in_, out_, strips(rows_of(op_, in_, out_)), strips(columns_of(op_, in_, out_)));
  const Index cuts = parts(all.count(), channels / (4 * kTileRows));
  const auto describe = [sums, scale = op_.gradient_scale, large = is_large_](
                            const Frame& frame, const Blocks& blocks, Blocks::Block block, Index part,
                            Index parts) {
    const auto& [y, x, group] = block;
    const Pitches& down = blocks.down;
    const Pitches& across = blocks.across;
    const Share some = share(blocks.channels, part, parts);
    float* gradient = sums.of(frame, large ? 0 : frame.task) + some.first * across.output;
    return Contraction{
        .a = frame.in[0].data + down.x(y.origin) + across.x(x.origin) + group * blocks.channels + some.first,
        .b = frame.in[1].data + down.y(y.origin) + across.y(x.origin) + group * blocks.filters,
        .c = gradient + down.w(y.origin) + across.w(x.origin) + group * blocks.filters,
        .rows = {{{y.kept, down.x(y.kept_step), down.w(y.kept_step)},
                  {x.kept, across.x(x.kept_step), across.w(x.kept_step)},
                  {some.count, 1, across.output}}},
        .depth = {{{frame.cases, frame.in[0].stride, frame.in[1].stride},
                   {y.summed, down.x(y.summed_step), down.y(y.summed_step)},
                   {x.summed, across.x(x.summed_step), across.y(x.summed_step)}}},
        .columns = blocks.filters,
        .scale = scale,
        .accumulate = true};
  };
  return over_blocks(std::move(work), std::move(all), cuts, describe);
}

}  // namespace cudaconv::cpu
