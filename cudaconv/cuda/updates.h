// Writes the kernels that end a step; see kernels/update.cuh.
#pragma once

#include <vector>

#include "cudaconv/cuda/placement.h"
#include "cudaconv/cuda/plan.h"

namespace cudaconv::cuda {

enum class Action : std::uint8_t { update, store_gradient, only_pack };

std::vector<Launch> write_updates(const Graph& graph, const Methods& methods, const Program& program,
                                  const Placement& placement, Action action, const Target& target);

}  // namespace cudaconv::cuda
