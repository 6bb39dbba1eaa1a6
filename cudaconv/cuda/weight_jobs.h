// What the writers of an update's kernels share; see kernels/own_weights.cuh.
#pragma once

#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "cudaconv/cuda/kernel_text.h"
#include "cudaconv/cuda/plan.h"

namespace cudaconv::cuda {

struct WeightJobs {
  using AddJobs = std::function<void(ParamId, KernelText&, Launch&)>;

  const Graph& graph;
  const Methods& methods;
  const Target& target;

  // Appends as few kernels as hold the jobs of these Params.
  void write(std::string_view kind, std::span<const ParamId> params, const AddJobs& add_jobs,
             std::vector<Launch>& launches) const;

  // Where its arrays and its rule lie.
  [[nodiscard]] Members place(ParamId id) const;
  // The same, and what `publish` needs. It does nothing for a kernel that is not the `last` to change them.
  [[nodiscard]] Members publishing(ParamId id, bool last, KernelText& text, Launch& launch) const;
};

// The most neighbouring weights, up to 16 bytes, that divide a run of this length.
constexpr int width_of(std::int64_t run) { return run % 4 == 0 ? 4 : 2 - static_cast<int>(run % 2); }

}  // namespace cudaconv::cuda
