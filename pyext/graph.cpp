// cudaconv/graph.h and ops.h: a method for each op.
#include "cudaconv/graph.h"

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <climits>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "nvmatrix/text.h"
#include "pyext/bindings.h"
#include "pyext/choice.h"

namespace py = pybind11;
using namespace pybind11::literals;
using namespace cudaconv;

namespace {

// Python's integers are unbounded, so extents arrive wide and are narrowed with a message.
using Triple = std::tuple<std::int64_t, std::int64_t, std::int64_t>;
using Floats = py::array_t<float, py::array::c_style | py::array::forcecast>;
using Text = const std::string&;

int narrow(std::int64_t number, Text owner) {
  if (number < -INT_MAX || number > INT_MAX) {
    throw std::invalid_argument(nvmatrix::concat("'", owner, "': an extent of ", number, " is 2^31 or more"));
  }
  return static_cast<int>(number);
}

template <class Struct>
Struct narrow(const Triple& triple, Text layer) {
  const auto [first, second, third] = triple;
  return {narrow(first, layer), narrow(second, layer), narrow(third, layer)};
}

Shape shape_of(const Graph& graph, NodeId id) {
  if (id < 0 || std::cmp_greater_equal(id, graph.nodes().size())) {
    throw std::invalid_argument(nvmatrix::concat("there is no node ", id));
  }
  return graph.node(id).shape;
}

NodeId add_like_input(Graph& graph, Text layer, Op op, const std::vector<NodeId>& inputs) {
  const bool has_input = !inputs.empty() && inputs[0] >= 0 && std::cmp_less(inputs[0], graph.nodes().size());
  return graph.add_node({layer, std::move(op), inputs, has_input ? graph.node(inputs[0]).shape : Shape{}});
}

AxisMap sparse(const Floats& dense, int inputs, Text layer) {
  if (dense.ndim() != 2 || dense.shape(1) != inputs || dense.size() > INT_MAX) {
    throw std::invalid_argument(
        nvmatrix::concat("layer '", layer, "': a map must be a matrix of ", inputs, " columns"));
  }
  const auto weights = dense.unchecked<2>();
  AxisMap map{{0}, {}, {}};
  for (py::ssize_t output = 0; output < weights.shape(0); ++output) {
    for (int input = 0; input < inputs; ++input) {
      if (weights(output, input) == 0) continue;
      map.index.push_back(input);
      map.weight.push_back(weights(output, input));
    }
    map.first.push_back(static_cast<int>(map.index.size()));
  }
  return map;
}

ParamId add_param(Graph& graph, Text name, std::int64_t positions, std::int64_t channels, std::int64_t taps,
                  std::int64_t filters, bool trainable, Text optimiser, int rounds, int period, bool averaged,
                  const std::pair<float, float>& spread, float ball, bool ball_by_position) {
  const Learning learning{choice<Optimiser>(optimiser, {{"momentum", Optimiser::momentum},
                                                        {"nesterov", Optimiser::nesterov},
                                                        {"adamw", Optimiser::adamw},
                                                        {"muon", Optimiser::muon}}),
                          rounds,
                          period,
                          averaged,
                          {spread.first, spread.second, ball, ball_by_position}};
  return graph.add_param({name, narrow(positions, name), narrow(channels, name), narrow(taps, name),
                          narrow(filters, name), trainable, learning});
}

std::vector<float> flat(const std::optional<Floats>& values) {
  return values ? std::vector(values->data(), values->data() + values->size()) : std::vector<float>();
}

NodeId add_input(Graph& graph, Text layer, const Triple& shape, int source, Text element,
                 const Triple& stored, const std::optional<Floats>& mean, float scale, bool random_crop,
                 bool random_mirror, bool follows_view, bool alternate_mirror, Text edge,
                 std::int64_t padding, std::int64_t cutout, float brightness, float contrast,
                 const std::optional<Floats>& channel_means, const std::optional<Floats>& channel_deviations,
                 float colour_noise, const std::optional<Floats>& colour_axes) {
  Input op{source,
           choice<Element>(element, {{"uint8", Element::uint8}, {"float32", Element::float32}}),
           narrow<Shape>(stored, layer),
           flat(mean),
           scale,
           random_crop,
           random_mirror,
           follows_view,
           alternate_mirror,
           choice<Edge>(edge, {{"none", Edge::none}, {"reflect", Edge::reflect}, {"zeros", Edge::zeros}}),
           narrow(padding, layer),
           narrow(cutout, layer),
           brightness,
           contrast,
           flat(channel_means),
           flat(channel_deviations),
           colour_noise,
           flat(colour_axes)};
  return graph.add_node({layer, std::move(op), {}, narrow<Shape>(shape, layer)});
}

NodeId add_conv(Graph& graph, Text layer, NodeId input, const Triple& shape, ParamId weights, const Triple& y,
                const Triple& x, int groups, bool local, float gradient_scale) {
  const Conv op{weights, narrow<Window>(y, layer), narrow<Window>(x, layer), groups, local, gradient_scale};
  return graph.add_node({layer, op, {input}, narrow<Shape>(shape, layer)});
}

NodeId add_neuron(Graph& graph, Text layer, NodeId input, Text function, float a, float b) {
  const auto chosen = choice<Function>(function, {{"logistic", Function::logistic},
                                                  {"relu", Function::relu},
                                                  {"brelu", Function::brelu},
                                                  {"softrelu", Function::softrelu},
                                                  {"abs", Function::abs},
                                                  {"square", Function::square},
                                                  {"sqrt", Function::sqrt},
                                                  {"tanh", Function::tanh},
                                                  {"linear", Function::linear},
                                                  {"lab", Function::lab},
                                                  {"gelu", Function::gelu},
                                                  {"silu", Function::silu},
                                                  {"log", Function::log},
                                                  {"drelu", Function::drelu}});
  return add_like_input(graph, layer, Neuron{chosen, a, b}, {input});
}

NodeId add_pool(Graph& graph, Text layer, NodeId input, const Triple& shape, Text pooling, const Triple& y,
                const Triple& x) {
  const Pool op{choice<Pooling>(pooling, {{"max", Pooling::max},
                                          {"average", Pooling::average},
                                          {"maxabs", Pooling::maxabs},
                                          {"sum", Pooling::sum}}),
                narrow<Window>(y, layer), narrow<Window>(x, layer)};
  return graph.add_node({layer, op, {input}, narrow<Shape>(shape, layer)});
}

NodeId add_norm(Graph& graph, Text layer, const std::vector<NodeId>& inputs, Text neighbours,
                std::int64_t size, float scale, float power, float offset) {
  const auto chosen = choice<Neighbours>(neighbours, {{"pixels", Neighbours::pixels},
                                                      {"channels", Neighbours::channels},
                                                      {"channel_blocks", Neighbours::channel_blocks}});
  return add_like_input(graph, layer, Norm{chosen, narrow(size, layer), scale, power, offset}, inputs);
}

NodeId add_batch_norm(Graph& graph, Text layer, NodeId input, ParamId mean, ParamId variance,
                      std::optional<ParamId> scale, std::optional<ParamId> bias, float epsilon, float keep) {
  return add_like_input(graph, layer, BatchNorm{mean, variance, scale, bias, epsilon, keep}, {input});
}

NodeId add_remap(Graph& graph, Text layer, NodeId input, const Floats& channels, const Floats& y,
                 const Floats& x) {
  const Shape from = shape_of(graph, input);
  Remap op{sparse(channels, from.channels, layer), sparse(y, from.height, layer),
           sparse(x, from.width, layer)};
  const auto shape = narrow<Shape>({channels.shape(0), y.shape(0), x.shape(0)}, layer);
  return graph.add_node({layer, std::move(op), {input}, shape});
}

NodeId add_concat(Graph& graph, Text layer, const std::vector<NodeId>& inputs, const Triple& shape) {
  return graph.add_node({layer, Concat{}, inputs, narrow<Shape>(shape, layer)});
}

NodeId add_slice(Graph& graph, Text layer, NodeId input, const Triple& shape, std::int64_t first) {
  return graph.add_node({layer, Slice{narrow(first, layer)}, {input}, narrow<Shape>(shape, layer)});
}

NodeId add_zoom(Graph& graph, Text layer, NodeId input, const Triple& shape, float max_scale,
                std::uint32_t stream) {
  return graph.add_node({layer, Zoom{max_scale, stream}, {input}, narrow<Shape>(shape, layer)});
}

NodeId add_logistic_cost(Graph& graph, Text layer, NodeId labels, NodeId probabilities, float coefficient,
                         float smoothing, std::int64_t top_k) {
  const LogisticCost op{coefficient, smoothing, narrow(top_k, layer)};
  return graph.add_node({layer, op, {labels, probabilities}, {top_k > 0 ? 3 : 2}});
}

NodeId add_cross_entropy_cost(Graph& graph, Text layer, NodeId targets, NodeId predictions,
                              float coefficient) {
  return graph.add_node({layer, CrossEntropyCost{coefficient}, {targets, predictions}, {2}});
}

NodeId add_binary_cost(Graph& graph, Text layer, NodeId targets, NodeId predictions, float coefficient,
                       float positive_weight, bool counts) {
  const int values = counts ? narrow(2 + 3LL * shape_of(graph, predictions).size(), layer) : 3;
  return graph.add_node(
      {layer, BinaryCost{coefficient, positive_weight, counts}, {targets, predictions}, {values}});
}

}  // namespace

