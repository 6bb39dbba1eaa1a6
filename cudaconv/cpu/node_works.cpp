#include "cudaconv/cpu/node_works.h"

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "cudaconv/cpu/costs.h"
#include "cudaconv/cpu/input.h"
#include "cudaconv/cpu/moves.h"

namespace cudaconv::cpu {
namespace {

Work scale_work(std::string name, TensorId x, float factor, Index size) {
  return in_place(per_case(std::move(name), {x}, [=](const Frame& f, Index i) {
    if (factor == 1 && f.in[0].data == f.out.data) return;
    f.kernels.neuron({Function::linear, factor, 0}, f.in[0][i], f.out[i], size);
  }));
}

Work mask_work(std::string name, TensorId x, Dropout op, Shape shape) {
  return in_place(per_case(std::move(name), {x}, [=](const Frame& f, Index i) {
    const nvmatrix::RandomSequence random(f.minibatch.pass.seed, f.minibatch.step, op.stream,
                                          static_cast<unsigned>(f.minibatch.first_item + f.first + i));
    f.kernels.dropout(random, op.probability, shape, f.in[0][i], f.out[i]);
  }));
}

Work remap_work(std::string name, TensorId x, Remap op, Shape from) {
  const Index workspace = remap_workspace(op, from);
  return with_workspace(workspace,
                        per_case(std::move(name), {x}, [op = std::move(op), from](const Frame& f, Index i) {
                          remap(op, from, f.in[0][i], f.out[i], f.workspace);
                        }));
}

Work reshape_work(std::string name, TensorId x, Shape from, Shape to) {
  const auto is_flat = [](const Shape& shape) { return shape.channels == 1 || shape.pixels() == 1; };
  if (from.channels == to.channels || (is_flat(from) && is_flat(to))) {
    return scale_work(std::move(name), x, 1, from.size());
  }
  return with_workspace(from.size(), in_place(per_case(std::move(name), {x}, [=](const Frame& f, Index i) {
                          transpose(f.in[0][i], from.pixels(), from.channels, f.workspace);
                          transpose(f.workspace, to.channels, to.pixels(), f.out[i]);
                        })));
}

Work slice_work(std::string name, TensorId x, Shape from, int first, int count) {
  return per_case(std::move(name), {x}, [=](const Frame& f, Index i) {
    copy_channels(from.pixels(), count, f.in[0][i] + first, from.channels, f.out[i], count);
  });
}

Values values(const float* data, Index count) { return {data, static_cast<std::size_t>(count)}; }

class Visitor {
 public:
  explicit Visitor(const Site& site)
      : graph(site.graph),
        mode(site.mode),
        x(site.x),
        y(site.y),
        g(site.g),
        inputs(site.node.inputs),
        shape(site.node.shape),
        in(x.empty() ? shape : graph.node(site.node.inputs.back()).shape) {}

 protected:
  const Graph& graph;
  Mode mode;
  const std::vector<TensorId>& x;
  TensorId y;
  TensorId g;
  const std::vector<NodeId>& inputs;
  Shape shape;
  Shape in;  // of the last input

  [[nodiscard]] std::vector<int> input_channels() const {
    std::vector<int> counts;
    counts.reserve(inputs.size());
    for (const NodeId id : inputs) counts.push_back(graph.node(id).shape.channels);
    return counts;
  }
};

struct ForwardVisitor : Visitor {
  using Visitor::Visitor;

  Work operator()(const Input& op) const {
    return per_case("input", {}, [&op, shape = shape](const Frame& f, Index i) {
      read_input(op, shape, f.minibatch, f.first + i, f.out[i]);
    });
  }

  Work operator()(const Conv& /*op*/) const { throw std::logic_error("a Conv has Works of its own"); }

  Work operator()(const BatchNorm& /*op*/) const {
    throw std::logic_error("a BatchNorm has Works of its own");
  }

  Work operator()(const Bias& op) const {
    const Index offset = graph.param_offset(op.biases);
    const Index columns = graph.param(op.biases).size();
    const Index rows = shape.size() / columns;
    return in_place(per_case("bias", x, [=](const Frame& f, Index i) {
      f.kernels.add_to_rows(f.in[0][i], f.weights(offset), f.out[i], rows, columns);
    }));
  }

  Work operator()(const Neuron& op) const {
    return in_place(per_case("neuron", x, [op, size = shape.size()](const Frame& f, Index i) {
      f.kernels.neuron(op, f.in[0][i], f.out[i], size);
    }));
  }

