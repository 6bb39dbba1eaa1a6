#include "cudaconv/graph.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <initializer_list>
#include <limits>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "cudaconv/schedule.h"
#include "cudaconv/zoom.cuh"
#include "nvmatrix/text.h"

namespace cudaconv {
namespace {

using nvmatrix::concat;

constexpr std::int64_t kMostElements = std::numeric_limits<int>::max();
// Any two coordinates within this bound can be added or subtracted as ints.
constexpr std::int64_t kFarthestPixel = kMostElements / 2;
constexpr std::uint32_t kInputStreams = 1U << 16U;
constexpr std::int64_t kParamAlignment = 64;

// What is wrong with an array of these extents, or null.
const char* fault_of_extents(std::initializer_list<int> extents) {
  if (std::ranges::min(extents) < 1) return "has an extent below 1";
  std::int64_t size = 1;
  for (const int extent : extents) {
    size *= extent;
    if (size > kMostElements) return "has 2^31 elements or more";
  }
  return nullptr;
}

std::string text(const Shape& shape) { return concat(shape.channels, "x", shape.height, "x", shape.width); }

std::string text(const Param& param) {
  return concat(param.positions, "x", param.channels, "x", param.taps, "x", param.filters);
}

bool is_statistic(const Op& op, ParamId id) {
  const auto* norm = std::get_if<BatchNorm>(&op);
  return norm != nullptr && (id == norm->mean || id == norm->variance);
}

class NodeChecker {
 public:
  NodeChecker(const Graph& graph, const Node& node) : graph_(graph), node_(node), shape_(node.shape) {}

  void check() const {
    check_shape(shape_, "the output");
    for (const NodeId id : node_.inputs) {
      require(id >= 0 && std::cmp_less(id, graph_.nodes().size()), "input ", id, " is not an earlier node");
      require(!is_cost(graph_.node(id).op), "the cost '", graph_.node(id).layer, "' cannot be an input");
    }
    std::visit(*this, node_.op);
    check_statistics_unshared();
  }

  void operator()(const Input& op) const {
    require_inputs(0, 0);
    require(op.source >= 0 && std::cmp_less(op.source, kInputStreams), "there is no data matrix ", op.source);
    check_shape(op.stored, "the stored image");
    require(op.stored.channels == shape_.channels && op.stored.height >= shape_.height &&
                op.stored.width >= shape_.width,
            "cannot crop ", text(shape_), " out of ", text(op.stored));
    require(op.mean.empty() || std::cmp_equal(op.mean.size(), shape_.size()), "the mean has ", op.mean.size(),
            " elements, not ", shape_.size());
    require_finite(op.mean, "the mean");
    require_finite({op.scale}, "the scale");
    require(op.padding >= 0 && op.padding <= op.reach(std::min(op.stored.height, op.stored.width)),
            "cannot pad ", text(op.stored), " by ", op.padding);
    require(op.cutout >= 0 && op.cutout <= kFarthestPixel, "cannot cut out a square of side ", op.cutout);
    check_colours(op);
  }

  void check_colours(const Input& op) const {
    require(op.channel_means.size() == op.channel_deviations.size() &&
                (op.channel_means.empty() || std::cmp_equal(op.channel_means.size(), shape_.channels)),
            "each of the ", shape_.channels, " channels needs a mean and a deviation");
    require_finite(op.channel_means, "a channel's mean");
    for (const float deviation : op.channel_deviations) {
      require(deviation > 0 && std::isnormal(deviation), "a channel's deviation is ", deviation);
    }
    for (const float amount : {op.brightness, op.contrast, op.colour_noise}) {
      require(amount >= 0 && std::isfinite(amount), "colours cannot vary by ", amount);
    }
    require(op.brightness == 0 || op.scale != 0, "the brightness cannot vary at a scale of 0");
    require(op.colour_noise == 0 || std::cmp_equal(op.colour_axes.size(), 3LL * shape_.channels),
            "colour noise needs three axes of ", shape_.channels, " channels");
    require_finite(op.colour_axes, "a colour axis");
  }

  void operator()(const Conv& op) const {
    require_inputs(1, 1);
    const Shape& in = input(0);
    check_window(op.y, shape_.height);
    check_window(op.x, shape_.width);
    require(op.groups >= 1 && in.channels % op.groups == 0 && shape_.channels % op.groups == 0, op.groups,
            " groups do not divide ", in.channels, " channels and ", shape_.channels, " filters");
    require_finite({op.gradient_scale}, "the gradient's scale");
    const Param& weights = param(op.weights);
    const int positions = op.local ? shape_.pixels() : 1;
    const std::int64_t taps = std::int64_t{op.y.size} * op.x.size;
    require(weights.positions == positions && weights.channels == in.channels / op.groups &&
                weights.taps == taps && weights.filters == shape_.channels,
            "the weights '", weights.name, "' are ", text(weights), ", not ", positions, "x",
            in.channels / op.groups, "x", taps, "x", shape_.channels);
  }

