// The stages of the costs that compare predictions with labels or targets.
#pragma once

#include "cudaconv/cuda/program.h"

namespace cudaconv::cuda {

ValueId cost_values(ProgramBuilder& builder, const Node& cost, ValueId targets, ValueId predictions);
// With respect to the predictions, or if `fused` to the logits that they came from.
ValueId cost_gradient(ProgramBuilder& builder, const Node& cost, ValueId targets, ValueId predictions,
                      bool fused);

}  // namespace cudaconv::cuda
