#include "cudaconv/cuda/plan/updates.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iterator>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "cudaconv/cuda/plan/muon.h"
#include "cudaconv/cuda/plan/overlaps.h"

namespace cudaconv::cuda {
namespace {

constexpr std::size_t kMostParams = 72;

bool is_packed(const Methods& methods, ParamId id) {
  return std::ranges::count(methods.packed, id, &PackedWeights::param) > 0;
}

// The terms of a Param's gradient.
std::vector<calls::Partials> uses_of(ParamId id, const Program& program, const Placement& placement) {
  std::vector<calls::Partials> uses;
  for (const auto& [key, buffer] : placement.arena.buffers) {
    const auto* use = std::get_if<SumsId>(&key);
    if (use == nullptr) continue;
    const Stage& stage = program.stages[use->first];
    const PartialSums& sums = stage.sums[use->second];
    if (sums.param != id) continue;
    uses.push_back({{Memory::arena, buffer.offset},
                    sums.channels,
                    placement.tilings[use->first].splits * sums.per_split,
                    stage.kind == Kind::weight_gradient_of_case,
                    sums.scale});
  }
  return uses;
}

void add_update(const UpdatePlanner& planner, ParamId id, Action action, std::vector<calls::Partials> uses,
                UpdateKernel& kernel) {
  const Param& param = planner.graph.param(id);
  const bool muon = kernels::learns(action) && param.learning.optimiser == Optimiser::muon;
  // Single weights take less code, and a small net's step hardly fits the instruction cache.
  const int width = param.size() <= kThreads
                        ? 1
                        : width_of(muon || is_packed(planner.methods, id) ? param.filters : param.size());
  int most_splits = 1;
  for (const calls::Partials& use : uses) {
    most_splits = std::max(most_splits, use.splits);
    kernel.bytes += 4.0 * static_cast<double>(param.size()) * use.splits;
  }
  const auto ways = static_cast<int>(std::min(
      std::bit_ceil(static_cast<unsigned>(ceil_div(most_splits, kernels::kPartialsInFlight))), 8U * kWarps));
  const int channels = uses.empty() ? 0 : uses.front().channels;
  calls::Update call{planner.learn(id, action, width), channels, ways, std::move(uses)};
  if (muon) call.direction = muon_input(planner.graph, id, planner.target);
  if (planner.norm && param.learning.clip > 0)
    call.clipping = {*planner.norm, param.learning.clip, param.learning.period};
  if (planner.target.scales_loss()) {
    if (action == Action::store_gradient) call.loss_scale = loss_scale(planner.graph);
    call.checked_norm = planner.norm;
  }
  kernel.bytes += bytes_moved(call.learn);
  kernel.problems.push_back(
      {call, static_cast<int>(ceil_div(floats_of_sums(param, channels) / width * ways, kThreads))});
  kernel.without_cases = action == Action::apply_gradient || action == Action::only_pack;
}

void add_limit(const UpdatePlanner& planner, ParamId id, UpdateKernel& kernel) {
  const Param& param = planner.graph.param(id);
  const Limits& limits = param.learning.limits;
  const int sets = limits.by_position ? param.positions : 1;
  const calls::Limit call{planner.publish(id, true),
                          param.size() / param.filters / sets,
                          limits.least_spread,
                          limits.most_spread,
                          limits.ball,
                          limits.by_position};
  kernel.problems.push_back({call, sets * ceil_div(param.filters, 8)});
  kernel.bytes += 8.0 * static_cast<double>(param.size()) + bytes_moved(call.publish);
}

}  // namespace

void UpdatePlanner::plan_norm(std::vector<std::byte>& tables, std::int64_t& arena_bytes) {
  const std::vector<GradientChunk> chunks = gradient_chunks(graph);
  const auto count = static_cast<int>(chunks.size());
  const Array table{Memory::tables, round_up<std::int64_t>(std::ssize(tables), 16)};
  tables.resize(table.offset);
  std::ranges::copy(std::as_bytes(std::span(chunks)), std::back_inserter(tables));
  norm = Array{Memory::arena, round_up<std::int64_t>(arena_bytes, 16)};
  const Array sums{Memory::arena, norm->offset + 16};
  arena_bytes = sums.offset + std::int64_t{4} * count;

  const auto append = [&](const char* kind, const calls::UpdateCall& call, int blocks) {
    kernels.push_back({kind, {{call, blocks}}, {graph.layer_of(chunks.back().param)}, kWarps * 4});
  };
  append("squares", calls::AddUpSquares{table, sums}, count);
  for (const GradientChunk& chunk : chunks) kernels.back().bytes += 4.0 * chunk.count;
  calls::GradientNorm call{sums, argument(count), *norm};
  if (target.scales_loss()) call.loss_scale = loss_scale(graph);
  append("norm", call, 1);
}

void UpdatePlanner::plan(const Program& program, const Placement& placement, Action action,
                         std::optional<std::vector<ParamId>> params) {
  if (!params) {
    params.emplace();
    for (ParamId id = 0; std::cmp_less(id, graph.params().size()); ++id) {
      if (action == Action::only_pack ? is_packed(methods, id) : graph.param(id).trainable)
        params->push_back(id);
    }
  }
  for (const Stage& stage : program.stages) {
    if (stage.update) std::erase(*params, stage.sums[0].param);
  }
  add(std::string(name_of(action)), *params, [&](ParamId id, UpdateKernel& kernel) {
    add_update(
        *this, id, action,
        action == Action::apply_gradient ? std::vector<calls::Partials>() : uses_of(id, program, placement),
        kernel);
    kernel.problems.back().waits = action != Action::update || !is_ready_early(id, program, placement);
  });
  for (UpdateKernel& kernel : kernels) {
    if (std::ranges::none_of(kernel.problems, &UpdateKernel::Problem::waits))
      kernel.problems.back().waits = true;
  }
  if (!kernels::learns(action)) return;
  plan_muon(*this, *params);
  std::erase_if(*params, [&](ParamId id) { return !graph.param(id).learning.is_limited(); });
  add("limit", *params, [&](ParamId id, UpdateKernel& kernel) { add_limit(*this, id, kernel); });
  if (action == Action::update && kernels.size() == 1)
    kernels[0].lets_next_start = frees_early_stages(program, placement);
}

void UpdatePlanner::add(const std::string& kind, std::span<const ParamId> params,
                        const std::function<void(ParamId, UpdateKernel&)>& add_problems) {
  for (std::size_t i = 0; i < params.size(); ++i) {
    if (i % kMostParams == 0) kernels.push_back({.kind = kind, .shared_bytes = kWarps * 64});
    add_problems(params[i], kernels.back());
    const std::string& layer = graph.layer_of(params[i]);
    if (std::ranges::count(kernels.back().layers, layer) == 0) kernels.back().layers.push_back(layer);
  }
}

calls::Own UpdatePlanner::own(ParamId id) const {
  return {argument(id), argument(graph.param_offset(id) * 4), graph.param(id).size(),
          graph.param(id).filters};
}

calls::Publish UpdatePlanner::publish(ParamId id, bool last) const {
  calls::Publish call{own(id), last && graph.param(id).learning.averaged};
  for (const PackedWeights& packed : methods.packed) {
    if (packed.param != id || !last) continue;
    call.copies.push_back({{Memory::packed, packed.offset},
                           packed.channels,
                           packed.rows,
                           packed.columns,
                           packed.by_filters,
                           packed.folded,
                           packed.merged});
  }
  return call;
}

calls::Learn UpdatePlanner::learn(ParamId id, Action action, int width) const {
  const Learning learning = kernels::learns(action) ? graph.param(id).learning : Learning{};
  return {publish(id, learning.elementwise()), action, learning.optimiser, learning.period > 1, width};
}

}  // namespace cudaconv::cuda
