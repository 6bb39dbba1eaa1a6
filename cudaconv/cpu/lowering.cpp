#include "cudaconv/cpu/lowering.h"

#include <algorithm>
#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "cudaconv/cpu/batch_norm.h"
#include "cudaconv/cpu/conv.h"
#include "cudaconv/cpu/moves.h"
#include "cudaconv/cpu/node_works.h"
#include "cudaconv/cpu/rank_sums.h"
#include "cudaconv/cpu/update.h"

namespace cudaconv::cpu {
namespace {

// A node's gradient is last read by its InputGradient, which can then overwrite it.
std::vector<Step> with_param_gradients_first(std::vector<Step> steps) {
  for (std::size_t i = 1; i < steps.size(); ++i) {
    const auto* before = std::get_if<InputGradient>(&steps[i - 1]);
    const auto* after = std::get_if<ParamGradient>(&steps[i]);
    if (before != nullptr && after != nullptr && before->node == after->node)
      std::swap(steps[i - 1], steps[i]);
  }
  return steps;
}

class Lowering {
 public:
  Lowering(const Graph& graph, const Goal& goal, int minibatch, int threads, bool with_ranks)
      : graph_(graph),
        mode_(goal.mode),
        minibatch_(minibatch),
        threads_(threads),
        values_(graph.nodes().size(), kNoTensor),
        gradients_(graph.nodes().size(), kNoTensor),
        transposed_(graph.nodes().size()),
        sums_(graph.params().size()) {
    program_.returned = goal.outputs;
    if (goal.costs) std::ranges::copy(graph.costs(), std::back_inserter(program_.returned));
    const std::vector<Step> steps = with_param_gradients_first(schedule(graph, goal));
    place_sums(steps);
    if (with_ranks) place_totals();
    transpose_weights(steps);
    for (const Step& step : steps) std::visit([this](const auto& kind) { lower(kind); }, step);
  }

  Program take() { return std::move(program_); }

 private:
  [[nodiscard]] bool is_conv(NodeId id) const { return std::holds_alternative<Conv>(graph_.node(id).op); }
  [[nodiscard]] Convolution convolution(NodeId id) const { return {graph_, id, minibatch_, threads_}; }

  [[nodiscard]] Site site(NodeId id) const {
    Site site{graph_, graph_.node(id), mode_, {}, values_[id], gradients_[id]};
    for (const NodeId input : site.node.inputs) site.x.push_back(values_[input]);
    return site;
  }

  Index reserve(Index floats) { return std::exchange(program_.param_floats, program_.param_floats + floats); }

  void place_sums(const std::vector<Step>& steps) {
    for (const Step& step : steps) {
      const auto* use = std::get_if<ParamGradient>(&step);
      if (use == nullptr) continue;
      const Index copies = is_conv(use->node) && is_large(graph_.param(use->param)) ? 1 : threads_;
      sums_[use->param].copies = std::max(sums_[use->param].copies, copies);
    }
    for (ParamId id = 0; std::cmp_less(id, sums_.size()); ++id) {
      sums_[id].stride = round_up(graph_.param(id).size(), kSlack) + kSlack;
      sums_[id].offset = reserve(sums_[id].copies * sums_[id].stride);
    }
    program_.sum_floats = program_.param_floats;
  }

  void place_totals() {
    totals_ = sums_;
    for (GradientSums& total : totals_) {
      total.copies = std::min<Index>(total.copies, 1);
      total.offset = reserve(total.copies * total.stride);
    }
    program_.sum_floats = program_.param_floats;
  }

  void transpose_weights(const std::vector<Step>& steps) {
    for (const Step& step : steps) {
      const auto* use = std::get_if<InputGradient>(&step);
      if (use == nullptr || !is_conv(use->node) || !convolution(use->node).needs_transposed_weights())
        continue;
      const Node& node = graph_.node(use->node);
      transposed_[use->node] = reserve(sums_[std::get<Conv>(node.op).weights].stride);
      add(convolution(use->node).transpose_weights(transposed_[use->node]), node.layer);
    }
  }

  void add(Work work, const std::string& layer) {
    work.layer = layer;
    program_.works.push_back(std::move(work));
  }

  TensorId add(Work work, const std::string& layer, const Shape& output) {
    const auto tensor = static_cast<TensorId>(program_.strides.size());
    program_.strides.push_back(padded_size(output));
    work.writes = tensor;
    add(std::move(work), layer);
    return tensor;
  }

