#include "tests/cpp/random_net.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "cudaconv/ir/neurons.cuh"

namespace cudaconv::testing {
namespace {

constexpr int kFewestClasses = 2;
constexpr int kMostElements = 6000;

class Builder {
 public:
  Builder(Dice& dice, bool smooth) : dice_(dice), smooth_(smooth) {}

  Graph build() {
    add_image();
    for (int layers = dice_.between(1, 9); layers > 0; --layers) add_layer(pick_value());
    add_cost(values_.back());
    while (dice_.one_in(4)) add_cost(pick_value());
    return std::move(graph_);
  }

 private:
  [[nodiscard]] Shape shape(NodeId id) const { return graph_.node(id).shape; }

  NodeId add(Op op, std::vector<NodeId> inputs, Shape output) {
    return graph_.add_node(
        {"node" + std::to_string(graph_.nodes().size()), std::move(op), std::move(inputs), output});
  }

  NodeId add_like(Op op, std::vector<NodeId> inputs) {
    const Shape output = shape(inputs[0]);
    return add(std::move(op), std::move(inputs), output);
  }

  NodeId pick_value() {
    return dice_.one_in(4) ? values_[dice_.between(0, static_cast<int>(values_.size()) - 1)] : values_.back();
  }

  // Of x's shape; often x itself.
  NodeId pick_partner(NodeId x) {
    for (const NodeId id : values_) {
      if (shape(id) == shape(x) && dice_.one_in(2)) return id;
    }
    return x;
  }

  ParamId param(int positions, int channels, int taps, int filters) {
    for (ParamId id = 0; std::cmp_less(id, graph_.params().size()); ++id) {
      const Param& old = graph_.param(id);
      const bool fits = old.positions == positions && old.channels == channels && old.taps == taps &&
                        old.filters == filters;
      if (fits && old.name.starts_with("param") && dice_.one_in(2)) return id;
    }
    return graph_.add_param({"param" + std::to_string(graph_.params().size()), positions, channels, taps,
                             filters, !dice_.one_in(6)});
  }

  void add_image() {
    const Shape cut{dice_.pick({1, 2, 3, 3, 8, 19}), dice_.between(1, 10), dice_.between(1, 10)};
    const Input op{sources_++,
                   dice_.pick({DataType::uint8, DataType::float32}),
                   {cut.channels, cut.height + dice_.between(0, 2), cut.width + dice_.between(0, 2)},
                   dice_.reals(dice_.one_in(2) ? cut.size() : 0, 64),
                   1.0F / 256,
                   dice_.one_in(2),
                   dice_.one_in(2),
                   dice_.one_in(2)};
    values_.push_back(add(op, {}, cut));
    if (cut.height != cut.width) return;
    const int side = dice_.between(1, cut.height);
    values_.push_back(
        add(Zoom{dice_.pick({1.0F, 1.3F, 2.0F}), 1U << 17U}, {values_.back()}, {cut.channels, side, side}));
  }

  void add_layer(NodeId x) {
    values_.push_back(layer(x));
    if (dice_.one_in(12)) add_image();
  }

  NodeId layer(NodeId x) {
    switch (dice_.between(0, 23)) {
      case 0:
        return fc(x, dice_.between(1, 40));
      case 1:
        // Weights this large are shared out among the threads, and go through the BLAS.
        return shape(x).size() < 200 ? fc(x, 200) : fc(x, 200000 / shape(x).size() + 1);
      case 2:
        return add_like(Bias{param(1, shape(x).channels, dice_.one_in(3) ? shape(x).pixels() : 1, 1)}, {x});
      case 3:
        return add_like(neuron(), {x});
      case 4:
        return add_like(
            Dropout{0.3F, (1U << 16U) + static_cast<unsigned>(graph_.nodes().size()), dice_.one_in(3)}, {x});
      case 5:
        return pool(x);
      case 6:
        return norm(x);
      case 7:
        return remap(x);
      case 8:
        return add(Reshape{}, {x}, {shape(x).width, shape(x).channels, shape(x).height});
      case 9:
      case 10:
        return combine(x);
      case 11:
        return add_like(Softmax{}, {x});
      case 12:
        return concat(x);
      case 13:
        return slice(x);
      case 14:
        return batch_norm(x);
      case 15:
        return add_like(Scale{param(1, shape(x).channels, 1, 1)}, {x});
      case 16:
        return add_like(Gate{}, {x, dice_.one_in(2) ? pick_partner(x) : fc(x, shape(x).channels)});
      case 17:
        return add_like(GroupNorm{divisor_of(shape(x).channels), dice_.one_in(2), 2}, {x});
      case 18:
        return add_like(ChannelShuffle{divisor_of(shape(x).channels)}, {x});
      default:
        return conv(x);
    }
  }

  int divisor_of(int number) {
    int divisor = dice_.between(1, number);
    while (number % divisor != 0) --divisor;
    return divisor;
  }

