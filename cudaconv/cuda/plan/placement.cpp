#include "cudaconv/cuda/plan/placement.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <set>
#include <utility>
#include <variant>
#include <vector>

#include "cudaconv/cuda/model/estimates.h"
#include "cudaconv/cuda/model/float_tiling.h"
#include "cudaconv/cuda/model/gradient_tiling.h"
#include "cudaconv/cuda/model/large_tiling.h"
#include "cudaconv/cuda/plan/buckets.h"
#include "cudaconv/cuda/plan/overlaps.h"
#include "cudaconv/cuda/plan/spreading.h"
#include "cudaconv/cuda/plan/updates.h"

namespace cudaconv::cuda {
namespace {

// Longer kernels compile slowly, and one after the other.
constexpr std::size_t kLongestChain = 64;
constexpr int kMostChainedConvolutions = 12;
// In one case's forward pass. Beyond this a launch matters little, and two halves compile side by side, and
// to better code.
constexpr double kMostUnpartedFlops = 4e7;
constexpr std::size_t kMostGradients = 16;
// A gradient that updates cannot split the minibatch, so it needs enough weights to share out.
constexpr std::int64_t kFewestUpdatedWeightsPerCase = 4000;
// Tiled gradients that share a kernel leave fewer partial sums, but their operands stay in memory until it
// runs.
constexpr std::size_t kMostTiledGradients = 6;
constexpr double kMostWaitingFlops = 1.5e11;

// Plain products need many blocks for a case, to hide the latency of their loads.
bool joins_chains(const Stage& stage) {
  return scope_of(stage.kind) == Scope::of_case && stage.kind != Kind::convolve_plainly && stage.blocks == 0;
}

auto convolutions_in(const Program& program, const std::vector<int>& chain) {
  return std::ranges::count(chain, Kind::convolve, [&](int id) { return program.stages[id].kind; });
}

// Whether a whole step's chain should end with the forward pass.
bool parts_before(const Program& program, const std::vector<int>& chain, int next) {
  double flops = 0;
  for (const int id : chain) flops += program.stages[id].flops;
  return next == program.forward_stages && std::cmp_equal(chain.size(), next) && flops > kMostUnpartedFlops;
}

std::vector<Group> group_stages(const Graph& graph, const Program& program, const Target& target) {
  std::vector<Group> groups;
  std::vector<Group> gradients;
  Group waiting;
  double waiting_flops = 0;
  const auto run_waiting = [&] {
    if (!waiting.stages.empty()) groups.push_back(std::exchange(waiting, {}));
    waiting_flops = 0;
  };
  const auto run_gradients = [&] {
    run_waiting();
    std::ranges::move(std::exchange(gradients, {}), std::back_inserter(groups));
  };
  const auto is_flat = [](const Stage& stage) { return stage.geometry.out.pixels() == 1; };
  BucketGauge bucket(graph);
  for (int id = 0; std::cmp_less(id, program.stages.size()); ++id) {
    const Stage& stage = program.stages[id];
    if (!stage.runs()) continue;
    if (target.ranks && bucket.is_full_before(stage)) run_gradients();
    if (stage.kind == Kind::weight_gradient_tiled) {
      // Fully connected layers have many short blocks, which would hold up the long ones.
      if (!waiting.stages.empty() && is_flat(stage) != is_flat(program.stages[waiting.stages[0]]))
        run_waiting();
      waiting.stages.push_back(id);
      waiting_flops += stage.flops * target.minibatch;
      if (!target.chained || waiting.stages.size() == kMostTiledGradients ||
          waiting_flops > kMostWaitingFlops)
        run_waiting();
      continue;
    }
    std::vector<Group>& list = scope_of(stage.kind) == Scope::grouped ? gradients : groups;
    bool joins = target.chained && !list.empty();
    if (joins && scope_of(stage.kind) == Scope::grouped) {
      double seconds = seconds_at_most(stage, target);
      for (const int other : list.back().stages) seconds += seconds_at_most(program.stages[other], target);
      joins = list.back().stages.size() < kMostGradients && seconds < kMostLaunchSeconds;
    } else if (joins) {
      const std::vector<int>& chain = list.back().stages;
      joins = joins_chains(stage) && !stage.coefficients && joins_chains(program.stages[chain.back()]) &&
              chain.size() < kLongestChain && convolutions_in(program, chain) < kMostChainedConvolutions &&
              !parts_before(program, chain, id);
    }
    if (!joins) list.emplace_back();
    list.back().stages.push_back(id);
  }
  run_gradients();
  return groups;
}

// A large local or fully connected layer's step is mostly moving its weights. If their gradient's kernel
// updates them, that gradient need not be moved too, and the rest is moved while other gradients multiply.
bool gains_by_updating(const Graph& graph, const Stage& stage, const Target& target) {
  const bool flat = stage.kind == Kind::weight_gradient_tiled && stage.input().flattened;
  if (!flat && stage.kind != Kind::weight_gradient_across) return false;
  const PartialSums& sums = stage.sums[0];
  const Param& param = graph.param(sums.param);
  const auto uses = std::ranges::count_if(graph.nodes(), [&](const Node& node) {
    return std::ranges::count(params_of(node.op), sums.param) > 0;
  });
  const bool large = param.size() >= kFewestUpdatedWeightsPerCase * std::max(target.minibatch, 128);
  return (large || target.always_tiled) && uses == 1 && sums.scale == 1 && param.filters % 4 == 0 &&
         stage.geometry.groups == 1 && param.learning.elementwise();
}

void alternate_directions(Program& program) {
  bool reversed = false;
  for (Stage& stage : program.stages) {
    const bool sweeps = stage.kind == Kind::grid_stride || stage.kind == Kind::convolve_tiled ||
                        stage.kind == Kind::convolve_planes;
    if (sweeps && stage.runs()) stage.reversed = reversed = !reversed;
  }
}

class Placer {
 public:
  Placer(const Graph& graph, const Program& program, Mode mode, const Target& target)
      : graph_(graph), program_(program), mode_(mode), target_(target), group_of_(program.stages.size()) {}

