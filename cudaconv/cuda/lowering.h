// From a goal's schedule to the GPU's stages.
#pragma once

#include "cudaconv/cuda/program.h"
#include "cudaconv/schedule.h"

namespace cudaconv::cuda {

Program lower(const Graph& graph, const Goal& goal, const Methods& methods, const Target& target);

}  // namespace cudaconv::cuda