  void operator()(const Bias& op) const {
    require_like_inputs(1, 1);
    const Param& biases = param(op.biases);
    require(biases.positions == 1 && biases.filters == 1 && biases.channels == shape_.channels &&
                (biases.taps == 1 || biases.taps == shape_.pixels()),
            "the biases '", biases.name, "' are ", text(biases), ", which does not suit ", text(shape_));
  }

  void operator()(const Neuron& op) const {
    require_like_inputs(1, 1);
    require_finite({op.a, op.b}, "a parameter of the neuron");
    require(op.function != Function::drelu || std::isnormal(op.a), "drelu's parameter must not be 0");
  }

  void operator()(const Dropout& op) const {
    require_like_inputs(1, 1);
    require_finite({op.probability}, "the dropout probability");
    check_stream(op.stream);
  }

  void operator()(const Pool& op) const {
    require_inputs(1, 1);
    const Shape& in = input(0);
    require(in.channels == shape_.channels, "cannot pool ", text(in), " into ", text(shape_));
    check_pooling_window(op.y, shape_.height, in.height);
    check_pooling_window(op.x, shape_.width, in.width);
  }

  void operator()(const Norm& op) const {
    require_like_inputs(1, 2);
    require(op.size >= 1 && op.size <= kFarthestPixel, "a neighbourhood of size ", op.size, " is impossible");
    require_finite({op.scale, op.power, op.offset}, "the scale, power or offset");
  }

  void operator()(const BatchNorm& op) const {
    require_like_inputs(1, 1);
    const std::vector<ParamId> ids = params_of(node_.op);
    for (const ParamId id : ids) {
      const Param& numbers = param(id);
      require(numbers.channels == shape_.channels && numbers.size() == shape_.channels, "'", numbers.name,
              "' is ", text(numbers), ", not 1x", shape_.channels, "x1x1");
      require(std::ranges::count(ids, id) == 1, "'", numbers.name, "' cannot serve two purposes");
      require(!numbers.trainable || !is_statistic(node_.op, id), "the running statistic '", numbers.name,
              "' cannot be trainable");
    }
    require(std::isnormal(op.epsilon) && op.epsilon > 0, "epsilon must be above 0 and finite");
    require(op.keep >= 0 && op.keep <= 1, "the share of old statistics to keep must be from 0 to 1");
  }

  void operator()(const Remap& op) const {
    require_inputs(1, 1);
    check_map(op.channels, shape_.channels, input(0).channels, "channels");
    check_map(op.y, shape_.height, input(0).height, "rows");
    check_map(op.x, shape_.width, input(0).width, "columns");
  }

  void operator()(const Reshape& /*op*/) const {
    require_inputs(1, 1);
    require(input(0).size() == shape_.size(), "cannot reshape ", text(input(0)), " to ", text(shape_));
  }

  void operator()(const Concat& /*op*/) const {
    require_inputs(1, kMostElements);
    std::int64_t channels = 0;
    for (std::size_t i = 0; i < node_.inputs.size(); ++i) {
      require(input(i).height == shape_.height && input(i).width == shape_.width, "input ", i, ", ",
              text(input(i)), ", cannot be part of ", text(shape_));
      channels += input(i).channels;
    }
    require(channels == shape_.channels, "the inputs have ", channels, " channels, not ", shape_.channels);
  }

  void operator()(const Slice& op) const {
    require_inputs(1, 1);
    const Shape& in = input(0);
    require(in.height == shape_.height && in.width == shape_.width && op.first >= 0 &&
                op.first <= in.channels - shape_.channels,
            "cannot take ", text(shape_), " from channel ", op.first, " of ", text(in));
  }

  void operator()(const Zoom& op) const {
    require_inputs(1, 1);
    const Shape& in = input(0);
    require(in.channels == shape_.channels && in.height == in.width && shape_.height == shape_.width &&
                shape_.height <= in.height,
            "cannot zoom ", text(in), " to ", text(shape_));
    require(in.height <= kLargestZoomedSide, "cannot zoom images of a side above ", kLargestZoomedSide);
    require(op.max_scale >= 1 && op.max_scale <= 2, "the largest scale must be from 1 to 2");
    check_stream(op.stream);
    require(!learning_nodes(graph_)[node_.inputs[0]],
            "it passes no gradient, so no layer below it can learn");
  }

