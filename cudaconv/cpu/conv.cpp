// Picks a method for each direction of a Conv, and turns the strips of its two axes into Contractions.
#include "cudaconv/cpu/conv.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cudaconv/cpu/strips.h"
#include "nvmatrix/blas.h"

namespace cudaconv::cpu {
namespace {

constexpr Index kLargeWeights = Index{192} << 10U;
constexpr Index kTileRows = 8;
constexpr Index kFewCases = 4;
constexpr Index kSweptRows = 8;
constexpr double kFlopsPerTask = 2e5;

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

bool is_depthwise(const Conv& op, const Shape& in, const Shape& out) {
  return op.groups > 1 && op.groups == in.channels && op.groups == out.channels;
}

// A block is a strip of each axis. Where each filter has a channel to itself, a group would use
// one lane of a vector, so a block takes all the groups side by side.
struct Blocks {
  Blocks(const Conv& op, const Shape& in, const Shape& out, Strips down_strips, Strips across_strips)
      : downs(std::move(down_strips)),
        acrosses(std::move(across_strips)),
        depthwise(is_depthwise(op, in, out)),
        groups(depthwise ? 1 : op.groups),
        channels(in.channels / op.groups),
        filters(out.channels / op.groups),
        across{in.channels, channels * out.channels,
               op.local ? channels * out.channels * op.y.size * op.x.size : 0, out.channels},
        down{across.input * in.width, across.tap * op.x.size, across.position * out.width,
             across.output * out.width} {}

  // From here on, the pitches of the weights are those of this copy.
  void pack(const PackedWeights& packed, const Conv& op, const Shape& out) {
    across.tap = packed.tap_stride();
    across.position = op.local ? packed.position_stride() : 0;
    down.tap = across.tap * op.x.size;
    down.position = across.position * out.width;
  }

  struct Block {
    const Strip& y;
    const Strip& x;
  };

