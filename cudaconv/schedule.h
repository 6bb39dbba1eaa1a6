// The work of one minibatch, in order, before any backend has chosen kernels for it.
#pragma once

#include <compare>
#include <cstdint>
#include <vector>

#include "cudaconv/graph.h"

namespace cudaconv {

enum class Mode : std::uint8_t {
  train,     // forward with random crops and masks, backward, update
  test,      // forward only
  gradient,  // as `train`, but each minibatch leaves its summed gradient to be read and updates nothing
};

// What a pass computes. A backend keeps one compiled plan for each.
struct Goal {
  Mode mode = Mode::train;
  bool costs = true;            // false only in `test`: the labels are then not needed
  std::vector<NodeId> outputs;  // nodes whose values are returned
  // Params whose rates are 0 for now. The backward pass stops where only these lie below.
  std::vector<ParamId> resting;

  auto operator<=>(const Goal&) const = default;
};

// Computes a node's value.
struct Forward {
  NodeId node;
};

// Passes `node`'s gradient to its input number `input`, which is the node `target`. The first step to reach
// a target sets its gradient and the others add to it. A cost that is the only consumer of a Softmax, or for
// a BinaryCost of a logistic Neuron, is `fused`: its target is the logits, and that node has no step of its
// own.
struct InputGradient {
  NodeId node;
  int input;
  NodeId target;
  bool accumulate;
  bool fused = false;
};

// One node's share of a Param's gradient, summed over the minibatch and times gradient_scale.
struct ParamGradient {
  NodeId node;
  ParamId param;
  bool accumulate;
};

// Applies the Rule, or in Mode::gradient stores the sum. A trainable Param that no gradient reaches still
// decays and coasts.
struct Update {
  ParamId param;
};

using Step = std::variant<Forward, InputGradient, ParamGradient, Update>;

// For each node, whether its value depends on a trainable Param that is not resting.
std::vector<bool> learning_nodes(const Graph& graph, const std::vector<ParamId>& resting = {});

// Forward steps in node order; then, from the last node to the first, each node's InputGradients followed by
// its ParamGradients; then an Update for each trainable Param. Leaves out whatever the goal does not need:
// nodes that feed no cost or output, gradients with nothing trainable below or only zero coefficients above.
std::vector<Step> schedule(const Graph& graph, const Goal& goal);

}  // namespace cudaconv
