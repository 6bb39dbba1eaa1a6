#include "cudaconv/cuda/lowering.h"

#include <algorithm>
#include <limits>
#include <map>
#include <stdexcept>
#include <utility>

#include "cudaconv/cuda/batch_norm.h"
#include "cudaconv/cuda/calls.h"
#include "cudaconv/cuda/costs.h"
#include "cudaconv/cuda/products.h"

namespace cudaconv::cuda {
namespace {

// The number of the winning tap is compared as a float16, and larger ones would be NaN.
constexpr std::int64_t kMostNumberedTaps = 0x7C00;
// Its gradient then needs only the planes on either side.
constexpr int kWidestRecomputedNorm = 9;

bool is_max_pool(const Op& op) {
  const auto* pool = std::get_if<Pool>(&op);
  return pool != nullptr && pool->pooling == Pooling::max;
}

bool is_relu(const Op& op) {
  const auto* neuron = std::get_if<Neuron>(&op);
  return neuron != nullptr && neuron->function == Function::relu;
}

// Labels, targets and logits: whatever reaches a softmax or a cost without being rounded for a product.
std::vector<bool> precise_nodes(const Graph& graph) {
  std::vector<bool> precise(graph.nodes().size());
  for (auto id = static_cast<NodeId>(precise.size()); id-- > 0;) {
    const Node& node = graph.node(id);
    if (is_cost(node.op) || std::holds_alternative<Softmax>(node.op)) precise[id] = true;
    if (!precise[id] || std::holds_alternative<Conv>(node.op)) continue;
    for (const NodeId input : node.inputs) precise[input] = true;
  }
  return precise;
}

constexpr NodeId kNobody = -1;

// For each node, the one that reads it if nothing else does.
std::vector<NodeId> sole_readers(const Graph& graph, const Goal& goal) {
  std::vector<int> uses(graph.nodes().size());
  std::vector<NodeId> readers(uses.size(), kNobody);
  for (const NodeId id : goal.outputs) ++uses[id];
  for (NodeId id = 0; std::cmp_less(id, uses.size()); ++id) {
    for (const NodeId input : graph.node(id).inputs) readers[input] = uses[input]++ == 0 ? id : kNobody;
  }
  return readers;
}

// What is known of a node so far.
struct Lowered {
  ValueId value = kNoValue;
  ValueId gradient = kNoValue;
  // Kept for the gradient: a convolution's input, a pool's winners or maxima, a norm's denominator.
  ValueId kept = kNoValue;
  bool dropped = false;  // whether `value` has become that of the dropout after it
};

class Lowering {
 public:
  Lowering(const Graph& graph, const Goal& goal, const Methods& methods, const Target& target)
      : graph_(graph),
        convolutions_(methods.convolutions),
        target_(target),
        mode_(goal.mode),
        training_(goal.mode != Mode::test),
        precise_(precise_nodes(graph)),
        readers_(sole_readers(graph, goal)),
        nodes_(graph.nodes().size()),
        products_(builder_, graph, target) {
    builder_.minibatch = target.minibatch;
    builder_.by_plane = methods.tiled;
    std::vector<NodeId> returned = goal.costs ? graph.costs() : std::vector<NodeId>{};
    returned.insert(returned.end(), goal.outputs.begin(), goal.outputs.end());
    int& width = builder_.program.row_width;
    for (const NodeId id : returned) {
      if (graph.node(id).shape.size() > std::numeric_limits<int>::max() - width) {
        throw std::invalid_argument("the outputs of one case have 2^31 elements or more");
      }
      columns_.emplace(id, width);
      width += graph.node(id).shape.size();
    }
  }

  void operator()(const Forward& step) {
    visit(step.node);
    const ValueId value = std::visit([&](const auto& op) { return forward(op); }, node().op);
    own().value = value;
    builder_.program.forward_stages = static_cast<int>(builder_.program.stages.size());
    if (precise_[id_]) builder_.keep_wide(value);
    for (auto [column, end] = columns_.equal_range(id_); column != end; ++column) {
      builder_.observe(
          value,
          {"Emit",
           Members().number("column", column->second).number("row_width", builder_.program.row_width)});
    }
  }

