#include "cudaconv/passes/schedule.h"

#include <cstddef>
#include <limits>
#include <map>
#include <stdexcept>
#include <utility>
#include <variant>
#include <vector>

#include "nvmatrix/text.h"

namespace cudaconv {
namespace {

std::vector<bool> precise_nodes(const Graph& graph) {
  std::vector<bool> precise(graph.nodes().size());
  for (auto id = static_cast<NodeId>(precise.size()); id-- > 0;) {
    const Node& node = graph.node(id);
    if (is_cost(node.op) || is_any_of<Softmax>(node.op)) precise[id] = true;
    if (!precise[id] || is_any_of<Conv>(node.op)) continue;
    for (const NodeId input : node.inputs) precise[input] = true;
  }
  return precise;
}

// A test draws nothing at random, and each case stands alone.
Operation as_run(const Graph& graph, const Node& node, Mode mode) {
  const Op& op = node.op;
  Operation operation = std::visit([](const auto& kind) { return Operation(kind); }, op);
  if (mode != Mode::test) return operation;
  if (const auto* dropout = std::get_if<Dropout>(&op)) return Sum{{1 - dropout->probability}};
  // A Slice puts zeros after the label, where the partner's label and share would be.
  if (const auto* mix = std::get_if<Mix>(&op); mix != nullptr && mix->of == Mixed::labels) return Slice{};
  if (is_any_of<Erase, Mix>(op)) return Sum{{1}};
  if (auto* resample = std::get_if<Resample>(&operation)) {
    const bool takes_all = resample->test_height == static_cast<float>(node.shape.height) &&
                           resample->test_width == static_cast<float>(node.shape.width);
    if (takes_all && graph.node(node.inputs[0]).shape == node.shape) return Sum{{1}};
    resample->sizes.clear();
  }
  if (auto* norm = std::get_if<BatchNorm>(&operation)) norm->frozen = true;
  if (auto* input = std::get_if<Input>(&operation)) {
    input->random_crop = input->random_mirror = input->alternate_mirror = false;
    input->brightness = input->contrast = input->colour_noise = input->saturation = input->hue = 0;
    input->cutout = 0;
    input->partner = false;
  }
  return operation;
}

std::vector<NodeId> inputs_as_run(const Node& node, Mode mode) {
  return mode == Mode::test && is_any_of<Mix>(node.op) ? std::vector{node.inputs[0]} : node.inputs;
}

}  // namespace

StepId Schedule::add(Step step) {
  steps.push_back(std::move(step));
  return static_cast<StepId>(steps.size()) - 1;
}

std::vector<StepId> Schedule::sole_readers() const {
  std::vector<int> uses(steps.size());
  std::vector<StepId> readers(steps.size(), kNoStep);
  for (StepId id = 0; std::cmp_less(id, steps.size()) && steps[id].forward == kNoStep; ++id) {
    for (const StepId input : steps[id].inputs) readers[input] = uses[input]++ == 0 ? id : kNoStep;
  }
  return readers;
}

std::vector<bool> needed_nodes(const Graph& graph, const Goal& goal) {
  if (!goal.costs && goal.mode != Mode::test) {
    throw std::invalid_argument("only a test pass can do without the costs");
  }
  if (goal.variant != 0 && (goal.mode == Mode::test || !goal.outputs.empty()))
    throw std::invalid_argument("a variant can neither test nor return outputs");
  std::vector<bool> needed(graph.nodes().size());
  for (const NodeId id : goal.outputs) {
    if (id < 0 || std::cmp_greater_equal(id, needed.size())) {
      throw std::invalid_argument(nvmatrix::concat("there is no node ", id, " to return"));
    }
    needed[id] = true;
  }
  for (auto id = static_cast<NodeId>(needed.size()); id-- > 0;) {
    const Node& node = graph.node(id);
    if (goal.costs && is_cost(node.op)) needed[id] = true;
    if (!needed[id]) continue;
    for (const NodeId input : inputs_as_run(node, goal.mode)) needed[input] = true;
  }
  return needed;
}

std::vector<NodeId> returned_nodes(const Graph& graph, const Goal& goal) {
  std::vector<NodeId> returned = goal.costs ? graph.costs() : std::vector<NodeId>{};
  returned.insert(returned.end(), goal.outputs.begin(), goal.outputs.end());
  return returned;
}

Schedule forward_pass(const Graph& graph, const Goal& goal) {
  const std::vector<bool> needed = needed_nodes(graph, goal);
  const std::vector<bool> precise = precise_nodes(graph);
  Schedule schedule;
  std::multimap<NodeId, int> columns;
  for (const NodeId id : returned_nodes(graph, goal)) {
    if (graph.node(id).shape.size() > std::numeric_limits<int>::max() - schedule.row_width) {
      throw std::invalid_argument("the outputs of one case have 2^31 elements or more");
    }
    columns.emplace(id, std::exchange(schedule.row_width, schedule.row_width + graph.node(id).shape.size()));
  }
  std::vector<StepId> step_of(needed.size(), kNoStep);
  for (NodeId id = 0; std::cmp_less(id, needed.size()); ++id) {
    if (!needed[id]) continue;
    const Node& node = graph.node(id);
    Step step{id, as_run(graph, node, goal.mode), inputs_as_run(node, goal.mode), node.shape, precise[id]};
    for (StepId& input : step.inputs) input = step_of[input];
    step_of[id] = schedule.add(std::move(step));
    for (auto [entry, end] = columns.equal_range(id); entry != end; ++entry)
      schedule.add({id, Return{entry->second}, {step_of[id]}, node.shape});
  }
  return schedule;
}

void move_relus_after_pooling(Schedule& schedule) {
  const std::vector<StepId> readers = schedule.sole_readers();
  for (std::size_t id = readers.size(); id-- > 0;) {
    if (!is_relu(schedule.steps[id].op) || readers[id] == kNoStep) continue;
    Step& first = schedule.steps[id];
    Step& second = schedule.steps[readers[id]];
    if (!is_max_pool(second.op)) continue;
    std::swap(first.op, second.op);
    std::swap(first.node, second.node);
    first.shape = second.shape;
  }
}

Schedule schedule(const Graph& graph, const Goal& goal, bool scales_loss) {
  Schedule result = forward_pass(graph, goal);
  result.scales_loss = scales_loss;
  move_relus_after_pooling(result);
  if (goal.mode != Mode::test) add_backward_pass(graph, goal, result);
  return result;
}

}  // namespace cudaconv
