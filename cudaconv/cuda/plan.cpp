#include "cudaconv/cuda/plan.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "cudaconv/cuda/buckets.h"
#include "cudaconv/cuda/kernel_text.h"
#include "cudaconv/cuda/launches.h"
#include "cudaconv/cuda/lowering.h"
#include "cudaconv/cuda/updates.h"

namespace cudaconv::cuda {

Launch rank_sum_launch(RankSum sum, std::vector<std::string> layers) {
  Launch launch{.sum = sum, .without_cases = true, .layers = std::move(layers)};
  launch.source.name = "NCCL";
  launch.bytes = static_cast<double>(sum.floats) * sizeof(float);
  launch.stages = {nvmatrix::concat(joined(launch.layers), ": sum ", sum.floats * sizeof(float),
                                    " bytes over the ranks", sum.overlapped ? ", overlapped" : "")};
  return launch;
}

Plan make_plan(const Graph& graph, const Goal& goal, const Methods& methods, const Target& target) {
  Program program = lower(graph, goal, methods, target);
  const bool learns = goal.mode != Mode::test && std::ranges::any_of(graph.params(), &Param::trainable);
  const Placement placement = place(graph, program, goal.mode, target);

  Plan plan{.arena_bytes = placement.arena_bytes, .sources = program.sources, .row_width = program.row_width};
  const auto add_updates = [&](Action action, std::optional<std::vector<ParamId>> params = {}) {
    std::ranges::move(write_updates(graph, methods, program, placement, action, target, std::move(params)),
                      std::back_inserter(plan.launches));
  };
  const std::vector<Bucket> buckets =
      learns && target.ranks ? fill_buckets(graph, program, placement) : std::vector<Bucket>{};
  for (int group = 0; std::cmp_less(group, placement.groups.size()); ++group) {
    plan.launches.push_back(
        write_launch(program, placement, placement.groups[group], {graph, methods, target}));
    for (const Bucket& bucket : buckets) {
      if (bucket.group != group) continue;
      add_updates(Action::store_gradient, bucket.params);
      plan.launches.push_back(rank_sum_launch(bucket.sum, bucket.layers));
    }
  }
  if (learns && goal.mode == Mode::train) {
    add_updates(target.ranks ? Action::apply_gradient : Action::update);
  } else if (learns && !target.ranks) {
    add_updates(Action::store_gradient);
  }
  plan.tables = std::move(program.tables);
  return plan;
}

Plan make_packing_plan(const Graph& graph, const Methods& methods, const Target& target) {
  return {.launches = write_updates(graph, methods, {}, {}, Action::only_pack, target)};
}

std::string Plan::describe() const {
  using nvmatrix::concat;
  std::string text =
      concat(launches.size(), " launches a step, through an arena of ", arena_bytes, " bytes\n");
  for (const Launch& launch : launches) {
    text += launch.source.name;
    if (launch.is_kernel()) {
      text += concat(": ", launch.blocks, launch.blocks == 1 ? " block" : " blocks",
                     launch.by_case ? " a case, " : ", ", launch.shared_bytes, " bytes of shared memory");
    }
    text += '\n';
    for (const std::string& stage : launch.stages) text += concat("  ", stage, '\n');
  }
  return text;
}

}  // namespace cudaconv::cuda