  void operator()(const Sum& op) const {
    require_like_inputs(1, kMostElements);
    require(op.coefficients.size() == node_.inputs.size(), "there are ", op.coefficients.size(),
            " coefficients for ", node_.inputs.size(), " inputs");
    require_finite(op.coefficients, "a coefficient");
  }

  void operator()(const Maximum& /*op*/) const { require_like_inputs(1, kMostElements); }

  void operator()(const Softmax& /*op*/) const { require_like_inputs(1, 1); }

  void operator()(const LogisticCost& op) const {
    require_inputs(2, 2);
    require(input(0).size() == 1, "a label is one number, not ", text(input(0)));
    require(input(1).pixels() == 1, "the probabilities must be a vector, not ", text(input(1)));
    require(op.top_k >= 0 && op.top_k <= input(1).channels, "there is no top ", op.top_k, " of ",
            input(1).channels, " classes");
    require(op.smoothing >= 0 && op.smoothing <= 1, "the smoothing must be from 0 to 1");
    check_values(op.top_k > 0 ? 3 : 2);
    require_finite({op.coefficient}, "the coefficient");
  }

  void operator()(const CrossEntropyCost& op) const {
    check_targets();
    check_values(2);
    require_finite({op.coefficient}, "the coefficient");
  }

  void operator()(const BinaryCost& op) const {
    check_targets();
    check_values(op.counts ? 2 + 3LL * input(1).size() : 3);
    require_finite({op.coefficient, op.positive_weight}, "the coefficient or the weight of positives");
  }

  void operator()(const SquareCost& op) const {
    require_inputs(1, 1);
    require(shape_.size() == 1, "this cost has one value, not ", text(shape_));
    require_finite({op.coefficient}, "the coefficient");
  }

 private:
  template <class... Words>
  void require(bool condition, const Words&... words) const {
    if (!condition) throw std::invalid_argument(concat("layer '", node_.layer, "': ", words...));
  }

  [[nodiscard]] const Shape& input(std::size_t number) const {
    return graph_.node(node_.inputs[number]).shape;
  }

  [[nodiscard]] const Param& param(ParamId id) const {
    require(id >= 0 && std::cmp_less(id, graph_.params().size()), "there is no parameter ", id);
    return graph_.param(id);
  }

  void require_inputs(std::size_t fewest, std::size_t most) const {
    const std::size_t count = node_.inputs.size();
    require(count >= fewest && count <= most, "cannot take ", count, " inputs");
  }

  void require_like_inputs(std::size_t fewest, std::size_t most) const {
    require_inputs(fewest, most);
    for (std::size_t i = 0; i < node_.inputs.size(); ++i) {
      require(input(i) == shape_, "input ", i, " is ", text(input(i)), ", not ", text(shape_));
    }
  }

  void require_finite(const std::vector<float>& values, const char* what) const {
    require(std::ranges::all_of(values, [](float value) { return std::isfinite(value); }), what,
            " is not finite");
  }

  // A running statistic changes during the forward pass, so what another node read would depend on timing.
  void check_statistics_unshared() const {
    for (const ParamId id : params_of(node_.op)) {
      for (const Node& other : graph_.nodes()) {
        if (!is_statistic(node_.op, id) && !is_statistic(other.op, id)) continue;
        require(std::ranges::count(params_of(other.op), id) == 0, "cannot share the running statistic '",
                param(id).name, "' with layer '", other.layer, "'");
      }
    }
  }

  void check_stream(std::uint32_t stream) const {
    require(stream >= kInputStreams && stream != std::numeric_limits<std::uint32_t>::max(), "random stream ",
            stream, " is reserved");
  }

  void check_values(std::int64_t count) const {
    require(shape_.channels == count && shape_.pixels() == 1, "this cost has ", count, " values, not ",
            text(shape_));
  }

  void check_targets() const {
    require_inputs(2, 2);
    require(input(0) == input(1), "the targets are ", text(input(0)), ", but the predictions ",
            text(input(1)));
  }

  void check_shape(const Shape& shape, const char* what) const {
    const char* fault = fault_of_extents({shape.channels, shape.height, shape.width});
    if (fault != nullptr) require(false, what, ", ", text(shape), ", ", fault);
  }