  NodeId fc(NodeId x, int outputs) {
    const Shape in = shape(x);
    return add(Conv{param(1, in.channels, in.pixels(), outputs), {in.height}, {in.width}}, {x},
               {outputs, 1, 1});
  }

  NodeId conv(NodeId x) {
    const Shape in = shape(x);
    const auto window = [&] {
      return Window{dice_.between(1, 5), dice_.pick({1, 1, 2, 3}), dice_.between(-3, 1)};
    };
    Conv op{0, window(), window(), dice_.one_in(3) ? dice_.between(1, in.channels) : 1, dice_.one_in(4)};
    while (in.channels % op.groups != 0) ++op.groups;
    op.y_dilation = dice_.pick({1, 1, 1, 2, 3});
    op.x_dilation = dice_.pick({1, 1, 1, 2, 3});
    if (!smooth_ && dice_.one_in(4)) op.gradient_scale = 0.5F;
    Shape out{op.groups * (op.groups > 2 ? dice_.between(1, 2) : dice_.pick({1, 3, 8, 17, 33, 70})),
              dice_.between(1, 8), dice_.between(1, 8)};
    if (dice_.one_in(3) || out.size() > kMostElements) out = in;
    const int taps = op.y.size * op.x.size;
    if (std::int64_t{out.size()} * taps * (in.channels / op.groups) > 1500000) return fc(x, 7);
    op.weights = param(op.local ? out.pixels() : 1, in.channels / op.groups, taps, out.channels);
    return add(op, {x}, out);
  }

  Neuron neuron() {
    using enum Function;
    return {smooth_ ? dice_.pick({logistic, square, tanh, linear, gelu, silu, drelu})
                    : dice_.pick({logistic, relu, relu, brelu, softrelu, abs, square, tanh, linear, lab, gelu,
                                  silu, drelu, hardswish, hardsigmoid, leakyrelu}),
            0.75F, 0.5F};
  }

  NodeId pool(NodeId x) {
    const Shape in = shape(x);
    const auto window = [&] {
      const int size = dice_.between(1, 4);
      return Window{size, dice_.between(1, 3), dice_.between(1 - size, 0)};
    };
    using enum Pooling;
    Pool op{smooth_ ? dice_.pick({average, sum}) : dice_.pick({average, sum, max, max, maxabs}), window(),
            window()};
    op.one_winner = op.pooling == max && dice_.one_in(2);
    const auto outputs = [&](const Window& along, int inputs) {
      return dice_.between(1, std::min(inputs, (inputs - 1 - along.start) / along.stride + 1));
    };
    return add(op, {x}, {in.channels, outputs(op.y, in.height), outputs(op.x, in.width)});
  }

  NodeId norm(NodeId x) {
    const Norm op{dice_.pick({Neighbours::pixels, Neighbours::channels, Neighbours::channel_blocks}),
                  dice_.pick({1, 2, 3, 5, 9, 100}), 0.1F, 0.75F};
    return dice_.one_in(2) ? add_like(op, {x}) : add_like(op, {x, pick_partner(x)});
  }

  // Its large epsilon outweighs a random running variance, and keeps rounding from being magnified.
  NodeId batch_norm(NodeId x) {
    const int channels = shape(x).channels;
    const auto statistic = [&](const char* name) {
      return graph_.add_param({name, 1, channels, 1, 1, false});
    };
    BatchNorm op{.mean = statistic("mean"),
                 .variance = statistic("variance"),
                 .epsilon = 2,
                 .keep = 0.5F,
                 .frozen = dice_.one_in(3)};
    if (dice_.one_in(2)) op.scale = param(1, channels, 1, 1);
    if (const ParamId bias = param(1, channels, 1, 1); op.scale != bias && dice_.one_in(2)) op.bias = bias;
    return add_like(op, {x});
  }

  NodeId remap(NodeId x) {
    const auto axis = [&](int outputs, int inputs) {
      AxisMap map{{0}, {}, {}, inputs};
      for (int output = 0; output < outputs; ++output) {
        for (int terms = dice_.between(0, 3); terms > 0; --terms) {
          map.index.push_back(dice_.between(0, inputs - 1));
          map.weight.push_back(dice_.real(1));
        }
        map.first.push_back(static_cast<int>(map.index.size()));
      }
      return map;
    };
    const Shape in = shape(x);
    const Shape out{dice_.between(1, 20), dice_.between(1, 7), dice_.between(1, 7)};
    return add(Remap{axis(out.channels, in.channels), axis(out.height, in.height), axis(out.width, in.width)},
               {x}, out);
  }

  NodeId concat(NodeId x) {
    std::vector<NodeId> inputs{x};
    Shape out = shape(x);
    for (const NodeId id : values_) {
      const bool fits = shape(id).height == out.height && shape(id).width == out.width;
      if (!fits || out.size() > kMostElements || dice_.one_in(2)) continue;
      inputs.push_back(id);
      out.channels += shape(id).channels;
    }
    return add(Concat{}, inputs, out);
  }

