#include "cudaconv/cuda/compile.h"

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include <utility>

#include "cudaconv/cuda/codegen/kernel_text.h"
#include "cudaconv/cuda/codegen/launches.h"
#include "cudaconv/cuda/lower/lowering.h"
#include "cudaconv/cuda/plan/buckets.h"
#include "cudaconv/cuda/plan/updates.h"
#include "nvmatrix/text.h"

namespace cudaconv::cuda {

Plan make_plan(const Residence& residence, const Goal& goal, const Target& target) {
  const Graph& graph = residence.graph.variant(goal.variant);
  const Methods& methods = residence.methods.at(goal.variant);
  Program program = lower(graph, goal, methods, target);
  const bool learns = goal.mode != Mode::test && std::ranges::any_of(graph.params(), &Param::trainable);
  const Placement placement = place(graph, methods, program, goal.mode, target);

  Plan plan{.arena_bytes = placement.arena_bytes, .sources = program.sources, .row_width = program.row_width};
  const auto add_updates = [&](Action action, std::optional<std::vector<ParamId>> params = {}) {
    UpdatePlanner planner{graph, methods, target};
    if (action == Action::apply_gradient && needs_norm(graph, target))
      planner.plan_norm(program.tables, plan.arena_bytes);
    planner.plan(program, placement, action, std::move(params));
    for (const UpdateKernel& kernel : planner.kernels) plan.launches.push_back(write_launch(kernel, target));
  };
  const std::vector<Bucket> buckets =
      learns && target.ranks ? fill_buckets(graph, program, placement) : std::vector<Bucket>{};
  for (int group = 0; std::cmp_less(group, placement.groups.size()); ++group) {
    plan.launches.push_back(write_launch(program, placement, placement.groups[group], target));
    for (const Bucket& bucket : buckets) {
      if (bucket.group != group) continue;
      add_updates(Action::store_gradient, bucket.params);
      plan.launches.push_back(rank_sum_launch(bucket.sum, bucket.layers));
    }
  }
  const bool stores = target.ranks || goal.mode == Mode::gradient || needs_norm(graph, target);
  if (learns && stores && !target.ranks) add_updates(Action::store_gradient);
  if (learns && goal.mode == Mode::train) add_updates(stores ? Action::apply_gradient : Action::update);
  plan.tables = std::move(program.tables);
  return plan;
}

Plan make_packing_plan(const Residence& residence, int variant, const Target& target) {
  UpdatePlanner planner{residence.graph.variant(variant), residence.methods.at(variant), target};
  planner.plan({}, {}, Action::only_pack);
  Plan plan;
  for (const UpdateKernel& kernel : planner.kernels) plan.launches.push_back(write_launch(kernel, target));
  return plan;
}

std::string describe(const Plan& plan) {
  using nvmatrix::concat;
  std::string text =
      concat(plan.launches.size(), " launches a step, through an arena of ", plan.arena_bytes, " bytes\n");
  for (const Launch& launch : plan.launches) {
    text += launch.name;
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