  void check_window(const Window& window, int outputs) const {
    require(window.size >= 1 && window.stride >= 1, "a window of size ", window.size, " and stride ",
            window.stride, " is impossible");
    const std::int64_t span = std::int64_t{outputs - 1} * window.stride + window.size;
    require(
        std::abs(std::int64_t{window.start}) + std::max<std::int64_t>(span, window.stride) <= kFarthestPixel,
        "the windows reach 2^30 pixels or more");
  }

  void check_pooling_window(const Window& window, int outputs, int inputs) const {
    check_window(window, outputs);
    require(window.start + window.size > 0 && window.start + (outputs - 1) * window.stride < inputs,
            "a pooling window lies wholly outside the image");
  }

  void check_map(const AxisMap& map, int outputs, int inputs, const char* axis) const {
    require(std::cmp_equal(map.first.size(), std::int64_t{outputs} + 1) && map.first.front() == 0 &&
                std::ranges::is_sorted(map.first) && std::cmp_equal(map.first.back(), map.index.size()) &&
                map.weight.size() == map.index.size(),
            "the map of ", axis, " is not a sparse matrix of ", outputs, " rows");
    require(std::ranges::all_of(map.index, [&](int index) { return index >= 0 && index < inputs; }),
            "the map reads beyond the ", inputs, " ", axis);
    require_finite(map.weight, "a weight of the map");
  }

  const Graph& graph_;
  const Node& node_;
  const Shape& shape_;
};

}  // namespace

AxisMap AxisMap::transposed(int inputs) const {
  AxisMap result{std::vector<int>(static_cast<std::size_t>(inputs) + 1), std::vector<int>(index.size()),
                 std::vector<float>(index.size())};
  for (const int input : index) ++result.first[input + 1];
  std::partial_sum(result.first.begin(), result.first.end(), result.first.begin());
  std::vector<int> next = result.first;
  for (int output = 0; std::cmp_less(output + 1, first.size()); ++output) {
    for (int k = first[output]; k < first[output + 1]; ++k) {
      const int place = next[index[k]]++;
      result.index[place] = output;
      result.weight[place] = weight[k];
    }
  }
  return result;
}

ParamId Graph::add_param(Param param) {
  if (const char* fault = fault_of_extents({param.positions, param.channels, param.taps, param.filters})) {
    throw std::invalid_argument(concat("'", param.name, "', ", text(param), ", ", fault));
  }
  check(param.name, param.learning);
  offsets_.push_back(offsets_.back() +
                     (param.size() + kParamAlignment - 1) / kParamAlignment * kParamAlignment);
  params_.push_back(std::move(param));
  return static_cast<ParamId>(params_.size() - 1);
}

NodeId Graph::add_node(Node node) {
  NodeChecker(*this, node).check();
  nodes_.push_back(std::move(node));
  return static_cast<NodeId>(nodes_.size() - 1);
}

std::vector<NodeId> Graph::costs() const {
  std::vector<NodeId> ids;
  for (NodeId id = 0; std::cmp_less(id, nodes_.size()); ++id) {
    if (is_cost(nodes_[id].op)) ids.push_back(id);
  }
  return ids;
}

const std::string& Graph::layer_of(ParamId id) const {
  for (const Node& node : nodes_) {
    if (std::ranges::count(params_of(node.op), id) > 0) return node.layer;
  }
  return param(id).name;
}

std::int64_t Graph::param_offset(ParamId id) const { return offsets_.at(id); }

std::optional<float> cost_coefficient(const Op& op) {
  if (const auto* cost = std::get_if<LogisticCost>(&op)) return cost->coefficient;
  if (const auto* cost = std::get_if<CrossEntropyCost>(&op)) return cost->coefficient;
  if (const auto* cost = std::get_if<BinaryCost>(&op)) return cost->coefficient;
  if (const auto* cost = std::get_if<SquareCost>(&op)) return cost->coefficient;
  return std::nullopt;
}

bool is_cost(const Op& op) { return cost_coefficient(op).has_value(); }

std::vector<ParamId> params_of(const Op& op) {
  if (const auto* conv = std::get_if<Conv>(&op)) return {conv->weights};
  if (const auto* bias = std::get_if<Bias>(&op)) return {bias->biases};
  std::vector<ParamId> params;
  if (const auto* norm = std::get_if<BatchNorm>(&op)) {
    params = {norm->mean, norm->variance};
    if (norm->scale) params.push_back(*norm->scale);
    if (norm->bias) params.push_back(*norm->bias);
  }
  return params;
}

}  // namespace cudaconv
