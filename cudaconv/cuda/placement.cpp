#include "cudaconv/cuda/placement.h"

#include <algorithm>
#include <iterator>

#include "cudaconv/cuda/buckets.h"
#include "cudaconv/cuda/float_tiling.h"
#include "cudaconv/cuda/jobs.h"
#include "cudaconv/cuda/large_tiling.h"
#include "cudaconv/cuda/spreading.h"

namespace cudaconv::cuda {
namespace {

// Longer kernels compile slowly, and one after the other.
constexpr std::size_t kLongestChain = 64;
// In one case's forward pass. Beyond this a launch matters little, and two halves compile side by side, and
// to better code.
constexpr double kMostUnpartedFlops = 4e7;
constexpr std::size_t kMostJobs = 12;
// A job that updates cannot split the minibatch, so it needs enough weights to share out.
constexpr std::int64_t kFewestUpdatedWeightsPerCase = 4000;
// Tiled jobs that share a kernel leave fewer partial sums, but their operands stay in memory until it runs.
constexpr std::size_t kMostTiledJobs = 6;
constexpr double kMostWaitingFlops = 1.5e11;

// Plain products need many blocks for a case, to hide the latency of their loads.
bool joins_chains(const Stage& stage) {
  return works_by_case(stage.kind) && stage.kind != Kind::plain && stage.blocks == 0;
}

// Whether a whole step's chain should end with the forward pass.
bool parts_before(const Program& program, const std::vector<int>& chain, int next) {
  double flops = 0;
  for (const int id : chain) flops += program.stages[id].flops;
  return next == program.forward_stages && std::cmp_equal(chain.size(), next) && flops > kMostUnpartedFlops;
}

std::vector<Group> group_stages(const Graph& graph, const Program& program, const Target& target) {
  std::vector<Group> groups;
  std::vector<Group> jobs;
  Group waiting;
  double waiting_flops = 0;
  const auto run_waiting = [&] {
    if (!waiting.stages.empty()) groups.push_back(std::exchange(waiting, {}));
    waiting_flops = 0;
  };
  const auto run_jobs = [&] {
    run_waiting();
    std::ranges::move(std::exchange(jobs, {}), std::back_inserter(groups));
  };
  const auto is_flat = [](const Stage& job) { return job.geometry.out.pixels() == 1; };
  BucketGauge bucket(graph);
  for (int id = 0; std::cmp_less(id, program.stages.size()); ++id) {
    const Stage& stage = program.stages[id];
    if (target.ranks && bucket.is_full_before(stage)) run_jobs();
    if (stage.kind == Kind::tiled_job) {
      // Fully connected layers have many short blocks, which would hold up the long ones.
      if (!waiting.stages.empty() && is_flat(stage) != is_flat(program.stages[waiting.stages[0]]))
        run_waiting();
      waiting.stages.push_back(id);
      waiting_flops += stage.flops * target.minibatch;
      if (!target.chained || waiting.stages.size() == kMostTiledJobs || waiting_flops > kMostWaitingFlops)
        run_waiting();
      continue;
    }
    std::vector<Group>& list = is_job(stage.kind) ? jobs : groups;
    bool joins = target.chained && !list.empty();
    if (joins && is_job(stage.kind)) {
      joins = list.back().stages.size() < kMostJobs;
    } else if (joins) {
      const std::vector<int>& chain = list.back().stages;
      joins = joins_chains(stage) && joins_chains(program.stages[chain.back()]) &&
              chain.size() < kLongestChain && !parts_before(program, chain, id);
    }
    if (!joins) list.emplace_back();
    list.back().stages.push_back(id);
  }
  run_jobs();
  return groups;
}

// Stages that read only the data may run beside the last step's update, which writes only weights.
int count_early_stages(const Program& program, const Group& first) {
  const auto late = std::ranges::find_if(first.stages, [&](int id) {
    bool reads_weights = false;
    for_each_call(program.stages[id], [&](const Call& call) {
      reads_weights |=
          std::ranges::any_of(call.arrays, [](const Array& array) { return array.memory != Memory::tables; });
    });
    return reads_weights;
  });
  return late == first.stages.end() ? 0 : static_cast<int>(late - first.stages.begin());
}

// A large local or fully connected layer's step is mostly moving its weights. If its job updates them, their
// gradient need not be moved too, and the rest is moved while other jobs multiply.
bool gains_by_updating(const Graph& graph, const Stage& job, const Target& target) {
  const bool flat = job.kind == Kind::tiled_job && job.head.reads[0].flattened;
  if (!flat && job.kind != Kind::across_job) return false;
  const PartialSums& sums = job.sums[0];
  const Param& param = graph.param(sums.param);
  const auto uses = std::ranges::count_if(graph.nodes(), [&](const Node& node) {
    return std::ranges::count(params_of(node.op), sums.param) > 0;
  });
  const bool large = param.size() >= kFewestUpdatedWeightsPerCase * std::max(target.minibatch, 128);
  return (large || target.always_tiled) && uses == 1 && sums.scale == 1 && param.filters % 4 == 0 &&
         job.geometry.groups == 1 && param.learning.elementwise();
}

class Placer {
 public:
  Placer(const Graph& graph, const Program& program, Mode mode, const Target& target)
      : graph_(graph), program_(program), mode_(mode), target_(target), group_of_(program.stages.size()) {}

