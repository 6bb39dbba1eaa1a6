// cudaconv/ir/graph.h and ops.h. An op's name and keyword arguments are those of its declaration.
#include "cudaconv/ir/graph.h"

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <climits>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <variant>

#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "cudaconv/ir/neurons.cuh"
#include "nvmatrix/text.h"
#include "pyext/bindings.h"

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

// A dense matrix of outputs by inputs.
AxisMap sparse(const Floats& dense, Text layer) {
  if (dense.ndim() != 2 || dense.size() > INT_MAX) {
    throw std::invalid_argument(nvmatrix::concat("layer '", layer, "': a map must be a matrix"));
  }
  const auto weights = dense.unchecked<2>();
  AxisMap map{{0}, {}, {}, narrow(weights.shape(1), layer)};
  for (py::ssize_t output = 0; output < weights.shape(0); ++output) {
    for (int input = 0; input < map.inputs; ++input) {
      if (weights(output, input) == 0) continue;
      map.index.push_back(input);
      map.weight.push_back(weights(output, input));
    }
    map.first.push_back(static_cast<int>(map.index.size()));
  }
  return map;
}

template <class Field>
Field converted(const py::handle& value, Text layer) {
  if constexpr (std::is_enum_v<Field>) {
    return named<Field>(value.cast<std::string>());
  } else if constexpr (std::is_same_v<Field, int>) {
    return narrow(value.cast<std::int64_t>(), layer);
  } else if constexpr (std::is_same_v<Field, Shape> || std::is_same_v<Field, Window>) {
    return narrow<Field>(value.cast<Triple>(), layer);
  } else if constexpr (std::is_same_v<Field, AxisMap>) {
    return sparse(value.cast<Floats>(), layer);
  } else if constexpr (std::is_same_v<Field, std::vector<float>>) {
    const auto values = value.cast<Floats>();
    return Field(values.data(), values.data() + values.size());
  } else {
    return value.cast<Field>();
  }
}

// A field that is not given, or is None, keeps its default.
template <std::size_t kNumber = 0>
Op make_op(Text name, Text layer, const py::dict& given) {
  if constexpr (kNumber == std::variant_size_v<Op>) {
    throw std::invalid_argument("there is no op '" + name + "'");
  } else {
    std::variant_alternative_t<kNumber, Op> op;
    if (snake_case(name_of(op)) != name) return make_op<kNumber + 1>(name, layer, given);
    for_each_field(op, [&]<class Field>(std::string_view key, Field& field) {
      const py::object value = given.attr("pop")(key, py::none());
      if (!value.is_none()) field = converted<Field>(value, layer);
    });
    if (!given.empty()) throw py::type_error("the op '" + name + "' has no " + std::string(py::str(given)));
    return op;
  }
}

NodeId add_node(Graph& graph, Text op, Text layer, std::vector<NodeId> inputs, const Triple& shape,
                const py::kwargs& fields) {
  return graph.add_node({layer, make_op(op, layer, fields), std::move(inputs), narrow<Shape>(shape, layer)});
}

ParamId add_param(Graph& graph, Text name, std::int64_t positions, std::int64_t channels, std::int64_t taps,
                  std::int64_t filters, bool trainable, Text optimiser, int rounds, int period, bool averaged,
                  const std::pair<float, float>& spread, float ball, bool ball_by_position, float clip) {
  const Learning learning{named<Optimiser>(optimiser),
                          rounds,
                          period,
                          averaged,
                          {spread.first, spread.second, ball, ball_by_position},
                          clip};
  return graph.add_param({name, narrow(positions, name), narrow(channels, name), narrow(taps, name),
                          narrow(filters, name), trainable, learning});
}

}  // namespace

void bind_graph(py::module_& module) {
  py::class_<Graph>(module, "Graph")
      .def(py::init<>())
      .def("param", &add_param, "name"_a, py::kw_only(), "positions"_a = 1, "channels"_a, "taps"_a = 1,
           "filters"_a = 1, "trainable"_a, "optimiser"_a = "momentum", "rounds"_a = 3, "period"_a = 1,
           "averaged"_a = false, "spread"_a = std::pair(0.0F, 0.0F), "ball"_a = 0.0F,
           "ball_by_position"_a = false, "clip"_a = 0.0F)
      .def("add", &add_node, "op"_a, "layer"_a, "inputs"_a, "shape"_a, py::pos_only())
      .def("add_variant", &Graph::add_variant, "variant"_a);
}
