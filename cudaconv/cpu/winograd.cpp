#include "cudaconv/cpu/winograd.h"

#include <algorithm>
#include <utility>

namespace cudaconv::cpu {
namespace {

constexpr Index kPositions = 16;
constexpr Index kBlockTiles = 96;      // they share each reading of the weights
constexpr Index kFewestChannels = 16;  // below it, the transforms cost more than they save
constexpr Index kColumnGroup = 64;     // the widest tile of any instruction set
constexpr Index kGradientSide = 128;   // channels, and filters, whose gradients are summed together

Index tiles_of(const Shape& out) { return Index{ceil_div(out.height, 2)} * ceil_div(out.width, 2); }

// How many products a plain convolution needs along an axis. It skips the padding.
Index products(const Window& window, Index inputs, Index outputs) {
  Index count = 0;
  for (Index first = window.start; first < window.start + 3; ++first) {
    count += std::max<Index>(0, std::min(first + outputs, inputs) - std::max<Index>(first, 0));
  }
  return count;
}

// The floats of `rows` rows at each position. Strides that are odd in cache lines spread over all the sets.
struct Layout {
  Layout(Index rows, Index columns)
      : row(round_up(columns, kSlack) + (round_up(columns, kSlack) % 128 == 0 ? kSlack : 0)),
        position(rows * row + (rows * row / kSlack % 2 == 0 ? kSlack : 0)) {}

  [[nodiscard]] Index floats() const { return kPositions * position + kSlack; }
  [[nodiscard]] Spectra at(float* data) const { return {data, row, position}; }