  Work operator()(const Dropout& op) const {
    return mode == Mode::test ? scale_work("dropout", x[0], 1 - op.probability, shape.size())
                              : mask_work("dropout", x[0], op, shape);
  }

  Work operator()(const Pool& op) const {
    return per_case("pool", x, [shapes = PoolShapes{op, in, shape}](const Frame& f, Index i) {
      f.kernels.pool(shapes, f.in[0][i], f.out[i]);
    });
  }

  Work operator()(const Norm& op) const {
    return with_workspace(norm_workspace(shape),
                          in_place(per_case("norm", x, [op, shape = shape](const Frame& f, Index i) {
                            f.kernels.norm({op, shape, f.in[0][i], f.in.back()[i], f.workspace}, f.out[i]);
                          })));
  }

  Work operator()(const Remap& op) const { return remap_work("remap", x[0], op, in); }

  Work operator()(const Reshape& /*op*/) const { return reshape_work("reshape", x[0], in, shape); }

  Work operator()(const Concat& /*op*/) const {
    return per_case("concat", x, [counts = input_channels(), shape = shape](const Frame& f, Index i) {
      float* to = f.out[i];
      for (std::size_t k = 0; k < counts.size(); to += counts[k++]) {
        copy_channels(shape.pixels(), counts[k], f.in[k][i], counts[k], to, shape.channels);
      }
    });
  }

  Work operator()(const Slice& op) const { return slice_work("slice", x[0], in, op.first, shape.channels); }

  Work operator()(const Zoom& op) const {
    return per_case("zoom", x, [op, side = in.width, shape = shape, mode = mode](const Frame& f, Index i) {
      const nvmatrix::RandomSequence draws(f.minibatch.pass.seed, f.minibatch.step, op.stream, 0);
      zoom(mode == Mode::test ? test_framing(side, shape.width, op.max_scale)
                              : random_framing(side, shape.width, op.max_scale, draws),
           shape, f.in[0][i], f.out[i]);
    });
  }

  Work operator()(const Sum& op) const { return sum_work(x, op.coefficients, shape.size()); }

  Work operator()(const Maximum& /*op*/) const {
    return in_place(per_case("maximum", x, [size = shape.size()](const Frame& f, Index i) {
      f.kernels.maximum(f.in[0][i], f.in.back()[i], f.out[i], size);
      for (std::size_t k = 1; k + 1 < f.in.size(); ++k)
        f.kernels.maximum(f.out[i], f.in[k][i], f.out[i], size);
    }));
  }

  Work operator()(const Softmax& /*op*/) const {
    return in_place(per_case("softmax", x, [size = shape.size()](const Frame& f, Index i) {
      softmax(values(f.in[0][i], size), f.out[i]);
    }));
  }

  template <CostWithTargets Cost>
  Work operator()(const Cost& op) const {
    return per_case("cost", x, [op, in = in](const Frame& f, Index i) {
      cost_values(op, in, f.in[0][i], f.in[1][i], f.out[i]);
    });
  }

  Work operator()(const SquareCost& /*op*/) const {
    return per_case("square cost", x, [size = in.size()](const Frame& f, Index i) {
      *f.out[i] = sum_of_squares(values(f.in[0][i], size));
    });
  }
};

struct GradientVisitor : Visitor {
  GradientVisitor(const Site& site, const InputGradient& step) : Visitor(site), step(step) {}

  InputGradient step;

  Work operator()(const Input& /*op*/) const { throw std::logic_error("an Input has no inputs"); }

  Work operator()(const Conv& /*op*/) const { throw std::logic_error("a Conv has Works of its own"); }

  Work operator()(const BatchNorm& /*op*/) const {
    throw std::logic_error("a BatchNorm has Works of its own");
  }

  Work operator()(const Bias& /*op*/) const { return scale_work("pass gradient", g, 1, shape.size()); }

  Work operator()(const Neuron& op) const {
    if (op.function == Function::linear) return scale_work("neuron gradient", g, op.a, shape.size());
    const TensorId saved = slope_needs_input(op.function) ? x[0] : y;
    return in_place(
        per_case("neuron gradient", {g, saved}, [op, size = shape.size()](const Frame& f, Index i) {
          f.kernels.neuron_gradient(op, f.in[0][i], f.in[1][i], f.out[i], size);
        }));
  }

  Work operator()(const Dropout& op) const { return mask_work("dropout gradient", g, op, shape); }

