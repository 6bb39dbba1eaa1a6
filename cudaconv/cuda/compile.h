// The GPU's compiler: lowers a goal to stages, plans their kernels, and prints those. It needs no GPU.
#pragma once

#include <string>

#include "cudaconv/cuda/ir/plan.h"
#include "cudaconv/cuda/plan/residence.h"

namespace cudaconv::cuda {

Plan make_plan(const Residence& residence, const Goal& goal, const Target& target);

// Writes the packed copies of all the weights.
Plan make_packing_plan(const Residence& residence, int variant, const Target& target);

std::string describe(const Plan& plan);

}  // namespace cudaconv::cuda
