#include "cudaconv/cuda/updates.h"

#include <algorithm>
#include <bit>
#include <functional>

#include "cudaconv/cuda/muon.h"
#include "cudaconv/cuda/weight_jobs.h"

namespace cudaconv::cuda {
namespace {

using nvmatrix::concat;

constexpr int kLoadsInFlight = 16;
constexpr const char* kActionNames[] = {"update", "store_gradient", "only_pack", "update"};
constexpr const char* kOptimiserNames[] = {"momentum", "nesterov", "adamw", "muon"};

// The terms of a Param's gradient.
struct Uses {
  std::vector<std::string> types;
  int most_splits = 1;
};

Members learning_members(const WeightJobs& jobs, ParamId id, const Learning& learning, Action action,
                         int width, KernelText& text, Launch& launch) {
  launch.bytes += 16.0 * static_cast<double>(jobs.graph.param(id).size());
  return jobs.publishing(id, learning.elementwise(), text, launch)
      .constant("action", concat("Action::", kActionNames[static_cast<int>(action)]))
      .constant("optimiser", concat("Optimiser::", kOptimiserNames[static_cast<int>(learning.optimiser)]))
      .flag("gathers", learning.period > 1)
      .number("width", width);
}

struct Writer {
  const WeightJobs& jobs;
  const Program& program;
  const Placement& placement;
  Action action;

  [[nodiscard]] bool updates() const { return action == Action::update || action == Action::apply_gradient; }

  Uses uses_of(ParamId id, KernelText& text, Launch& launch) const {
    if (action == Action::apply_gradient) return {{concat("Stored<", jobs.graph.param_offset(id), ">")}};
    Uses uses;
    for (const auto& [use, buffer] : placement.sums) {
      const Stage& stage = program.stages[use.first];
      const PartialSums& sums = stage.sums[use.second];
      if (sums.param != id) continue;
      const int splits = placement.tilings[use.first].splits * sums.per_split;
      uses.most_splits = std::max(uses.most_splits, splits);
      const Members members = Members()
                                  .type("Sums", array_type(Memory::arena, buffer.offset))
                                  .number("splits", splits)
                                  .number("in_flight", kLoadsInFlight)
                                  .flag("per_case", stage.kind == Kind::gradient_of_case)
                                  .real("scale", sums.scale);
      uses.types.push_back(concat("Partials<", text.declare(members), ">"));
      launch.bytes += static_cast<double>(buffer.bytes);
    }
    return uses;
  }

  void update(ParamId id, KernelText& text, Launch& launch) const {
    const Param& param = jobs.graph.param(id);
    const Learning learning = updates() ? param.learning : Learning{};
    const Uses uses = uses_of(id, text, launch);
    const bool muon = learning.optimiser == Optimiser::muon;
    const bool packed = std::ranges::count(jobs.methods.packed, id, &PackedWeights::param) > 0;
    const int width = width_of(packed || muon ? param.filters : param.size());
    const auto ways = static_cast<int>(std::min(
        std::bit_ceil(static_cast<unsigned>(ceil_div(uses.most_splits, kLoadsInFlight))), 8U * kWarps));
    Members members = learning_members(jobs, id, learning, action, width, text, launch)
                          .number("ways", ways)
                          .type("Uses", concat("Each<", joined(uses.types), ">"));
    if (muon) members.type("Direction", muon_input(jobs.graph, id, jobs.target));
    text.job("update", text.declare(members),
             static_cast<int>(ceil_div(param.size() / width * ways, kThreads)), false);
    launch.without_cases = action == Action::apply_gradient || action == Action::only_pack;
  }

  void limit(ParamId id, KernelText& text, Launch& launch) const {
    const Param& param = jobs.graph.param(id);
    const Limits& limits = param.learning.limits;
    const int sets = limits.by_position ? param.positions : 1;
    const Members members = jobs.publishing(id, true, text, launch)
                                .number("rows", param.size() / param.filters / sets)
                                .real("least_spread", limits.least_spread)
                                .real("most_spread", limits.most_spread)
                                .real("ball", limits.ball)
                                .flag("by_position", limits.by_position);
    text.job("limit", text.declare(members), sets * ceil_div(param.filters, 8), false);
    launch.bytes += 8.0 * static_cast<double>(param.size());
  }
};

std::vector<ParamId> concerned(const Graph& graph, const Methods& methods, Action action) {
  std::vector<ParamId> params;
  for (ParamId id = 0; std::cmp_less(id, graph.params().size()); ++id) {
    const bool packed = std::ranges::count(methods.packed, id, &PackedWeights::param) > 0;
    if (action == Action::only_pack ? packed : graph.param(id).trainable) params.push_back(id);
  }
  return params;
}

}  // namespace

Members updating_in_job(const WeightJobs& jobs, ParamId id, KernelText& text, Launch& launch) {
  return learning_members(jobs, id, jobs.graph.param(id).learning, Action::update, 4, text, launch);
}

std::vector<Launch> write_updates(const Graph& graph, const Methods& methods, const Program& program,
                                  const Placement& placement, Action action, const Target& target,
                                  std::optional<std::vector<ParamId>> params) {
  if (!params) params = concerned(graph, methods, action);
  for (const Stage& job : program.stages) {
    if (job.updates) std::erase(*params, job.sums[0].param);
  }
  const WeightJobs jobs{graph, methods, target};
  const Writer writer{jobs, program, placement, action};
  std::vector<Launch> launches;
  jobs.write(kActionNames[static_cast<int>(action)], *params, std::bind_front(&Writer::update, writer),
             launches);
  if (!writer.updates()) return launches;

  write_muon(jobs, *params, launches);
  std::erase_if(*params, [&](ParamId id) { return !graph.param(id).learning.is_limited(); });
  jobs.write("limit", *params, std::bind_front(&Writer::limit, writer), launches);
  return launches;
}

}  // namespace cudaconv::cuda