  Placement place() {
    // Whether the step ends in an update's kernel, and not in a gradient that still reads the data.
    const bool updates =
        mode_ != Mode::test && std::ranges::count_if(graph_.params(), &Param::trainable) >
                                   std::ranges::count_if(program_.stages, [](const Stage& stage) {
                                     return stage.update.has_value();
                                   });
    placement_.groups = group_stages(graph_, program_, target_);
    placement_.tilings.resize(program_.stages.size());
    for (int index = 0; std::cmp_less(index, placement_.groups.size()); ++index) {
      Group& group = placement_.groups[index];
      for (const int id : group.stages) group_of_[id] = index;
      if (scope_of(program_.stages[group.stages[0]].kind) == Scope::of_case) {
        const int early = index == 0 && updates && target_.hopper ? count_early_stages(program_, group) : 0;
        group.shared = lay_out_shared_memory(program_, group.stages, early, target_);
      }
      tile(group);
      note_buffers(index);
    }

    placement_.arena_bytes = placement_.arena.pack(program_.reserved_bytes, kAlignment);
    place_views();
    return std::move(placement_);
  }

 private:
  [[nodiscard]] int end() const { return static_cast<int>(placement_.groups.size()); }

  void tile(const Group& group) {
    std::vector<const Stage*> gradients;
    for (int time = 0; std::cmp_less(time, group.stages.size()); ++time) {
      const Stage& stage = program_.stages[group.stages[time]];
      Tiling& tiling = placement_.tilings[group.stages[time]];
      switch (stage.kind) {
        case Kind::vectors:
        case Kind::one_block:
        case Kind::convolve_plainly:
        case Kind::multiply_dense:
        case Kind::rank_sum:
        case Kind::cublas:
          break;
        case Kind::convolve:
          tiling = group.shared.tile(program_, stage, time, target_, group.shared.exchange_room(time));
          break;
        case Kind::weight_gradient_of_case:
          tiling = tile_gradient_of_case(stage.geometry, stage.sums.size() > 1, target_).value_or(Tiling{});
          break;
        case Kind::grid_stride:
        case Kind::convolve_tiled:
        case Kind::convolve_planes:
        case Kind::per_channel:
          tiling = tile_alone(program_, stage, target_);
          break;
        case Kind::convolve_floats:
          tiling = tile_floats(stage.geometry, stage.direction, target_);
          break;
        case Kind::multiply_across:
          tiling = tile_across_cases(stage.geometry, stage.direction, target_);
          break;
        case Kind::weight_gradient:
        case Kind::weight_gradient_tiled:
        case Kind::weight_gradient_across:
        case Kind::weight_gradient_floats:
        case Kind::weight_gradient_plainly:
          gradients.push_back(&stage);
      }
    }
    if (gradients.empty()) return;
    const std::vector<Tiling> tilings = tile_gradients(gradients, target_);
    for (std::size_t i = 0; i < gradients.size(); ++i) placement_.tilings[group.stages[i]] = tilings[i];
  }

