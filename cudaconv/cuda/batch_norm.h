// The stages and links of one BatchNorm node; see kernels/batch_norm.cuh.
#pragma once

#include "cudaconv/cuda/program.h"
#include "cudaconv/schedule.h"

namespace cudaconv::cuda {

class BatchNormStages {
 public:
  BatchNormStages(ProgramBuilder& builder, const Graph& graph, NodeId node, const Target& target);

  ValueId forward(ValueId input, Mode mode);
  // Turns a TimesSlope that would read the norm's output into one that reads its input.
  [[nodiscard]] Call from_input(Call times_slope) const;
  // Gives the gradients of the scale and the bias. Only the first call does anything.
  void sum_gradient(ValueId gradient);
  ValueId backward(ValueId gradient);

 private:
  [[nodiscard]] Call with_params(std::string function) const;
  // Adds `link` and its totals to whatever makes `value`. Returns the stage that would gather those.
  Stage add_up(ValueId value, Call link);
  Stage over_ranks(Stage gathering);
  void add_statistics(Stage gathering, bool refines, bool moves);

  ProgramBuilder* builder_;
  const Graph* graph_;
  const Target* target_;
  BatchNorm op_;
  Shape shape_;
  Array coefficients_;
  ValueId input_ = kNoValue;
  bool summed_gradient_ = false;
};

}  // namespace cudaconv::cuda
