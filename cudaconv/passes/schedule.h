// The work of one minibatch, in order, before any backend has chosen kernels for it.
#pragma once

#include <compare>
#include <vector>

#include "cudaconv/ir/graph.h"

namespace cudaconv {

CUDACONV_ENUM(Mode,
              train,    // forward with random crops and masks, backward, update
              test,     // forward only
              gradient  // as `train`, but each minibatch leaves its summed gradient, and updates nothing
)

// What a pass computes. A backend keeps one compiled plan for each.
struct Goal {
  Mode mode = Mode::train;
  bool costs = true;            // false only in `test`: the labels are then not needed
  std::vector<NodeId> outputs;  // nodes whose values are returned
  // Params whose rates are 0 for now. The backward pass stops where only these lie below.
  std::vector<ParamId> resting;
  int variant = 0;  // of the graph. Only 0 can test, or return outputs.

  auto operator<=>(const Goal&) const = default;
};

inline constexpr StepId kNoStep = -1;

// Yields one tensor, unless it is a Return or a ParamGradient. No tensor is ever changed.
struct Step {
  NodeId node = 0;  // whose value or gradient it works on
  Operation op;
  std::vector<StepId> inputs;
  Shape shape;
  // Labels, targets, logits and their gradients reach a cost without being rounded for a product.
  bool precise = false;
  StepId forward = kNoStep;  // in the backward pass, the step that it differentiates
  bool scales_loss =
      false;  // whether the backend multiplies its tensor, a cost's gradient, by the loss scale
};

// After the steps, every trainable Param is updated, or in Mode::gradient has its gradient stored. One that
// no gradient reaches still decays and coasts.
struct Schedule {
  std::vector<Step> steps;
  int row_width = 0;  // Each case has a row of results: the values of returned_nodes, one after the other.
  bool scales_loss = false;

  StepId add(Step step);
  // For each step of the forward pass, the one that reads it if no other there does, and else kNoStep.
  [[nodiscard]] std::vector<StepId> sole_readers() const;
};

// For each node, whether it feeds a cost or an output that the goal wants. Throws for an impossible goal.
std::vector<bool> needed_nodes(const Graph& graph, const Goal& goal);

// The costs if the goal wants them, and then its outputs.
std::vector<NodeId> returned_nodes(const Graph& graph, const Goal& goal);

// The passes, in order. The first leaves out whatever the goal does not need.
Schedule forward_pass(const Graph& graph, const Goal& goal);
// A ReLU commutes with the max pooling after it, where it has fewer values to change and to keep.
void move_relus_after_pooling(Schedule& schedule);
// Leaves out gradients with nothing trainable below, or only zero coefficients above.
void add_backward_pass(const Graph& graph, const Goal& goal, Schedule& schedule);

// All three.
Schedule schedule(const Graph& graph, const Goal& goal, bool scales_loss = false);

}  // namespace cudaconv