  Placement place() {
    // Whether the step ends in an update's kernel, and not in a job that still reads the data.
    const bool updates = mode_ != Mode::test && std::ranges::count_if(graph_.params(), &Param::trainable) >
                                                    std::ranges::count_if(program_.stages, &Stage::updates);
    placement_.groups = group_stages(graph_, program_, target_);
    placement_.tilings.resize(program_.stages.size());
    for (int index = 0; std::cmp_less(index, placement_.groups.size()); ++index) {
      Group& group = placement_.groups[index];
      for (const int id : group.stages) group_of_[id] = index;
      if (works_by_case(program_.stages[group.stages[0]].kind)) {
        const int early = index == 0 && updates && target_.hopper ? count_early_stages(program_, group) : 0;
        group.residents = place_residents(program_, group.stages, early, target_);
      }
      tile(group);
      note_buffers(index);
    }

    std::vector<Buffer*> buffers;
    for (auto& [tile, buffer] : placement_.tiles) {
      if (program_.values[tile.value].producer < placement_.groups[0].residents.early_stages)
        buffer.last = end();
      buffers.push_back(&buffer);
    }
    for (auto& [use, buffer] : placement_.sums) buffers.push_back(&buffer);
    placement_.arena_bytes = pack_buffers(buffers, program_.reserved_bytes);
    return std::move(placement_);
  }

 private:
  [[nodiscard]] int end() const { return static_cast<int>(placement_.groups.size()); }

  void tile(const Group& group) {
    std::vector<const Stage*> jobs;
    for (int time = 0; std::cmp_less(time, group.stages.size()); ++time) {
      const Stage& stage = program_.stages[group.stages[time]];
      Tiling& tiling = placement_.tilings[group.stages[time]];
      if (is_job(stage.kind)) {
        jobs.push_back(&stage);
      } else if (stage.kind == Kind::sweep || stage.kind == Kind::tiled || stage.kind == Kind::per_channel) {
        tiling = tile_alone(program_, stage, target_);
      } else if (stage.kind == Kind::floats) {
        tiling = tile_floats(stage.geometry, stage.direction, target_);
      } else if (stage.kind == Kind::across_cases) {
        tiling = tile_across_cases(stage.geometry, stage.direction, target_);
      } else if (stage.kind == Kind::gradient_of_case) {
        tiling = tile_gradient_of_case(stage.geometry, stage.sums.size() > 1, target_).value_or(Tiling{});
      } else if (stage.kind == Kind::convolve) {
        tiling = group.residents.tile(program_, stage, time, target_, group.residents.exchange_room(time));
      }
    }
    if (jobs.empty()) return;
    const std::vector<Tiling> tilings = tile_jobs(jobs, target_);
    for (std::size_t i = 0; i < jobs.size(); ++i) placement_.tilings[group.stages[i]] = tilings[i];
  }

  void note_buffers(int index) {
    const Group& group = placement_.groups[index];
    for (int time = 0; std::cmp_less(time, group.stages.size()); ++time) {
      const int id = group.stages[time];
      const Stage& stage = program_.stages[id];
      for_each_call(stage, [&](const Call& call) {
        for (const Read& read : call.reads) {
          const Tile tile(program_, read, target_);
          const Resident* resident = group.residents.find(tile, time);
          if (resident != nullptr && !resident->fetched) continue;
          placement_.tiles[tile] = {Strides(program_, tile, target_).minibatch,
                                    group_of_[program_.values[read.value].producer], index};
        }
      });
      for (int i = stage.updates ? 1 : 0; std::cmp_less(i, stage.sums.size()); ++i) {
        const PartialSums& sums = stage.sums[i];
        placement_.sums[{id, i}] = {
            graph_.param(sums.param).size() * 4 * sums.per_split * placement_.tilings[id].splits, index,
            end()};
      }
    }
  }

  const Graph& graph_;
  const Program& program_;
  Mode mode_;
  const Target& target_;
  std::vector<int> group_of_;
  Placement placement_;
};

}  // namespace

Placement place(const Graph& graph, Program& program, Mode mode, const Target& target) {
  if (program.stages.empty()) return {};
  for (Stage& stage : program.stages)
    stage.updates = mode == Mode::train && !target.ranks && gains_by_updating(graph, stage, target);
  for (const Group& group : group_stages(graph, program, target)) {
    if (target.chained && joins_chains(program.stages[group.stages[0]]))
      spread_stages(program, group.stages, target);
  }
  return Placer(graph, program, mode, target).place();
}

}  // namespace cudaconv::cuda
