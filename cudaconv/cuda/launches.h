// Writes the kernel of one group of stages.
#pragma once

#include "cudaconv/cuda/placement.h"
#include "cudaconv/cuda/plan.h"

namespace cudaconv::cuda {

Launch write_launch(const Program& program, const Placement& placement, const Group& group,
                    const Target& target);

}  // namespace cudaconv::cuda
