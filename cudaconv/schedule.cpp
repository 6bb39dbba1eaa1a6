#include "cudaconv/schedule.h"

#include <algorithm>
#include <cstddef>
#include <stdexcept>
#include <utility>

#include "nvmatrix/text.h"

namespace cudaconv {
namespace {

void check(const Graph& graph, const Goal& goal) {
  if (!goal.costs && goal.mode != Mode::test) {
    throw std::invalid_argument("only a test pass can do without the costs");
  }
  for (const NodeId id : goal.outputs) {
    if (id < 0 || std::cmp_greater_equal(id, graph.nodes().size())) {
      throw std::invalid_argument(nvmatrix::concat("there is no node ", id, " to return"));
    }
  }
}

std::vector<bool> needed_values(const Graph& graph, const Goal& goal) {
  std::vector<bool> needed(graph.nodes().size());
  for (const NodeId id : goal.outputs) needed[id] = true;
  for (auto id = static_cast<NodeId>(needed.size()); id-- > 0;) {
    const Node& node = graph.node(id);
    if (goal.costs && is_cost(node.op)) needed[id] = true;
    if (!needed[id]) continue;
    for (const NodeId input : node.inputs) needed[input] = true;
  }
  return needed;
}

std::vector<ParamId> trainable_params(const Graph& graph, const Node& node) {
  std::vector<ParamId> params = params_of(node.op);
  std::erase_if(params, [&](ParamId id) { return !graph.param(id).trainable; });
  return params;
}

bool can_fuse(const Op& cost, const Op& source) {
  if (!std::holds_alternative<BinaryCost>(cost)) return std::holds_alternative<Softmax>(source);
  const auto* neuron = std::get_if<Neuron>(&source);
  return neuron != nullptr && neuron->function == Function::logistic;
}

void add_backward_steps(const Graph& graph, const Goal& goal, std::vector<Step>& steps) {
  const std::size_t count = graph.nodes().size();
  const std::vector<bool> learns = learning_nodes(graph, goal.resting);
  std::vector<int> consumers(count);
  for (const Node& node : graph.nodes()) {
    for (const NodeId input : node.inputs) ++consumers[input];
  }

  std::vector<bool> has_gradient(count);
  std::vector<bool> param_has_gradient(graph.params().size());
  for (auto id = static_cast<NodeId>(count); id-- > 0;) {
    const Node& node = graph.node(id);
    if (!has_gradient[id] && cost_coefficient(node.op).value_or(0) == 0) continue;
    const bool has_targets = is_cost(node.op) && node.inputs.size() == 2;
    for (int input = has_targets ? 1 : 0; std::cmp_less(input, node.inputs.size()); ++input) {
      NodeId target = node.inputs[input];
      if (!learns[target]) continue;
      const bool fused = has_targets && consumers[target] == 1 && can_fuse(node.op, graph.node(target).op);
      if (fused) target = graph.node(target).inputs[0];
      steps.emplace_back(InputGradient{id, input, target, has_gradient[target], fused});
      has_gradient[target] = true;
    }
    for (const ParamId param : trainable_params(graph, node)) {
      steps.emplace_back(ParamGradient{id, param, param_has_gradient[param]});
      param_has_gradient[param] = true;
    }
  }
}

}  // namespace

std::vector<bool> learning_nodes(const Graph& graph, const std::vector<ParamId>& resting) {
  std::vector<bool> learns;
  for (const Node& node : graph.nodes()) {
    bool found = std::ranges::any_of(trainable_params(graph, node),
                                     [&](ParamId id) { return std::ranges::count(resting, id) == 0; });
    for (const NodeId input : node.inputs) found = found || learns[input];
    learns.push_back(found);
  }
  return learns;
}

std::vector<Step> schedule(const Graph& graph, const Goal& goal) {
  check(graph, goal);
  std::vector<Step> steps;
  const std::vector<bool> needed = needed_values(graph, goal);
  for (NodeId id = 0; std::cmp_less(id, needed.size()); ++id) {
    if (needed[id]) steps.emplace_back(Forward{id});
  }
  if (goal.mode == Mode::test) return steps;

  add_backward_steps(graph, goal, steps);
  for (ParamId id = 0; std::cmp_less(id, graph.params().size()); ++id) {
    if (graph.param(id).trainable) steps.emplace_back(Update{id});
  }
  return steps;
}

}  // namespace cudaconv
