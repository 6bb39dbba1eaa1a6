// The Works of every op but Conv and BatchNorm.
#pragma once

#include <vector>

#include "cudaconv/cpu/work.h"

namespace cudaconv::cpu {

// A node and its tensors. Those that do not exist yet are kNoTensor.
struct Site {
  const Graph& graph;
  const Node& node;
  Mode mode;
  std::vector<TensorId> x;
  TensorId y;
  TensorId g;
};

Work forward_work(const Site& site);
// Sets its output, whatever the step says about accumulating.
Work gradient_work(const Site& site, const InputGradient& step);
Work bias_gradient_work(const Site& site, GradientSums sums);

// The sum of tensors of `size` floats, each times its coefficient.
Work sum_work(std::vector<TensorId> terms, std::vector<float> coefficients, Index size);

}  // namespace cudaconv::cpu
