// What a kernel may do before the one ahead of it has ended. Unless these say otherwise, it may do nothing
// that touches a tensor or a weight, and can count on all kernels but that one having ended.
#pragma once

#include "cudaconv/cuda/plan/placement.h"

namespace cudaconv::cuda {

// Of the step's first chain: the stages that run beside the last step's update.
int count_early_stages(const Program& program, const Group& first);

// Whether a Param can be updated beside the step's last group of stages.
bool is_ready_early(ParamId id, const Program& program, const Placement& placement);

// Whether the next step's early stages can run beside that group, and so the update need not hold them back.
bool frees_early_stages(const Program& program, const Placement& placement);

}  // namespace cudaconv::cuda
