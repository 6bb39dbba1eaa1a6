// The stages of a convolution: its value, the gradient at its input, and that of its weights.
#pragma once

#include <map>
#include <optional>

#include "cudaconv/cuda/lower/builder.h"
#include "cudaconv/cuda/lower/methods.h"

namespace cudaconv::cuda {

// A Bias whose gradient is the sum of the same values as a convolution's.
struct BiasUse {
  ParamId param = 0;
  bool per_pixel = false;
};

class Products {
 public:
  Products(ProgramBuilder& builder, const Graph& graph, const Target& target)
      : builder_(builder), graph_(graph), target_(target) {}

  // What the other methods take as `input`.
  // If nothing else reads `value`, its stage may make that at once.
  ValueId prepare_input(const Conv& op, const Convolution& how, ValueId value, bool sole_reader);
  // Forward from the input, or backward from the gradient at the output to that at `input`.
  ValueId multiply(const Conv& op, const Convolution& how, Direction direction, ValueId from, ValueId input);
  // Returns whether the bias's gradient is summed along with it.
  bool sum_weight_gradient(const Conv& op, const Convolution& how, ValueId input, ValueId gradient,
                           const std::optional<BiasUse>& bias);
  void sum_bias_gradient(const BiasUse& bias, ValueId gradient);
  // That of a Scale, and with it that of a bias for each channel that follows.
  void sum_scale_gradient(ParamId scales, const calls::AddUpGradient& op, ValueId gradient,
                          std::optional<ParamId> bias);

 private:
  void add_up_bias(ParamId bias, ValueId gradient);
  ValueId multiply_dense(Stage stage, const Shape& result);
  [[nodiscard]] Stage planes_stage(const Conv& op, const Convolution& how, Direction direction,
                                   ValueId from) const;
  void sum_planes_gradient(const Conv& op, const Convolution& how, ValueId input, ValueId gradient);

  ProgramBuilder& builder_;
  const Graph& graph_;
  const Target& target_;
  std::map<const Convolution*, int> planes_gradients_;  // the stage that gives each its input's gradient
};

}  // namespace cudaconv::cuda