  void operator()(const InputGradient& step) {
    visit(step.node);
    ValueId gradient = std::visit([&](const auto& op) { return backward(op, step); }, node().op);
    if (step.accumulate) gradient = weighted_sum({{gradient, 1}, {nodes_[step.target].gradient, 1}});
    nodes_[step.target].gradient = gradient;
    if (precise_[step.target]) builder_.keep_wide(gradient);
  }

  void operator()(const ParamGradient& step) {
    visit(step.node);
    if (const auto norm = batch_norms_.find(id_); norm != batch_norms_.end()) {
      norm->second.sum_gradient(own().gradient);
      return;
    }
    const auto* conv = std::get_if<Conv>(&node().op);
    if (conv == nullptr) {
      waiting_biases_.push_back({id_, {step.param, graph_.param(step.param).taps > 1}});
      return;
    }
    const auto bias = std::ranges::find(waiting_biases_, own().gradient, [&](const WaitingBias& waiting) {
      return nodes_[waiting.node].gradient;
    });
    const auto use = bias == waiting_biases_.end() ? std::nullopt : std::optional(bias->use);
    if (products_.sum_weight_gradient(*conv, convolutions_.at(id_), own().kept, own().gradient, use)) {
      waiting_biases_.erase(bias);
    }
    if (target_.ranks) sum_waiting_biases();  // or they would hold up their buckets
  }

  void operator()(const Update&) {}

  Program finish() {
    sum_waiting_biases();
    return builder_.finish();
  }

 private:
  struct WaitingBias {
    NodeId node;
    BiasUse use;
  };
  struct Term {
    ValueId value;
    float factor;
  };

  void sum_waiting_biases() {
    for (const WaitingBias& bias : std::exchange(waiting_biases_, {})) {
      visit(bias.node);
      products_.sum_bias_gradient(bias.use, own().gradient);
    }
  }

  void visit(NodeId id) {
    id_ = id;
    builder_.layer = node().layer;
  }
  [[nodiscard]] const Node& node() const { return graph_.node(id_); }
  Lowered& own() { return nodes_[id_]; }
  [[nodiscard]] ValueId input(int index = 0) const { return nodes_[node().inputs[index]].value; }
  [[nodiscard]] const Shape& input_shape(int index = 0) const {
    return graph_.node(node().inputs[index]).shape;
  }

  // A ReLU commutes with the max pooling after it. There it has fewer values to keep for its gradient.
  [[nodiscard]] bool is_postponed(NodeId id) const {
    return is_relu(graph_.node(id).op) && readers_[id] != kNobody &&
           is_max_pool(graph_.node(readers_[id]).op);
  }
  [[nodiscard]] bool ends_in_relu(NodeId id) const {
    const Node& other = graph_.node(id);
    return is_relu(other.op) || (is_max_pool(other.op) && is_postponed(other.inputs[0]));
  }

  [[nodiscard]] bool is_rounded() const { return target_.bf16 && !precise_[id_]; }

  ValueId scaled(ValueId value, float factor) {
    return factor == 1 ? value : builder_.link(value, affine(factor));
  }

  // Starts from the term that is made last, whose stage can then do all the work.
  ValueId weighted_sum(std::vector<Term> terms) {
    const auto last =
        std::ranges::max_element(terms, {}, [&](const Term& term) { return builder_.producer(term.value); });
    ValueId sum = scaled(last->value, last->factor);
    terms.erase(last);
    for (const Term& term : terms) sum = builder_.link(sum, add_scaled(term.value, term.factor));
    return sum;
  }

  ValueId in_one_warp(const char* function, std::vector<Read> reads, const Shape& shape) {
    return builder_.add({.kind = Kind::one_block, .head = {.function = function, .reads = std::move(reads)}},
                        shape);
  }

  [[nodiscard]] bool has_winners(const Pool& op) const {
    return target_.bf16 && op.pooling == Pooling::max &&
           std::int64_t{op.y.size} * op.x.size <= kMostNumberedTaps;
  }