void bind_graph(py::module_& module) {
  py::class_<Graph>(module, "Graph")
      .def(py::init<>())
      .def("param", &add_param, "name"_a, py::kw_only(), "positions"_a = 1, "channels"_a, "taps"_a = 1,
           "filters"_a = 1, "trainable"_a, "optimiser"_a = "momentum", "rounds"_a = 3, "period"_a = 1,
           "averaged"_a = false, "spread"_a = std::pair(0.0F, 0.0F), "ball"_a = 0.0F,
           "ball_by_position"_a = false)
      .def(
          "shape",
          [](const Graph& graph, NodeId node) {
            const Shape shape = shape_of(graph, node);
            return Triple(shape.channels, shape.height, shape.width);
          },
          "node"_a)
      .def("input", &add_input, "layer"_a, "shape"_a, py::kw_only(), "source"_a, "element"_a, "stored"_a,
           "mean"_a = py::none(), "scale"_a = 1.0F, "random_crop"_a = false, "random_mirror"_a = false,
           "follows_view"_a = false, "alternate_mirror"_a = false, "edge"_a = "none", "padding"_a = 0,
           "cutout"_a = 0, "brightness"_a = 0.0F, "contrast"_a = 0.0F, "channel_means"_a = py::none(),
           "channel_deviations"_a = py::none(), "colour_noise"_a = 0.0F, "colour_axes"_a = py::none())
      .def("conv", &add_conv, "layer"_a, "input"_a, "shape"_a, py::kw_only(), "weights"_a, "y"_a, "x"_a,
           "groups"_a = 1, "local"_a = false, "gradient_scale"_a = 1.0F)
      .def(
          "bias",
          [](Graph& graph, Text layer, NodeId input, ParamId biases) {
            return add_like_input(graph, layer, Bias{biases}, {input});
          },
          "layer"_a, "input"_a, py::kw_only(), "biases"_a)
      .def("neuron", &add_neuron, "layer"_a, "input"_a, py::kw_only(), "function"_a, "a"_a = 0.0F,
           "b"_a = 0.0F)
      .def(
          "dropout",
          [](Graph& graph, Text layer, NodeId input, float probability, std::uint32_t stream) {
            return add_like_input(graph, layer, Dropout{probability, stream}, {input});
          },
          "layer"_a, "input"_a, py::kw_only(), "probability"_a, "stream"_a)
      .def("pool", &add_pool, "layer"_a, "input"_a, "shape"_a, py::kw_only(), "pooling"_a, "y"_a, "x"_a)
      .def("norm", &add_norm, "layer"_a, "inputs"_a, py::kw_only(), "neighbours"_a, "size"_a, "scale"_a,
           "power"_a, "offset"_a = 1.0F)
      .def("batch_norm", &add_batch_norm, "layer"_a, "input"_a, py::kw_only(), "mean"_a, "variance"_a,
           "scale"_a = py::none(), "bias"_a = py::none(), "epsilon"_a, "keep"_a)
      .def("remap", &add_remap, "layer"_a, "input"_a, py::kw_only(), "channels"_a, "y"_a, "x"_a)
      .def(
          "reshape",
          [](Graph& graph, Text layer, NodeId input, const Triple& shape) {
            return graph.add_node({layer, Reshape{}, {input}, narrow<Shape>(shape, layer)});
          },
          "layer"_a, "input"_a, "shape"_a)
      .def("concat", &add_concat, "layer"_a, "inputs"_a, "shape"_a)
      .def("slice", &add_slice, "layer"_a, "input"_a, "shape"_a, py::kw_only(), "first"_a)
      .def("zoom", &add_zoom, "layer"_a, "input"_a, "shape"_a, py::kw_only(), "max_scale"_a, "stream"_a)
      .def(
          "sum",
          [](Graph& graph, Text layer, const std::vector<NodeId>& inputs, std::vector<float> coefficients) {
            return add_like_input(graph, layer, Sum{std::move(coefficients)}, inputs);
          },
          "layer"_a, "inputs"_a, py::kw_only(), "coefficients"_a)
      .def(
          "maximum",
          [](Graph& graph, Text layer, const std::vector<NodeId>& inputs) {
            return add_like_input(graph, layer, Maximum{}, inputs);
          },
          "layer"_a, "inputs"_a)
      .def(
          "softmax",
          [](Graph& graph, Text layer, NodeId input) {
            return add_like_input(graph, layer, Softmax{}, {input});
          },
          "layer"_a, "input"_a)
      .def("logistic_cost", &add_logistic_cost, "layer"_a, "labels"_a, "probabilities"_a, py::kw_only(),
           "coefficient"_a, "smoothing"_a = 0.0F, "top_k"_a = 0)
      .def("cross_entropy_cost", &add_cross_entropy_cost, "layer"_a, "targets"_a, "predictions"_a,
           py::kw_only(), "coefficient"_a)
      .def("binary_cost", &add_binary_cost, "layer"_a, "targets"_a, "predictions"_a, py::kw_only(),
           "coefficient"_a, "positive_weight"_a = 1.0F, "counts"_a = false)
      .def(
          "square_cost",
          [](Graph& graph, Text layer, NodeId input, float coefficient) {
            return graph.add_node({layer, SquareCost{coefficient}, {input}, {1, 1, 1}});
          },
          "layer"_a, "input"_a, py::kw_only(), "coefficient"_a);
}
