// Shares the multiprocessors out among the jobs of one kernel, so that they end together.
#pragma once

#include <span>
#include <vector>

#include "cudaconv/cuda/tiling.h"

namespace cudaconv::cuda {

std::vector<Tiling> tile_jobs(std::span<const Stage* const> jobs, const Target& target);

}  // namespace cudaconv::cuda