  [[nodiscard]] Index count() const { return std::ssize(downs) * std::ssize(acrosses); }
  [[nodiscard]] Block operator[](Index number) const {
    return {downs[number / std::ssize(acrosses)], acrosses[number % std::ssize(acrosses)]};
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

// Has `work` run describe(frame, blocks, block) for every block, for each piece or in so many `tasks`. Each
// of those takes its part of every block, and so stays in one region of the image from layer to layer. A
// local layer's blocks are all of about one size, so there a task takes whole ones.
template <class Describe>
Work over_blocks(Work work, Blocks blocks, Index tasks, Describe describe) {
  work.tasks = tasks;
  work.run = [blocks = std::move(blocks), tasks, describe](const Frame& frame) {
    const bool takes_whole = tasks > 0 && blocks.across.position != 0 && blocks.count() >= 2 * tasks;
    const Share own = takes_whole ? share(blocks.count(), frame.task, tasks) : Share{0, blocks.count()};
    for (Index number = own.first; number < own.first + own.count; ++number) {
      Contraction product = describe(frame, blocks, blocks[number]);
      join_depth(product.depth);
      product.by_column = blocks.depthwise;
      if (blocks.depthwise) product.columns = blocks.across.output;
      if (tasks > 0 && !takes_whole) {
        product.part = frame.task;
        product.parts = tasks;
      }
      frame.kernels.contract(product);
    }
  };
  return work;
}

// For a few cases the BLAS would spend most of its time copying the weights. This reads them once, in order.
void sweep(const Kernels& kernels, const nvmatrix::Product& product) {
  const auto& [a, b] = std::pair(product.a, product.b);
  for (Index i = 0; i < product.rows; ++i)
    std::fill_n(product.c + i * product.c_row_stride, product.columns, 0.0F);
  for (Index first = 0; first < product.depth; first += kSweptRows) {
    for (Index i = 0; i < product.rows; ++i) {
      kernels.add_up_multiples(a.data + i * a.row_stride + first, b.data + first * b.row_stride, b.row_stride,
                               product.c + i * product.c_row_stride,
                               std::min(kSweptRows, product.depth - first), product.columns);
    }
  }
}

// Each task takes a slice of the longer side of the product that describe(frame) gives.
template <class Describe>
Work in_slices(Work work, Index threads, Describe describe) {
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
    if (frame.cases <= kFewCases && !product.a.transposed && !product.b.transposed)
      return sweep(frame.kernels, product);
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
    flattens_ = in_.pixels() > 1;
    in_ = {in_.size(), 1, 1};
    op_.y = op_.x = {};
  }
  by_winograd_ = suits_winograd(op_, in_, out_);
}

bool Convolution::is_dense() const {
  return out_.pixels() == 1 && op_.groups == 1 && op_.y.start == 0 && op_.x.start == 0 &&
         op_.y.size == in_.height && op_.x.size == in_.width && op_.y_dilation == 1 && op_.x_dilation == 1;
}

Work Convolution::described(const char* name, std::vector<TensorId> reads) const {
  const char* kind = op_.local ? "local" : "conv";
  Work work{std::string(is_dense() ? "fc" : kind) + name + (by_winograd_ ? " (Winograd)" : ""),
            std::move(reads)};
  work.flops = 2.0 * static_cast<double>(weight_count_) * (op_.local ? 1 : out_.pixels());
  work.param_bytes = static_cast<double>(weight_count_) * sizeof(float);
  return work;
}

// 0 is for pieces. Small weights are shared out too if many threads would otherwise have no case.
Index Convolution::tasks(bool may_spread) const {
  if (is_large_) return threads_ > 1 && minibatch_ >= threads_ ? 2 * threads_ : threads_;
  const double flops = described("", {}).flops * static_cast<double>(minibatch_);
  const auto worthwhile = static_cast<Index>(std::min(flops / kFlopsPerTask, static_cast<double>(threads_)));
  return may_spread && 2 * minibatch_ <= threads_ && worthwhile > 1 ? worthwhile : 0;
}

std::optional<PackedWeights> Convolution::packed_weights(Direction direction) const {
  if (uses_blas() || is_depthwise(op_, in_, out_)) return std::nullopt;
  PackedWeights packed{op_.local ? out_.pixels() : 1, op_.groups, Index{op_.y.size} * op_.x.size,
                       in_.channels / op_.groups, out_.channels / op_.groups};
  if (direction == Direction::backward) std::swap(packed.depth, packed.columns);
  if (by_winograd_) packed = {16, 1, 1, packed.depth, packed.columns};
  return packed;
}

Work Convolution::pack(Direction direction, const PackedWeights& packed) const {
  return pack_weights(weights_, packed, direction == Direction::backward, by_winograd_);
}

Work Convolution::through_blas(Work work, Direction direction) const {
  return in_slices(std::move(work), threads_, [*this, direction](const Frame& frame) -> nvmatrix::Product {
    const bool backward = direction == Direction::backward;
    return {frame.cases,
            (backward ? in_ : out_).channels,
            (backward ? out_ : in_).channels,
            {frame.in[0].data, frame.in[0].stride},
            {frame.weights(weights_), out_.channels, backward},
            frame.out.data,
            frame.out.stride};
  });
}

Work Convolution::convolve(Direction direction, TensorId from, const std::optional<PackedWeights>& packed,
                           const Epilogue& epilogue) const {
  const bool backward = direction == Direction::backward;
  Work work = described(backward ? " input gradient" : "", epilogue.reads(from));
  if (uses_blas()) return through_blas(std::move(work), direction);
  if (by_winograd_ && packed) {
    return (backward ? winograd().reversed() : winograd())
        .convolve(std::move(work), *packed, epilogue, tasks(true));
  }
  const auto strips = backward ? by_input : by_output;
  Blocks all(op_, in_, out_, strips(rows_of(op_, in_, out_)), strips(columns_of(op_, in_, out_)));
  if (packed) all.pack(*packed, op_, out_);
  const auto describe = [=, weights = weights_](const Frame& frame, const Blocks& blocks,
                                                Blocks::Block block) {
    const auto& [y, x] = block;
    const Pitches& down = blocks.down;
    const Pitches& across = blocks.across;
    const auto read = backward ? &Pitches::y : &Pitches::x;
    const auto written = backward ? &Pitches::x : &Pitches::y;
    const Index depth = backward ? blocks.filters : blocks.channels;
    const Index columns = backward ? blocks.channels : blocks.filters;
    const Index corner = (down.*written)(y.origin) + (across.*written)(x.origin);
    const float* own = packed ? packed->data(frame) : frame.weights(weights);
    return Contraction{.a = frame.in[0].data + (down.*read)(y.origin) + (across.*read)(x.origin),
                       .b = own + down.w(y.origin) + across.w(x.origin),
                       .c = frame.out.data + corner,
                       .rows = {{{frame.cases, frame.in[0].stride, frame.out.stride},
                                 {y.kept, (down.*read)(y.kept_step), (down.*written)(y.kept_step)},
                                 {x.kept, (across.*read)(x.kept_step), (across.*written)(x.kept_step)}}},
                       .depth = {{{y.summed, (down.*read)(y.summed_step), down.w(y.summed_step)},
                                  {x.summed, (across.*read)(x.summed_step), across.w(x.summed_step)},
                                  {depth, 1, packed ? packed->width() : 0}}},
                       .columns = columns,
                       .panel_stride = packed ? packed->panel_stride() : kPanel,
                       .groups = {blocks.groups, depth, packed ? packed->group_stride() : 0, columns},
                       .finish = epilogue.finish(frame).from(0, corner)};
  };
  return over_blocks(std::move(work), std::move(all), tasks(true), describe);
}

Work Convolution::weight_gradient(TensorId x, TensorId g, GradientSums sums) const {
  Work work = described(" weight gradient", {x, g});
  if (uses_blas()) {
    return in_slices(std::move(work), threads_, [*this, sums](const Frame& frame) -> nvmatrix::Product {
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
  if (by_winograd_)
    return winograd().weight_gradient(std::move(work), sums, op_.gradient_scale, tasks(false));
  // Strips by tap have the longest sums, and no two write the same weights. But each tap of a few channels
  // would not fill a tile, so then all the taps go together, over the outputs that the edge clips alike. That
  // needs an image of which the edge is not the most.
  const Index channels = in_.channels / op_.groups;
  const bool is_cramped = is_depthwise(op_, in_, out_) && out_.pixels() < 4 * op_.y.size * op_.x.size;
  const bool taps_together = op_.local || (channels < kTileRows && !is_large_ && !is_cramped);
  const auto strips = [&](const Line& line) {
    return taps_together ? with_roles_swapped(by_output(line)) : by_tap(line);
  };
  Blocks all(op_, in_, out_, strips(rows_of(op_, in_, out_)), strips(columns_of(op_, in_, out_)));
  const auto describe = [sums, scale = op_.gradient_scale, large = is_large_](
                            const Frame& frame, const Blocks& blocks, Blocks::Block block) {
    const auto& [y, x] = block;
    const Pitches& down = blocks.down;
    const Pitches& across = blocks.across;
    return Contraction{.a = frame.in[0].data + down.x(y.origin) + across.x(x.origin),
                       .b = frame.in[1].data + down.y(y.origin) + across.y(x.origin),
                       .c = sums.of(frame, large ? 0 : frame.task) + down.w(y.origin) + across.w(x.origin),
                       .rows = {{{y.kept, down.x(y.kept_step), down.w(y.kept_step)},
                                 {x.kept, across.x(x.kept_step), across.w(x.kept_step)},
                                 {blocks.channels, 1, across.output}}},
                       .depth = {{{frame.cases, frame.in[0].stride, frame.in[1].stride},
                                  {y.summed, down.x(y.summed_step), down.y(y.summed_step)},
                                  {x.summed, across.x(x.summed_step), across.y(x.summed_step)}}},
                       .columns = blocks.filters,
                       .groups = {blocks.groups, blocks.channels, blocks.filters, blocks.filters},
                       .accumulate = true,
                       .scale = scale,
                       .workspace = frame.workspace};
  };
  return over_blocks(with_workspace(kContractionWorkspace, std::move(work)), std::move(all), tasks(false),
                     describe);
}

}  // namespace cudaconv::cpu