  // Of the node's shape: all but the last rows and columns that only a pool would read, if that does not.
  [[nodiscard]] Shape pooled_part() const {
    Shape shape = node().shape;
    for (NodeId id = readers_[id_]; id != kNobody; id = readers_[id]) {
      const Node& reader = graph_.node(id);
      if (const auto* pool = std::get_if<Pool>(&reader.op)) {
        const auto end = [](const Window& window, int outputs) {
          return window.start + (outputs - 1) * window.stride + window.size;
        };
        shape.height = std::min(shape.height, end(pool->y, reader.shape.height));
        shape.width = std::min(shape.width, end(pool->x, reader.shape.width));
      }
      const auto* bias = std::get_if<Bias>(&reader.op);
      if (bias != nullptr ? graph_.param(bias->biases).taps > 1 : !std::holds_alternative<Neuron>(reader.op))
        break;
    }
    return shape;
  }

  ValueId forward(const Input& op) { return read_input(builder_, op, node().shape, training_); }

  ValueId forward(const Conv& op) {
    Convolution& how = convolutions_.at(id_);
    if (how.method == Method::tiled) how.geometry.out = pooled_part();
    own().kept = products_.prepare_input(op, how, input());
    return products_.multiply(op, how, Direction::forward, own().kept, own().kept);
  }
  ValueId backward(const Conv& op, const InputGradient&) {
    return products_.multiply(op, convolutions_.at(id_), Direction::backward, own().gradient, own().kept);
  }

  ValueId forward(const Bias& op) {
    const Param& param = graph_.param(op.biases);
    const Array biases{"Weights", Memory::weights, graph_.param_offset(op.biases) * 4,
                       round_up(param.size(), 8) * 4};
    return builder_.link(input(), {"AddBias", Members().flag("per_pixel", param.taps > 1), {}, {biases}});
  }
  ValueId backward(const Bias&, const InputGradient&) { return own().gradient; }

  ValueId forward(const Neuron& op) {
    return is_postponed(id_) ? input() : builder_.link(input(), activate(op, is_rounded()));
  }
  ValueId backward(const Neuron& op, const InputGradient&) {
    if (is_postponed(id_)) return own().gradient;
    const auto norm = batch_norms_.find(node().inputs[0]);
    if (norm != batch_norms_.end() &&
        (slope_needs_input(op.function) || (is_relu(node().op) && !own().dropped)))
      return builder_.link(own().gradient, norm->second.from_input(times_slope(op, input(), is_rounded())));
    return builder_.link(
        own().gradient,
        times_slope(op, slope_needs_input(op.function) ? input() : own().value, is_rounded()));
  }

  ValueId forward(const Dropout& op) { return builder_.link(input(), drop(op, training_)); }
  // A ReLU next to it passes no gradient where their result is 0, which spares drawing the mask again.
  ValueId backward(const Dropout& op, const InputGradient& step) {
    if (readers_[id_] != kNobody && is_relu(graph_.node(readers_[id_]).op)) return own().gradient;
    if (readers_[step.target] != id_ || !ends_in_relu(step.target))
      return builder_.link(own().gradient, drop(op, true));
    nodes_[step.target].value = own().value;
    nodes_[step.target].dropped = true;
    return own().gradient;
  }