  Index row;
  Index position;
};

Patches patches(const Shape& shape, const Cases& tensor, const Shape& out, Share tiles, Index channels) {
  return {shape, tensor.stride, 0, 0, ceil_div(out.height, 2), ceil_div(out.width, 2), tiles, channels};
}

Patches input_patches(const Winograd& layer, const Cases& x, Share tiles, Index channels) {
  Patches result = patches(layer.in, x, layer.out, tiles, channels);
  result.top = layer.top;
  result.left = layer.left;
  return result;
}

// Calls visit(block) for nearly equal blocks of at most `most` tiles.
template <class Visit>
void in_blocks(Share tiles, Index most, Visit visit) {
  if (tiles.count == 0) return;
  const Index size =
      std::min(most, round_up(ceil_div(tiles.count, ceil_div(tiles.count, most)), kWholeTiles));
  for (Index done = 0; done < tiles.count; done += size)
    visit(Share{tiles.first + done, std::min(size, tiles.count - done)});
}

}  // namespace

bool suits_winograd(const Conv& op, const Shape& in, const Shape& out) {
  const auto is_plain = [](const Window& window, int dilation) {
    return window.size == 3 && window.stride == 1 && dilation == 1;
  };
  return is_plain(op.y, op.y_dilation) && is_plain(op.x, op.x_dilation) && op.groups == 1 && !op.local &&
         std::min(in.channels, out.channels) >= kFewestChannels &&
         products(op.y, in.height, out.height) * products(op.x, in.width, out.width) >=
             (kPositions + 4) * std::max(tiles_of(out), tiles_of(in));
}

Work Winograd::convolve(Work work, const PackedWeights& weights, const Epilogue& epilogue,
                        Index parts) const {
  const Index most = std::min(kBlockTiles, most_cases * tiles_of(out));
  const Layout inputs(most, in.channels);
  const Layout results(most, out.channels);
  // Each position's results overwrite the inputs of the one before, which are still in the cache.
  const Index position_stride = std::max(inputs.position, results.position);
  work.tasks = parts;
  work.workspace = (kPositions + 1) * position_stride + kSlack;
  work.run = [=, *this](const Frame& frame) {
    Share tiles{0, frame.cases * tiles_of(out)};
    Share filters{0, out.channels};
    // With few tiles, it costs less for every task to transform them all than to read all the weights.
    if (const Index groups = out.channels / kColumnGroup;
        parts > 1 && groups >= parts && 2 * tiles.count < kBlockTiles * parts) {
      const Share own = share(groups, frame.task, parts);
      filters.first = own.first * kColumnGroup;
      filters.count = frame.task == parts - 1 ? out.channels - filters.first : own.count * kColumnGroup;
    } else if (parts > 1) {
      tiles = share(tiles.count, frame.task, parts);
    }
    const Spectra v{frame.workspace + position_stride, inputs.row, position_stride};
    const Spectra m{frame.workspace, results.row, position_stride};
    const Finish finish = epilogue.finish(frame).from(filters.first, filters.first);
    in_blocks(tiles, most, [&](Share block) {
      frame.kernels.transform_inputs(input_patches(*this, frame.in[0], block, in.channels), frame.in[0].data,
                                     v);
      Contraction product{.a = v.data,
                          .b = weights.data(frame) + filters.first / kPanel * weights.panel_stride(),
                          .c = m.data,
                          .rows = {{{}, {}, {block.count, v.tile_stride, m.tile_stride}}},
                          .depth = {{{}, {}, {in.channels, 1, kPanel}}},
                          .columns = round_up(filters.count, kPanel),
                          .panel_stride = weights.panel_stride()};
      for (Index position = 0; position < kPositions; ++position) {
        frame.kernels.contract(product);
        product.a += v.position_stride;
        product.b += weights.position_stride();
        product.c += m.position_stride;
      }
      frame.kernels.restore_outputs(patches(out, frame.out, out, block, filters.count), m, finish,
                                    frame.out.data + filters.first);
    });
  };
  return work;
}

Work Winograd::weight_gradient(Work work, GradientSums sums, float scale, Index parts) const {
  const Index channels = std::min<Index>(in.channels, kGradientSide);
  const Index filters = std::min<Index>(out.channels, kGradientSide);
  const Index across = ceil_div<Index>(out.channels, filters);
  const Index squares = ceil_div<Index>(in.channels, channels) * across;
  const Index most = std::min(kBlockTiles, most_cases * tiles_of(out));
  const Layout inputs(most, channels);
  const Layout gradients(most, filters);
  const Layout totals(channels, filters);
  work.tasks = parts > 0 ? squares : 0;
  work.workspace = inputs.floats() + gradients.floats() + totals.floats();
  const auto add_square = [=, *this](const Frame& frame, Index square, float* gradient) {
    const Index channel = square / across * channels;
    const Index filter = square % across * filters;
    const Index rows = std::min(channels, in.channels - channel);
    const Index columns = std::min(filters, out.channels - filter);
    const Spectra v = inputs.at(frame.workspace);
    const Spectra m = gradients.at(v.data + inputs.floats());
    const Spectra u = totals.at(m.data + gradients.floats());
    in_blocks({0, frame.cases * tiles_of(out)}, most, [&](Share block) {
      frame.kernels.transform_inputs(input_patches(*this, frame.in[0], block, rows),
                                     frame.in[0].data + channel, v);
      frame.kernels.transform_gradients(patches(out, frame.in[1], out, block, columns),
                                        frame.in[1].data + filter, m);
      for (Index position = 0; position < kPositions; ++position) {
        frame.kernels.contract({.a = v.data + position * v.position_stride,
                                .b = m.data + position * m.position_stride,
                                .c = u.data + position * u.position_stride,
                                .rows = {{{}, {}, {rows, 1, u.tile_stride}}},
                                .depth = {{{}, {}, {block.count, v.tile_stride, m.tile_stride}}},
                                .columns = columns,
                                .accumulate = block.first > 0});
      }
    });
    const Spectra own{gradient + channel * out.channels + filter, out.channels,
                      Index{in.channels} * out.channels};
    if (frame.cases > 0) frame.kernels.restore_weights(u, scale, own, rows, columns);
  };
  work.run = [=](const Frame& frame) {
    if (parts > 0) return add_square(frame, frame.task, sums.of(frame, 0));
    for (Index square = 0; square < squares; ++square) add_square(frame, square, sums.of(frame, frame.task));
  };
  return work;
}

}  // namespace cudaconv::cpu
