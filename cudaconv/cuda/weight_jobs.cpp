#include "cudaconv/cuda/weight_jobs.h"

#include <algorithm>
#include <utility>

namespace cudaconv::cuda {
namespace {

using nvmatrix::concat;

constexpr std::size_t kMostParams = 48;

}  // namespace

void WeightJobs::write(std::string_view kind, std::span<const ParamId> params, const AddJobs& add_jobs,
                       std::vector<Launch>& launches) const {
  for (std::size_t first = 0; first < params.size(); first += kMostParams) {
    Launch launch{.without_cases = true, .shared_bytes = kWarps * 64};
    KernelText text(target);
    text.wait_for_previous_kernel();
    for (const ParamId id : params.subspan(first, std::min(kMostParams, params.size() - first))) {
      add_jobs(id, text, launch);
      const std::string& layer = graph.layer_of(id);
      if (std::ranges::find(launch.layers, layer) == launch.layers.end()) launch.layers.push_back(layer);
    }
    launch.blocks = text.job_blocks();
    launch.source = text.finish(kind, launch.layers);
    launches.push_back(std::move(launch));
  }
}

Members WeightJobs::place(ParamId id) const {
  return Members()
      .number("param", id)
      .number("params", std::ssize(graph.params()))
      .number("offset", graph.param_offset(id))
      .number("size", graph.param(id).size())
      .number("filters", graph.param(id).filters);
}

Members WeightJobs::publishing(ParamId id, bool last, KernelText& text, Launch& launch) const {
  std::vector<std::string> copies;
  for (const PackedWeights& packed : methods.packed) {
    if (packed.param != id || !last) continue;
    const Members members = Members()
                                .number("channels", packed.channels)
                                .number("rows", packed.rows)
                                .number("columns", packed.columns)
                                .flag("by_filters", packed.by_filters)
                                .type("To", array_type(Memory::packed, packed.offset));
    copies.push_back(concat("Copy<", text.declare(members), ">"));
    launch.bytes += static_cast<double>(packed.bytes);
  }
  return place(id)
      .flag("averaged", last && graph.param(id).learning.averaged)
      .type("Copies", concat("Each<", joined(copies), ">"));
}

}  // namespace cudaconv::cuda
