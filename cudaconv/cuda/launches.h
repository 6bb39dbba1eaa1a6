// Writes the kernel of one group of stages.
#pragma once

#include "cudaconv/cuda/placement.h"
#include "cudaconv/cuda/weight_jobs.h"

namespace cudaconv::cuda {

Launch write_launch(const Program& program, const Placement& placement, const Group& group,
                    const WeightJobs& weights);

}  // namespace cudaconv::cuda