  NodeId slice(NodeId x) {
    const Shape in = shape(x);
    const int first = dice_.between(0, in.channels - 1);
    return add(Slice{first}, {x}, {dice_.between(1, in.channels - first), in.height, in.width});
  }

  NodeId combine(NodeId x) {
    std::vector<NodeId> inputs{x};
    for (int more = dice_.between(0, 3); more > 0; --more) inputs.push_back(pick_partner(x));
    if (!smooth_ && dice_.one_in(2)) return add_like(Maximum{}, inputs);
    return add_like(Sum{dice_.reals(std::ssize(inputs), 1)}, inputs);
  }

  void add_cost(NodeId x) {
    const float coefficient = dice_.pick({1.0F, 1.0F, 1.0F, 0.25F, 0.0F});
    if (dice_.one_in(3)) {
      add(SquareCost{coefficient}, {x}, {});
      return;
    }
    const int classes = dice_.between(kFewestClasses, 20);
    const bool binary = dice_.one_in(5);
    const NodeId probabilities =
        add_like(binary ? Op{Neuron{Function::logistic}} : Softmax{}, {fc(x, classes)});
    const bool labelled = !binary && !dice_.one_in(4);
    const Shape given{labelled ? 1 : classes};
    const std::vector<NodeId> inputs{add(Input{.source = sources_++, .stored = given}, {}, given),
                                     probabilities};
    if (binary) {
      const bool counts = dice_.one_in(2);
      add(BinaryCost{coefficient, 2, counts}, inputs, {counts ? 2 + 3 * classes : 3});
    } else if (labelled) {
      const int top_k = dice_.between(0, kFewestClasses);
      add(LogisticCost{coefficient, dice_.pick({0.0F, 0.25F}), top_k}, inputs, {top_k > 0 ? 3 : 2});
    } else {
      add(CrossEntropyCost{coefficient}, inputs, {2});
    }
    values_.push_back(probabilities);
  }

  Dice& dice_;
  bool smooth_;
  Graph graph_;
  std::vector<NodeId> values_;
  int sources_ = 0;
};

}  // namespace

std::vector<float> Dice::reals(std::int64_t count, float limit) {
  std::vector<float> values(count);
  for (float& value : values) value = real(limit);
  return values;
}

Graph random_graph(Dice& dice, bool smooth) { return Builder(dice, smooth).build(); }

Goal random_goal(Dice& dice, const Graph& graph) {
  Goal goal{dice.pick({Mode::train, Mode::test, Mode::gradient})};
  goal.costs = goal.mode != Mode::test || dice.one_in(2);
  while (dice.one_in(2)) goal.outputs.push_back(dice.between(0, static_cast<int>(graph.nodes().size()) - 1));
  return goal;
}

Loaded::Loaded(const Graph& graph, const Settings& settings, int cases) : engine(graph, settings) {
  Dice dice(0);
  for (ParamId id = 0; std::cmp_less(id, graph.params().size()); ++id) {
    const Param& param = graph.param(id);
    const auto fan_in = static_cast<float>(param.channels * param.taps);
    engine.write(id, Part::weights, dice.reals(param.size(), std::sqrt(2 / fan_in)));
    engine.set_rule(id, {1e-4F, 0.9F, 0.1F});
  }
  std::vector<std::vector<std::uint8_t>> bytes;
  std::vector<std::vector<float>> floats;
  std::vector<std::optional<HostMatrix>> matrices;
  for (const Node& node : graph.nodes()) {
    const auto* input = std::get_if<Input>(&node.op);
    if (input == nullptr) continue;
    const std::int64_t features = input->stored.size();
    const int largest = input->scale == 1 ? kFewestClasses - 1 : 255;  // only labels are unscaled
    std::vector<std::uint8_t>& drawn = bytes.emplace_back(cases * features);
    for (std::uint8_t& value : drawn) value = dice.between(0, largest);
    const void* data = drawn.data();
    if (input->element == DataType::float32) data = floats.emplace_back(drawn.begin(), drawn.end()).data();
    matrices.resize(std::max<std::size_t>(matrices.size(), input->source + 1));
    matrices[input->source] = HostMatrix{data, input->element, cases, features, features, 1};
  }
  batch = engine.upload(matrices);
}

Result Loaded::run(const Pass& pass) {
  engine.submit(batch, pass);
  return engine.finish();
}

std::vector<float> Loaded::read(ParamId param, Part part) {
  std::vector<float> values(engine.graph().param(param).size());
  engine.read(param, part, values);
  return values;
}

std::vector<float> Loaded::read(Part part) {
  std::vector<float> all;
  for (ParamId id = 0; std::cmp_less(id, engine.graph().params().size()); ++id) {
    if (!engine.graph().param(id).trainable) continue;
    const std::vector<float> values = read(id, part);
    all.insert(all.end(), values.begin(), values.end());
  }
  return all;
}

int seeds(int usual) {
  const char* rounds = std::getenv("CUDACONVNET_TEST_ROUNDS");
  return usual * (rounds == nullptr ? 1 : std::stoi(rounds));
}

}  // namespace cudaconv::testing
