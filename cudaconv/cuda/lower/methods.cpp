#include "cudaconv/cuda/lower/methods.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "cudaconv/cuda/model/float_tiling.h"
#include "cudaconv/cuda/model/large_tiling.h"
#include "cudaconv/cuda/model/plane_tiling.h"

namespace cudaconv::cuda {
namespace {

// Kernels find their way within one array by ints.
constexpr std::int64_t kLargestArray = std::int64_t{1} << 30;
constexpr std::int64_t kMostTiledPixels = std::int64_t{1} << 26;
// In the convolutions of one case.
constexpr double kMostChainedFlops = 1e9;
constexpr int kMostWavesWithNorms = 4;
constexpr int kMostWavesWithoutWarpgroups = 10;  // whose tiled kernels are slower

constexpr std::int64_t kFewestTiledWeights = 1500000;
constexpr int kTallestWindow = 16;
constexpr int kMostUnfoldedChannels = 128;
constexpr int kMostFoldedChannels = 64;
// The tensor cores then do that many times the work, and are still far ahead of the plain kernel.
constexpr int kMostMergedGroups = 32;
constexpr std::int64_t kFewestBlasWeights = 1 << 15;
// Every block reads all of a dense layer's weights. Up to here that costs less than breaking the chain twice.
constexpr std::int64_t kMostDenseBytes = 300'000;
constexpr std::int64_t kAlwaysDenseBytes = 48'000;
// Up to here one copy of a convolution's weights may well stay on chip from the forward pass to the backward.
constexpr std::int64_t kMostReusedBytes = 56'000;

std::int64_t packed_bytes(const Geometry& g) {
  return std::int64_t{g.local ? g.out.pixels() : 1} * g.taps() * round_up(g.channels(), 16) *
         round_up(g.out.channels, 16) * 2;
}

bool fully_connected(const Geometry& g) {
  return g.groups == 1 && !g.dilated() && g.out.pixels() == 1 && g.y.size == g.in.height && g.y.start == 0 &&
         g.x.size == g.in.width && g.x.start == 0;
}

bool gains_by_unfolding(const Geometry& g) {
  return g.groups == 1 && !g.dilated() && g.in.channels < 16 &&
         g.x.size <= kMostUnfoldedChannels / g.in.channels &&
         ceil_div(g.x.size * g.in.channels, 16) < g.x.size;
}

Geometry unfolded(Geometry g) {
  g.in = {g.x.size * g.in.channels, g.in.height, g.out.width};
  g.x = {};
  return g;
}

// See kernels/common/folding.cuh.
Geometry folded(const Geometry& g) {
  const Taps y{{ceil_div(g.y.size, g.y.stride)}};
  const Taps x{{ceil_div(g.x.size, g.x.stride)}};
  return {{g.in.channels * g.y.stride * g.x.stride, g.out.height + y.size - 1, g.out.width + x.size - 1},
          g.out,
          y,
          x};
}

bool gains_by_folding(const Geometry& g) {
  const std::int64_t block = std::int64_t{g.y.stride} * g.x.stride;
  if (!gains_by_unfolding(g) || g.local || g.out.pixels() == 1 || g.in.channels > 8 || block == 1 ||
      block * g.in.channels > kMostFoldedChannels)
    return false;
  const auto steps = [](const Geometry& form) { return form.taps() * ceil_div(form.in.channels, 16); };
  return 2 * steps(folded(g)) <= 3 * steps(unfolded(g));
}

bool has_whole_groups(const Geometry& g) {
  return g.groups == 1 || (g.channels() % 16 == 0 && g.filters() % 16 == 0);
}

// With as few neighbouring groups taken for one as the tensor cores need, unless there is no call for that.
std::optional<Geometry> merged(const Geometry& g, const Target& target) {
  if (has_whole_groups(g) || g.local || g.out.pixels() == 1 || suits_plane_tiles(g, target)) return {};
  for (int together = 2; together <= std::min(g.groups, kMostMergedGroups); ++together) {
    Geometry wider = g;
    wider.groups /= together;
    if (g.groups % together == 0 && has_whole_groups(wider) && packed_bytes(wider) <= kLargestArray)
      return wider;
  }
  return {};
}

// Worth it once moving the weights takes longer than a tiled kernel needs to get going.
bool gains_by_flattening(const Geometry& g, const Target& target) {
  return fully_connected(g) && (g.in.pixels() == 1 || g.in.channels % 16 == 0) &&
         (target.always_tiled || g.weights() >= kFewestTiledWeights) && packed_bytes(g) <= kLargestArray &&
         std::max(vectors_of(g.in), vectors_of(g.out)) * round_up(target.minibatch, 8) * 16 <= kLargestArray;
}

Method without_tensor_cores(const Geometry& g, const Target& target) {
  const bool rows_have_no_gaps = g.in.channels % 8 == 0 || g.in.pixels() == 1;
  const bool large = g.weights() >= kFewestBlasWeights;
  if (target.plain || g.dilated()) return Method::plain;
  if (fully_connected(g) && rows_have_no_gaps && large) return Method::blas;
  return suits_float_tiles(g, target) ? Method::floats : Method::plain;
}

bool can_be_tiled(const Geometry& g, bool with_backward, const Target& target) {
  return std::max(g.y.size, g.x.size) <= kTallestWindow &&
         std::int64_t{target.minibatch} * std::max(g.in.pixels(), g.out.pixels()) <= kMostTiledPixels &&
         tile_over_minibatch(g, Direction::forward, false, target).cycles < kNever &&
         (!with_backward || tile_over_minibatch(g, Direction::backward, false, target).cycles < kNever) &&
         !gradient_tiles(g, target).empty();
}

Geometry geometry_of(const Graph& graph, const Node& node, const Conv& conv) {
  const auto taps = [](const Window& window, int dilation) {
    return Taps{window, window.size > 1 ? dilation : 1};
  };
  return {graph.node(node.inputs[0]).shape, node.shape,  taps(conv.y, conv.y_dilation),
          taps(conv.x, conv.x_dilation),    conv.groups, conv.local};
}

// Batch norm ends a chain at every layer. That pays only while a case fits on chip, and the cases are not
// many more than the multiprocessors.
bool suits_short_chains(const Shape& shape, const Target& target) {
  return target.waves() <= (target.warpgroups ? kMostWavesWithNorms : kMostWavesWithoutWarpgroups) &&
         vectors_of(shape) * 16 <= target.shared_bytes;
}

// Chains gain by keeping a case on chip and by their few launches. Large cases gain little from either, and
// many weights over few pixels leave a chain waiting for them.
bool prefers_tiles(const Graph& graph, const Target& target) {
  double flops = 0;
  double cycles_saved = 0;
  for (const Node& node : graph.nodes()) {
    if (is_any_of<BatchNorm>(node.op) && !suits_short_chains(node.shape, target)) return true;
    const auto* conv = std::get_if<Conv>(&node.op);
    if (conv == nullptr || conv->local || node.shape.pixels() == 1) continue;
    const Geometry g = geometry_of(graph, node, *conv);
    if (g.dilated() || suits_plane_tiles(g, target) || merged(g, target)) return true;
    const double waiting = static_cast<double>(packed_bytes(g)) / kCachedBytesPerCycle -
                           g.flops() / target.rates.flops_per_cycle;
    flops += g.flops();
    cycles_saved += 2 * target.waves() * std::max(waiting, 0.0) - kTiledLayerCycles;
  }
  return target.always_tiled || flops > kMostChainedFlops || cycles_saved > 0;
}

Method with_tensor_cores(const Geometry& g, bool tiles, bool with_backward, const Target& target) {
  if (suits_plane_tiles(g, target)) return Method::planes;
  const std::int64_t bytes = packed_bytes(g);
  if (!has_whole_groups(g) || bytes > kLargestArray) return Method::plain;
  if (g.dilated()) {
    return !g.local && g.out.pixels() > 1 && can_be_tiled(g, with_backward, target) ? Method::tiled
                                                                                    : Method::plain;
  }
  if (g.local || g.out.pixels() == 1) {
    const std::int64_t vectors = std::max(vectors_of(g.in), vectors_of(g.out));
    if (vectors * round_up(target.minibatch, 8) * 16 > kLargestArray) return Method::plain;
    const bool small = bytes <= kAlwaysDenseBytes || bytes * target.waves() <= kMostDenseBytes;
    return fully_connected(g) && small ? Method::dense : Method::across_cases;
  }
  if (tiles && can_be_tiled(g, with_backward, target)) return Method::tiled;
  // The weight gradient needs two buffers, each with a row of the output and the input that it sees.
  const std::int64_t least_band = (2 * std::int64_t{g.out.width} + std::int64_t{g.y.size} * g.in.width) * 16;
  return g.y.size <= kTallestWindow && 2 * least_band < target.shared_bytes - 1024 ? Method::spatial
                                                                                   : Method::plain;
}

PackedWeights pack(Methods& methods, ParamId param, const Geometry& g, Method method, bool by_filters,
                   const std::optional<calls::Folding>& folding = {},
                   const std::optional<calls::Merging>& merging = {}) {
  const int rows = method == Method::spatial || method == Method::tiled ? g.y.size : 1;
  const auto found = std::ranges::find_if(methods.packed, [&](const PackedWeights& copy) {
    return copy.param == param && copy.channels == g.channels() && copy.rows == rows &&
           copy.by_filters == by_filters && !copy.folded && !folding && !copy.merged && !merging;
  });
  if (found != methods.packed.end()) return *found;
  methods.packed.push_back({param, g.channels(), rows, g.x.size, by_filters, methods.packed_bytes,
                            packed_bytes(g), folding, merging});
  methods.packed_bytes += methods.packed.back().bytes;
  return methods.packed.back();
}

}  // namespace

Methods choose_methods(const Graph& graph, const Target& target, bool backward) {
  const std::vector<bool> learns = learning_nodes(graph);
  const bool tiles = prefers_tiles(graph, target);
  Methods methods;
  for (NodeId id = 0; std::cmp_less(id, graph.nodes().size()); ++id) {
    const Node& node = graph.node(id);
    const auto* conv = std::get_if<Conv>(&node.op);
    if (conv == nullptr) continue;
    const Geometry given = geometry_of(graph, node, *conv);
    Convolution& chosen = methods.convolutions[id];
    chosen.geometry = given;
    if (!target.tensor_cores()) {
      chosen.method = without_tensor_cores(given, target);
      if (chosen.method == Method::floats) chosen.geometry = for_float_tiles(given);
      continue;
    }
    if (tiles && !learns[node.inputs[0]] && gains_by_folding(given) &&
        can_be_tiled(folded(given), false, target)) {
      const PackedWeights packed = pack(methods, conv->weights, folded(given), Method::tiled, false,
                                        calls::Folding{given.y, given.x, given.in.channels});
      chosen = {Method::tiled, folded(given), false, false, packed, packed};
      methods.tiled = true;
      continue;
    }
    if (const auto wider = merged(given, target);
        wider && can_be_tiled(*wider, learns[node.inputs[0]], target)) {
      const auto copy = [&](bool by_filters) {
        return pack(methods, conv->weights, *wider, Method::tiled, by_filters, {},
                    calls::Merging{given.channels(), given.filters()});
      };
      const PackedWeights packed = copy(false);
      chosen = {Method::tiled, *wider, false,
                false,         packed, backward && learns[node.inputs[0]] ? copy(true) : packed};
      methods.tiled = true;
      continue;
    }
    const bool unfold = !learns[node.inputs[0]] && gains_by_unfolding(given);
    const Geometry geometry = unfold ? unfolded(given) : given;
    if (gains_by_flattening(geometry, target)) {
      const Geometry flat{.in = {geometry.in.size()}, .out = given.out};
      const PackedWeights packed = pack(methods, conv->weights, flat, Method::tiled, false);
      chosen = {Method::tiled, flat, unfold, true, packed, packed};
      continue;
    }
    const Method method = with_tensor_cores(geometry, tiles, learns[node.inputs[0]], target);
    methods.tiled |= method == Method::tiled || method == Method::planes;
    if (method == Method::planes) chosen.method = method;
    if (method == Method::plain || method == Method::planes) continue;
    const bool streams =
        method == Method::tiled || (target.warpgroups && method == Method::spatial && conv->groups == 1 &&
                                    packed_bytes(geometry) > kMostReusedBytes);
    chosen = {method,
              geometry,
              unfold,
              false,
              pack(methods, conv->weights, geometry, method, false),
              pack(methods, conv->weights, geometry, method, streams && backward && learns[node.inputs[0]])};
  }
  return methods;
}

}  // namespace cudaconv::cuda