  ValueId forward(const Pool& op) {
    const ValueId pooled = pool(op);
    return is_postponed(node().inputs[0]) ? builder_.link(pooled, activate({Function::relu})) : pooled;
  }
  ValueId pool(const Pool& op) {
    const Shape& shape = node().shape;
    constexpr Window kPairs{2, 2, 0};
    if (op.pooling == Pooling::max && op.y == kPairs && op.x == kPairs &&
        builder_.shape(input()) == Shape{shape.channels, 2 * shape.height, 2 * shape.width} &&
        builder_.can_pool_in_registers(input(), target_)) {
      const ValueId maxima = builder_.pool_in_registers(input(), shape);
      own().kept = builder_.program.stages[builder_.producer(maxima)].winners;
      return maxima;
    }
    Call call{.function = op.pooling == Pooling::maxabs ? "maxabs_windows" : "max_windows",
              .members = Members().axis("Y", op.y).axis("X", op.x),
              .reads = {{"In", input()}},
              .instructions = 18.0 * op.y.size * op.x.size};
    if (op.pooling == Pooling::average || op.pooling == Pooling::sum) {
      call.function = "sum_windows";
      call.members.flag("squares", false).flag("average", op.pooling == Pooling::average);
      return builder_.add_cells(std::move(call), node().shape, 1);
    }
    if (!has_winners(op)) builder_.keep_wide(input());
    call.reads[0].as_operand = has_winners(op);
    const ValueId maxima = builder_.add_cells(std::move(call), node().shape, 1);
    if (!has_winners(op)) builder_.keep_wide(maxima);
    own().kept = has_winners(op) ? builder_.add_winners() : maxima;
    return maxima;
  }
  ValueId backward(const Pool& op, const InputGradient&) {
    ValueId gradient = own().gradient;
    if (is_postponed(node().inputs[0]))
      gradient = builder_.link(gradient, times_slope({Function::relu}, own().value));
    Call call{"spread_windows", Members().axis("Y", op.y).axis("X", op.x), {{"In", gradient}}};
    if (op.pooling == Pooling::average) {
      call.members.constant("spread", "Spread::evenly");
    } else if (op.pooling == Pooling::sum) {
      call.members.constant("spread", "Spread::wholly");
    } else if (has_winners(op)) {
      call.members.constant("spread", "Spread::to_winner");
      call.reads = {{"In", gradient, true}, {"Winners", own().kept, true}};
    } else {
      call.members.constant("spread", "Spread::to_ties");
      call.reads = {{"In", gradient}, {"Maxima", own().kept}, {"Pooled", input()}};
    }
    call.instructions = 16.0 * ceil_div(op.y.size, op.y.stride) * ceil_div(op.x.size, op.x.stride);
    return builder_.add({.head = std::move(call), .cells_per_task = op.y.stride == 2 ? 2 : 1},
                        builder_.shape(input()));
  }

  [[nodiscard]] ValueId squared_input() const { return nodes_[node().inputs.back()].value; }

  ValueId forward(const Norm& op) {
    const ValueId sums = sum_neighbours(builder_, op, squared_input(), Direction::forward);
    own().kept = builder_.link(sums, affine(op.scale, op.offset));
    builder_.keep_wide(own().kept);
    return builder_.link(builder_.link(own().kept, raised_to(-op.power)), times_power(input(), 1));
  }
  // With y = x D^-p, x gets g D^-p, and u gets -2 p scale u times the sum of g y / D over its neighbours.
  ValueId backward(const Norm& op, const InputGradient& step) {
    const bool one_input = node().inputs.size() == 1;
    if (one_input && op.neighbours == Neighbours::channels && op.size <= kWidestRecomputedNorm &&
        op.offset > 0) {
      const Members members = Members()
                                  .number("size", op.size)
                                  .real("scale", op.scale)
                                  .real("exponent", op.power)
                                  .real("offset", op.offset);
      return builder_.add_cells({.function = "channel_norm_gradient",
                                 .members = members,
                                 .reads = {{"In", own().gradient}, {"Normed", input()}},
                                 .instructions = 140.0 + 14 * op.size},
                                node().shape, 1);
    }
    const ValueId direct = builder_.link(own().gradient, times_power(own().kept, -op.power));
    if (!one_input && step.input == 0) return direct;
    const ValueId terms =
        builder_.link(builder_.link(direct, times_power(input(), 1)), times_power(own().kept, -1));
    const ValueId sums =
        scaled(sum_neighbours(builder_, op, terms, Direction::backward), -2 * op.power * op.scale);
    const ValueId indirect = builder_.link(sums, times_power(squared_input(), 1));
    return one_input ? builder_.link(indirect, add_scaled(direct, 1)) : indirect;
  }

  ValueId forward(const BatchNorm&) {
    return batch_norms_.try_emplace(id_, builder_, graph_, id_, target_)
        .first->second.forward(input(), mode_);
  }
  ValueId backward(const BatchNorm&, const InputGradient&) {
    return batch_norms_.at(id_).backward(own().gradient);
  }

  ValueId forward(const Remap& op) { return remap(builder_, op, input(), node().shape); }
  ValueId backward(const Remap& op, const InputGradient&) {
    const Shape& in = input_shape();
    const Remap transposed{op.channels.transposed(in.channels), op.y.transposed(in.height),
                           op.x.transposed(in.width)};
    return remap(builder_, transposed, own().gradient, in);
  }

  ValueId reshaped(ValueId value, const Shape& shape) {
    return builder_.add_cells({.function = "reshape", .reads = {{"In", value}}}, shape, 1);
  }
  ValueId forward(const Reshape&) { return reshaped(input(), node().shape); }
  ValueId backward(const Reshape&, const InputGradient&) { return reshaped(own().gradient, input_shape()); }