  void note_read(const Tile& tile, int index) {
    const Value& value = program_.values[tile.value];
    // An early stage writes while the step before still ends.
    const int last = value.producer < placement_.groups[0].shared.early_stages ? end() : index;
    Tile stored = tile;
    if (tile.can_be_view(program_)) {
      stored = tile.of(program_.place_of(tile.value).whole);
      if (stored != tile) views_.insert(tile);
      for (const ValueId part : value.made_of) note_read(tile.of(part), index);
      if (!value.made_of.empty()) return;
    }
    placement_.arena.use(stored, Strides(program_, stored).minibatch, group_of_[value.producer], last);
  }

  void place_views() {
    for (const Tile& tile : views_) {
      const auto [whole, plane] = program_.place_of(tile.value);
      const Strides strides(program_, tile);
      Buffer view = placement_.arena.buffers.at(tile.of(whole));
      view.offset += plane * (strides.minibatch / planes_of(program_.values[tile.value].shape.channels));
      view.size = strides.minibatch;
      placement_.arena.buffers[tile] = view;
    }
  }

  void note_buffers(int index) {
    const Group& group = placement_.groups[index];
    for (int time = 0; std::cmp_less(time, group.stages.size()); ++time) {
      const int id = group.stages[time];
      const Stage& stage = program_.stages[id];
      for (const Read& read : program_.stored_reads(stage)) {
        const Tile tile(program_, read);
        const SharedBuffer* buffer = group.shared.find(tile, time);
        if (buffer == nullptr || buffer->fetched) note_read(tile, index);
      }
      for (int i = stage.update ? 1 : 0; std::cmp_less(i, stage.sums.size()); ++i) {
        const PartialSums& sums = stage.sums[i];
        placement_.arena.use(SumsId{id, i},
                             floats_of_sums(graph_.param(sums.param), sums.channels) * 4 * sums.per_split *
                                 placement_.tilings[id].splits,
                             index, end());
      }
    }
  }

  const Graph& graph_;
  const Program& program_;
  Mode mode_;
  const Target& target_;
  std::vector<int> group_of_;
  std::set<Tile> views_;
  Placement placement_;
};

}  // namespace

Placement place(const Graph& graph, const Methods& methods, Program& program, Mode mode,
                const Target& target) {
  if (program.stages.empty()) return {};
  for (Stage& stage : program.stages) {
    if (mode == Mode::train && !target.ranks && !needs_norm(graph, target) &&
        gains_by_updating(graph, stage, target))
      stage.update = UpdatePlanner{graph, methods, target}.learn(stage.sums[0].param, Action::update, 4);
  }
  for (const Group& group : group_stages(graph, program, target)) {
    if (target.chained && joins_chains(program.stages[group.stages[0]]))
      spread_stages(program, group.stages, target);
  }
  alternate_directions(program);
  return Placer(graph, program, mode, target).place();
}

}  // namespace cudaconv::cuda
