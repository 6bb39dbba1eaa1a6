#include "cudaconv/cuda/updates.h"

#include <algorithm>
#include <bit>
#include <span>

#include "cudaconv/cuda/kernel_text.h"

namespace cudaconv::cuda {
namespace {

using nvmatrix::concat;

constexpr std::size_t kMostParams = 48;
constexpr int kLoadsInFlight = 16;
constexpr const char* kActionNames[] = {"update", "store_gradient", "only_pack"};

struct Writer {
  const Graph& graph;
  const Methods& methods;
  const Program& program;
  const Placement& placement;
  Action action;
  const Target& target;

  [[nodiscard]] Launch write(std::span<const ParamId> params) const {
    Launch launch{.shared_bytes = kWarps * 64};
    KernelText text(target);
    text.wait_for_previous_kernel();
    for (const ParamId id : params) add(id, text, launch);
    launch.blocks = text.job_blocks();
    launch.source = text.finish(kActionNames[static_cast<int>(action)], launch.layers);
    return launch;
  }

  void add(ParamId id, KernelText& text, Launch& launch) const {
    const Param& param = graph.param(id);
    std::vector<std::string> uses;
    int most_splits = 1;
    for (const auto& [use, buffer] : placement.sums) {
      const Stage& stage = program.stages[use.first];
      const PartialSums& sums = stage.sums[use.second];
      if (sums.param != id) continue;
      const int splits = placement.tilings[use.first].splits * sums.per_split;
      most_splits = std::max(most_splits, splits);
      const Members members = Members()
                                  .type("Sums", array_type(Memory::arena, buffer.offset))
                                  .number("splits", splits)
                                  .number("in_flight", kLoadsInFlight)
                                  .flag("per_case", stage.kind == Kind::gradient_of_case)
                                  .real("scale", sums.scale);
      uses.push_back(concat("Partials<", text.declare(members), ">"));
      launch.bytes += static_cast<double>(buffer.bytes);
    }

    std::vector<std::string> copies;
    for (const PackedWeights& packed : methods.packed) {
      if (packed.param != id) continue;
      const Members members = Members()
                                  .number("channels", packed.channels)
                                  .number("rows", packed.rows)
                                  .number("columns", packed.columns)
                                  .flag("by_filters", packed.by_filters)
                                  .type("To", array_type(Memory::packed, packed.offset));
      copies.push_back(concat("Copy<", text.declare(members), ">"));
      launch.bytes += static_cast<double>(packed.bytes);
    }

    const std::int64_t run = copies.empty() ? param.size() : param.filters;
    const int width = run % 4 == 0 ? 4 : run % 2 == 0 ? 2 : 1;
    const auto ways = static_cast<int>(
        std::min(std::bit_ceil(static_cast<unsigned>(ceil_div(most_splits, kLoadsInFlight))), 8U * kWarps));
    const Members members =
        Members()
            .constant("action", concat("Action::", kActionNames[static_cast<int>(action)]))
            .number("param", id)
            .number("offset", graph.param_offset(id))
            .number("size", param.size())
            .number("filters", param.filters)
            .number("width", width)
            .number("ways", ways)
            .type("Uses", concat("Each<", joined(uses), ">"))
            .type("Copies", concat("Each<", joined(copies), ">"));
    text.job("update", text.declare(members),
             static_cast<int>(ceil_div(param.size() / width * ways, kThreads)), false);
    launch.bytes += 16.0 * static_cast<double>(param.size());

    const std::string& layer = graph.layer_of(id);
    if (std::ranges::find(launch.layers, layer) == launch.layers.end()) launch.layers.push_back(layer);
  }
};

}  // namespace

std::vector<Launch> write_updates(const Graph& graph, const Methods& methods, const Program& program,
                                  const Placement& placement, Action action, const Target& target) {
  std::vector<ParamId> params;
  for (ParamId id = 0; std::cmp_less(id, graph.params().size()); ++id) {
    const bool packed = std::ranges::find(methods.packed, id, &PackedWeights::param) != methods.packed.end();
    if (action == Action::only_pack ? packed : graph.param(id).trainable) params.push_back(id);
  }
  const Writer writer{graph, methods, program, placement, action, target};
  std::vector<Launch> launches;
  for (std::size_t first = 0; first < params.size(); first += kMostParams) {
    launches.push_back(
        writer.write(std::span(params).subspan(first, std::min(kMostParams, params.size() - first))));
  }
  return launches;
}

}  // namespace cudaconv::cuda