  TensorId normalise(NodeId id, const Site& here) {
    const Node& node = here.node;
    const Index kept = reserve(BatchNormWorks::kept_floats(node.shape));
    const BatchNormWorks& works = norms_.try_emplace(id, graph_, id, kept).first->second;
    if (mode_ != Mode::test) {
      add(works.statistics(add(works.case_moments(here.x[0]), node.layer, works.sums_shape())), node.layer);
    }
    return add(works.normalise(here.x[0], mode_), node.layer, node.shape);
  }

  // All of a BatchNorm's gradients come from the same sums, which the first of its steps makes.
  const BatchNormWorks& with_gradient_sums(NodeId id, const Site& here) {
    const BatchNormWorks& works = norms_.at(id);
    if (!summed_norms_.insert(id).second) return works;
    const auto sums_of = [this](std::optional<ParamId> param) {
      return param && graph_.param(*param).trainable ? std::optional(sums_[*param]) : std::nullopt;
    };
    const auto& op = std::get<BatchNorm>(here.node.op);
    const TensorId sums =
        add(works.case_gradient_sums(here.g, here.x[0]), here.node.layer, works.sums_shape());
    add(works.gradient_means(sums, sums_of(op.scale), sums_of(op.bias)), here.node.layer);
    return works;
  }

  TensorId value_of(NodeId id, const Site& here) {
    if (std::holds_alternative<BatchNorm>(here.node.op)) return normalise(id, here);
    return add(is_conv(id) ? convolution(id).forward(here.x[0]) : forward_work(here), here.node.layer,
               here.node.shape);
  }

  Work input_gradient(const InputGradient& step, const Site& here) {
    if (norms_.contains(step.node))
      return with_gradient_sums(step.node, here).input_gradient(here.g, here.x[0]);
    if (is_conv(step.node)) return convolution(step.node).input_gradient(here.g, transposed_[step.node]);
    return gradient_work(here, step);
  }

  void lower(const Forward& step) {
    const Site here = site(step.node);
    const Shape shape = here.node.shape;
    values_[step.node] = value_of(step.node, here);
    for (std::size_t slot = 0; slot < program_.returned.size(); ++slot) {
      if (program_.returned[slot] != step.node) continue;
      const auto run = [slot, shape](const Frame& f, Index i) {
        float* to = f.minibatch.results[slot].data() + (f.minibatch.first_row + f.first + i) * shape.size();
        transpose(f.in[0][i], shape.pixels(), shape.channels, to);
      };
      add(per_case("return", {values_[step.node]}, run), here.node.layer);
    }
  }

  void lower(const InputGradient& step) {
    const Site here = site(step.node);
    const Shape& shape = graph_.node(step.target).shape;
    TensorId share = add(input_gradient(step, here), here.node.layer, shape);
    if (step.accumulate) {
      share = add(sum_work({gradients_[step.target], share}, {1, 1}, shape.size()), here.node.layer, shape);
    }
    gradients_[step.target] = share;
  }

  void lower(const ParamGradient& step) {
    const Site here = site(step.node);
    if (norms_.contains(step.node)) {
      with_gradient_sums(step.node, here);
      return;
    }
    add(is_conv(step.node) ? convolution(step.node).weight_gradient(here.x[0], here.g, sums_[step.param])
                           : bias_gradient_work(here, sums_[step.param]),
        here.node.layer);
  }

  void lower(const Update& step) {
    if (!totals_.empty()) {
      std::ranges::move(rank_sum_works(graph_, sums_, totals_), std::back_inserter(program_.works));
      sums_ = std::exchange(totals_, {});
    }
    const Index room = reserve(update_floats(graph_.param(step.param)));
    add(update_work(graph_, step.param, sums_[step.param], room), graph_.layer_of(step.param));
  }

  const Graph& graph_;
  Mode mode_;
  int minibatch_;
  int threads_;
  std::vector<TensorId> values_;
  std::vector<TensorId> gradients_;
  std::vector<Index> transposed_;
  std::vector<GradientSums> sums_;
  std::vector<GradientSums> totals_;  // over the ranks, which replace sums_ before the first update
  std::map<NodeId, BatchNormWorks> norms_;
  std::set<NodeId> summed_norms_;
  Program program_;
};

}  // namespace

Program lower(const Graph& graph, const Goal& goal, int minibatch, int threads, bool with_ranks) {
  return Lowering(graph, goal, minibatch, threads, with_ranks).take();
}

}  // namespace cudaconv::cpu
