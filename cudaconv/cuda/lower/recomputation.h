// Leaves out element-wise stages whose results are cheaper to work out again wherever they are read.
#pragma once

#include "cudaconv/cuda/ir/program.h"

namespace cudaconv::cuda {

// Sets Stage::recomputed; see kernels/common/recomputed.cuh.
void choose_recomputed_stages(Program& program);

}  // namespace cudaconv::cuda