  ValueId forward(const Concat&) {
    std::vector<ValueId> parts;
    for (const NodeId id : node().inputs) parts.push_back(nodes_[id].value);
    return concatenate(builder_, parts, node().shape);
  }
  ValueId backward(const Concat&, const InputGradient& step) {
    int first = 0;
    for (int i = 0; i < step.input; ++i) first += input_shape(i).channels;
    return shift_channels(builder_, own().gradient, first, input_shape(step.input));
  }

  ValueId forward(const Slice& op) { return shift_channels(builder_, input(), op.first, node().shape); }
  ValueId backward(const Slice& op, const InputGradient&) {
    return shift_channels(builder_, own().gradient, -op.first, input_shape());
  }

  ValueId forward(const Zoom& op) { return zoom(builder_, op, input(), node().shape, training_); }
  static ValueId backward(const Zoom&, const InputGradient&) {
    throw std::logic_error("a Zoom passes no gradient");
  }

  ValueId forward(const Sum& op) {
    std::vector<Term> terms;
    terms.reserve(op.coefficients.size());
    for (int i = 0; std::cmp_less(i, op.coefficients.size()); ++i)
      terms.push_back({input(i), op.coefficients[i]});
    return weighted_sum(std::move(terms));
  }
  ValueId backward(const Sum& op, const InputGradient& step) {
    return scaled(own().gradient, op.coefficients[step.input]);
  }

  ValueId forward(const Maximum&) {
    std::vector<NodeId> inputs = node().inputs;
    std::ranges::stable_sort(inputs, std::greater{},
                             [&](NodeId id) { return builder_.producer(nodes_[id].value); });
    ValueId maximum = nodes_[inputs[0]].value;
    for (const NodeId id : std::span(inputs).subspan(1)) {
      maximum = builder_.link(maximum, {.function = "Larger", .reads = {{"Other", nodes_[id].value}}});
    }
    return maximum;
  }
  // Rounding keeps the order, so the rounded maximum equals one of the rounded inputs.
  ValueId backward(const Maximum&, const InputGradient& step) {
    return builder_.link(own().gradient,
                         {.function = "WhereEqual",
                          .reads = {{"Other", input(step.input), true}, {"Maximum", own().value, true}}});
  }

  ValueId forward(const Softmax&) { return in_one_warp("softmax", {{"In", input()}}, node().shape); }
  ValueId backward(const Softmax&, const InputGradient&) {
    return in_one_warp("softmax_gradient", {{"In", own().gradient}, {"Probabilities", own().value}},
                       node().shape);
  }

  ValueId forward(const CostWithTargets auto&) { return cost_values(builder_, node(), input(0), input(1)); }
  ValueId backward(const CostWithTargets auto&, const InputGradient& step) {
    return cost_gradient(builder_, node(), input(0), input(1), step.fused);
  }

  ValueId forward(const SquareCost&) { return in_one_warp("square_cost", {{"In", input()}}, node().shape); }
  ValueId backward(const SquareCost& op, const InputGradient&) {
    return builder_.link(input(), affine(-2 * op.coefficient));
  }

  static ValueId backward(const Input&, const InputGradient&) {
    throw std::logic_error("an Input has no inputs");
  }

  const Graph& graph_;
  std::map<NodeId, Convolution> convolutions_;
  const Target& target_;
  Mode mode_;
  bool training_;
  std::vector<bool> precise_;
  std::vector<NodeId> readers_;
  std::vector<Lowered> nodes_;
  std::map<NodeId, BatchNormStages> batch_norms_;
  std::multimap<NodeId, int> columns_;
  std::vector<WaitingBias> waiting_biases_;
  NodeId id_ = 0;
  ProgramBuilder builder_;
  Products products_;
};

}  // namespace

Program lower(const Graph& graph, const Goal& goal, const Methods& methods, const Target& target) {
  const std::vector<Step> steps = schedule(graph, goal);
  Lowering lowering(graph, goal, methods, target);
  for (const Step& step : steps) std::visit(lowering, step);
  return lowering.finish();
}

}  // namespace cudaconv::cuda