  Work operator()(const Pool& op) const {
    const PoolShapes shapes{op, in, shape};
    if (op.pooling == Pooling::average || op.pooling == Pooling::sum) {
      return per_case("pool gradient", {g}, [shapes](const Frame& f, Index i) {
        f.kernels.pool_gradient(shapes, nullptr, nullptr, f.in[0][i], f.out[i]);
      });
    }
    return in_place(per_case("pool gradient", {x[0], y, g}, [shapes](const Frame& f, Index i) {
      f.kernels.pool_gradient(shapes, f.in[0][i], f.in[1][i], f.in[2][i], f.out[i]);
    }));
  }

  Work operator()(const Norm& op) const {
    const bool through_x = step.input == 0;
    const bool through_u = std::cmp_equal(step.input + 1, x.size());
    const auto run = [=, shape = shape](const Frame& f, Index i) {
      f.kernels.norm_gradient({op, shape, f.in[1][i], f.in[2][i], f.workspace}, through_x, through_u,
                              f.in[0][i], f.out[i]);
    };
    return with_workspace(norm_workspace(shape),
                          in_place(per_case("norm gradient", {g, x[0], x.back()}, run)));
  }

  Work operator()(const Remap& op) const {
    return remap_work(
        "remap gradient", g,
        {op.channels.transposed(in.channels), op.y.transposed(in.height), op.x.transposed(in.width)}, shape);
  }

  Work operator()(const Reshape& /*op*/) const { return reshape_work("reshape gradient", g, shape, in); }

  Work operator()(const Concat& /*op*/) const {
    const std::vector<int> counts = input_channels();
    const int first = std::accumulate(counts.begin(), counts.begin() + step.input, 0);
    return slice_work("concat gradient", g, shape, first, counts[step.input]);
  }

  Work operator()(const Slice& op) const {
    return per_case("slice gradient", {g}, [op, part = shape.channels, in = in](const Frame& f, Index i) {
      std::fill_n(f.out[i], in.size(), 0.0F);
      copy_channels(in.pixels(), part, f.in[0][i], part, f.out[i] + op.first, in.channels);
    });
  }

  Work operator()(const Zoom& /*op*/) const { throw std::logic_error("a Zoom passes no gradient"); }

  Work operator()(const Sum& op) const {
    return scale_work("sum gradient", g, op.coefficients[step.input], shape.size());
  }

  Work operator()(const Maximum& /*op*/) const {
    return in_place(
        per_case("maximum gradient", {g, x[step.input], y}, [size = shape.size()](const Frame& f, Index i) {
          f.kernels.where_equal(f.in[0][i], f.in[1][i], f.in[2][i], f.out[i], size);
        }));
  }

  Work operator()(const Softmax& /*op*/) const {
    return in_place(per_case("softmax gradient", {g, y}, [size = shape.size()](const Frame& f, Index i) {
      softmax_gradient(values(f.in[0][i], size), f.in[1][i], f.out[i]);
    }));
  }

  template <CostWithTargets Cost>
  Work operator()(const Cost& op) const {
    return per_case("cost gradient", x, [op, size = in.size(), fused = step.fused](const Frame& f, Index i) {
      cost_gradient(op, fused, f.in[0][i], values(f.in[1][i], size), f.out[i]);
    });
  }

  Work operator()(const SquareCost& op) const {
    return scale_work("square cost gradient", x[0], -2 * op.coefficient, in.size());
  }
};

}  // namespace

Work forward_work(const Site& site) { return std::visit(ForwardVisitor(site), site.node.op); }

Work gradient_work(const Site& site, const InputGradient& step) {
  return std::visit(GradientVisitor(site, step), site.node.op);
}

Work bias_gradient_work(const Site& site, GradientSums sums) {
  const Index columns = site.graph.param(std::get<Bias>(site.node.op).biases).size();
  const Index rows = site.node.shape.size() / columns;
  return per_case("bias gradient", {site.g}, [=](const Frame& f, Index i) {
    f.kernels.add_up_rows(f.in[0][i], sums.of(f, f.task), rows, columns);
  });
}

Work sum_work(std::vector<TensorId> terms, std::vector<float> coefficients, Index size) {
  if (terms.size() == 1) return scale_work("sum", terms[0], coefficients[0], size);
  return in_place(
      per_case("sum", std::move(terms), [factors = std::move(coefficients), size](const Frame& f, Index i) {
        f.kernels.blend(factors[0], f.in[0][i], factors[1], f.in[1][i], f.out[i], size);
        for (std::size_t k = 2; k < factors.size(); ++k) {
          f.kernels.blend(1, f.out[i], factors[k], f.in[k][i], f.out[i], size);
        }
      }));
}

}  // namespace cudaconv::cpu
