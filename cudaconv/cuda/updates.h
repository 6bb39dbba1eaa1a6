// Writes the kernels that end a step; see kernels/update.cuh.
#pragma once

#include <optional>
#include <vector>

#include "cudaconv/cuda/placement.h"
#include "cudaconv/cuda/weight_jobs.h"

namespace cudaconv::cuda {

// `apply_gradient` is an update that reads ParamStore::gradient in place of the partial sums.
enum class Action : std::uint8_t { update, store_gradient, only_pack, apply_gradient };

// For `params`, or else for all that the action concerns.
std::vector<Launch> write_updates(const Graph& graph, const Methods& methods, const Program& program,
                                  const Placement& placement, Action action, const Target& target,
                                  std::optional<std::vector<ParamId>> params = {});

// For update_rows in update.cuh.
Members updating_in_job(const WeightJobs& jobs, ParamId id, KernelText& text, Launch& launch);

}  // namespace cudaconv::cuda
