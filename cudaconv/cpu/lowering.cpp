#include "cudaconv/cpu/lowering.h"

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <map>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "cudaconv/cpu/batch_norm.h"
#include "cudaconv/cpu/conv.h"
#include "cudaconv/cpu/costs.h"
#include "cudaconv/cpu/group_norm.h"
#include "cudaconv/cpu/input.h"
#include "cudaconv/cpu/moves.h"
#include "cudaconv/cpu/rank_sums.h"
#include "cudaconv/cpu/update.h"
#include "cudaconv/ir/neurons.cuh"

namespace cudaconv::cpu {
namespace {

Values values(const float* data, Index count) { return {data, static_cast<std::size_t>(count)}; }

// Adds the products of two inputs, by channel, to `sums`. The workspace needs a float for each channel.
void add_up_products(const Frame& f, Index i, const Shape& shape, float* sums) {
  std::fill_n(f.workspace, shape.channels, 0.0F);
  f.kernels.add_up_products({f.in[0][i], f.workspace}, {f.in[1][i], f.workspace}, sums, shape.pixels(),
                            shape.channels);
}

class Lowering {
 public:
  Lowering(const Graph& graph, const Goal& goal, int minibatch, int threads, bool with_ranks)
      : graph_(graph),
        schedule_(schedule(graph, goal)),
        mode_(goal.mode),
        minibatch_(minibatch),
        threads_(threads),
        sums_(graph.params().size()) {
    program_.row_width = schedule_.row_width;
    place_sums();
    std::vector<GradientSums> totals = with_ranks ? place_totals() : std::vector<GradientSums>{};
    program_.sum_floats = program_.param_floats;
    for_each<Gradient<Conv>>([&](const auto& gradient) { transpose_weights(gradient.op); });
    for (const Step& step : schedule_.steps) {
      enter(step);
      tensors_.push_back(std::visit([this](const auto& op) { return lower(op); }, step.op));
    }
    if (mode_ != Mode::test) update(std::move(totals));
  }

  Program take() { return std::move(program_); }

 private:
  void enter(const Step& step) {
    step_ = &step;
    shape_ = step.shape;
    in_ = step.inputs.empty() ? shape_ : schedule_.steps[step.inputs.back()].shape;
  }

  template <class Kind, class F>
  void for_each(const F& visit) {
    for (const Step& step : schedule_.steps) {
      enter(step);
      if (const auto* op = std::get_if<Kind>(&step.op)) visit(*op);
    }
  }

  [[nodiscard]] TensorId input(int number = 0) const { return tensors_[step_->inputs[number]]; }
  [[nodiscard]] std::vector<TensorId> inputs() const {
    std::vector<TensorId> all = step_->inputs;
    for (TensorId& id : all) id = tensors_[id];
    return all;
  }
  [[nodiscard]] Convolution convolution() const { return {graph_, step_->node, minibatch_, threads_}; }

  Index reserve(Index floats) { return std::exchange(program_.param_floats, program_.param_floats + floats); }

  void place_sums() {
    for (const Step& step : schedule_.steps) {
      if (!is_param_gradient(step.op)) continue;
      const Op& op = graph_.node(step.node).op;
      for (const ParamId id : params_of(op)) {
        const Index copies = is_any_of<Conv>(op) && is_large(graph_.param(id)) ? 1 : threads_;
        if (graph_.param(id).trainable) sums_[id].copies = std::max(sums_[id].copies, copies);
      }
    }
    for (ParamId id = 0; std::cmp_less(id, sums_.size()); ++id) {
      sums_[id].stride = round_up(graph_.param(id).size(), kSlack) + kSlack;
      sums_[id].offset = reserve(sums_[id].copies * sums_[id].stride);
    }
  }

  // Over the ranks.
  std::vector<GradientSums> place_totals() {
    std::vector<GradientSums> totals = sums_;
    for (GradientSums& total : totals) {
      total.copies = std::min<Index>(total.copies, 1);
      total.offset = reserve(total.copies * total.stride);
    }
    return totals;
  }

  void transpose_weights(const Conv& op) {
    if (!convolution().needs_transposed_weights()) return;
    add(convolution().transpose_weights(transposed_[step_->node] = reserve(sums_[op.weights].stride)));
  }

  void update(std::vector<GradientSums> totals) {
    if (!totals.empty()) {
      std::ranges::move(rank_sum_works(graph_, sums_, totals), std::back_inserter(program_.works));
      sums_ = std::move(totals);
    }
    for (ParamId id = 0; std::cmp_less(id, sums_.size()); ++id) {
      if (!graph_.param(id).trainable) continue;
      program_.works.push_back(update_work(graph_, id, sums_[id], reserve(update_floats(graph_.param(id)))));
      program_.works.back().layer = graph_.layer_of(id);
    }
  }

  // Returns the tensor that it writes, if it has an `output`.
  TensorId add(Work work, const std::optional<Shape>& output = {}) {
    work.layer = graph_.node(step_->node).layer;
    if (output) {
      work.writes = static_cast<TensorId>(program_.strides.size());
      program_.strides.push_back(padded_size(*output));
    }
    return program_.works.emplace_back(std::move(work)).writes;
  }

  // Both yield the step's tensor by kernel(frame, case), which finds the step's inputs in Frame::in. The
  // second may overwrite the first of those.
  template <class Kernel>
  TensorId by_case(Kernel kernel, Index workspace = 0) {
    return add(with_workspace(workspace, per_case(op_name(step_->op), inputs(), std::move(kernel))), shape_);
  }
  template <class Kernel>
  TensorId in_place(Kernel kernel, Index workspace = 0) {
    const TensorId result = by_case(std::move(kernel), workspace);
    program_.works.back().in_place = true;
    return result;
  }

  TensorId lower(const Input& op) {
    return by_case([op, shape = shape_](const Frame& f, Index i) {
      read_input(op, shape, f.minibatch, f.first + i, f.out[i]);
    });
  }

  TensorId lower(const Return& op) {
    return add(per_case(
        "return", inputs(), [op, shape = shape_, width = schedule_.row_width](const Frame& f, Index i) {
          float* to = f.minibatch.results + (f.minibatch.first_row + f.first + i) * width + op.column;
          transpose(f.in[0][i], shape.pixels(), shape.channels, to);
        }));
  }

  TensorId lower(const Conv& /*op*/) { return add(convolution().forward(input()), shape_); }
  TensorId lower(const Gradient<Conv>& /*op*/) {
    return add(convolution().input_gradient(input(), transposed_[step_->node]), shape_);
  }
  TensorId lower(const ParamGradient<Conv>& of) {
    return add(convolution().weight_gradient(input(1), input(0), sums_[of.op.weights]));
  }

  TensorId lower(const Bias& op) {
    const Index columns = graph_.param(op.biases).size();
    return in_place([=, offset = graph_.param_offset(op.biases), rows = shape_.size() / columns](
                        const Frame& f, Index i) {
      f.kernels.add_to_rows(f.in[0][i], f.weights(offset), f.out[i], rows, columns);
    });
  }
  TensorId lower(const ParamGradient<Bias>& of) {
    const Index columns = graph_.param(of.op.biases).size();
    const auto kernel = [=, sums = sums_[of.op.biases], rows = in_.size() / columns](const Frame& f,
                                                                                     Index i) {
      f.kernels.add_up_rows(f.in[0][i], sums.of(f, f.task), rows, columns);
    };
    return add(per_case("bias_gradient", inputs(), kernel));
  }

  TensorId lower(const Scale& op) {
    return in_place([offset = graph_.param_offset(op.scales), shape = shape_](const Frame& f, Index i) {
      f.kernels.multiply_rows(f.in[0][i], f.weights(offset), f.out[i], shape.pixels(), shape.channels);
    });
  }
  TensorId lower(const ParamGradient<Scale>& of) {
    const auto kernel = [sums = sums_[of.op.scales], shape = in_](const Frame& f, Index i) {
      add_up_products(f, i, shape, sums.of(f, f.task));
    };
    return add(with_workspace(in_.channels + kSlack, per_case("scale_gradient", inputs(), kernel)));
  }

  TensorId lower(const GroupNorm& op) { return add(group_norm(op, shape_, input()), shape_); }
  TensorId lower(const Gradient<GroupNorm>& of) {
    return add(group_norm_gradient(of.op, shape_, input(0), input(1)), shape_);
  }

  TensorId lower(const BatchNorm& op) {
    const Index kept = reserve(BatchNormWorks::kept_floats(shape_));
    const BatchNormWorks& works = norms_.try_emplace(step_->node, graph_, op, shape_, kept).first->second;
    if (!op.frozen) add(works.statistics(add(works.case_moments(input()), works.sums_shape())));
    return add(works.normalise(input()), shape_);
  }
  TensorId lower(const ParamGradient<BatchNorm>& of) {
    const BatchNormWorks& works = norms_.at(step_->node);
    const auto sums_of = [this](std::optional<ParamId> param) {
      return param && graph_.param(*param).trainable ? std::optional(sums_[*param]) : std::nullopt;
    };
    const TensorId sums = add(works.case_gradient_sums(input(0), input(1)), works.sums_shape());
    return add(works.gradient_means(sums, sums_of(of.op.scale), sums_of(of.op.bias)));
  }
  TensorId lower(const Gradient<BatchNorm>& /*op*/) {
    return add(norms_.at(step_->node).input_gradient(inputs()), shape_);
  }

  TensorId lower(const Neuron& op) {
    return in_place([op, size = shape_.size()](const Frame& f, Index i) {
      f.kernels.neuron(op, f.in[0][i], f.out[i], size);
    });
  }
  TensorId lower(const Gradient<Neuron>& of) {
    return in_place([of, size = shape_.size()](const Frame& f, Index i) {
      f.kernels.neuron_gradient(of.op, f.in[0][i], f.in[1][i], f.out[i], size);
    });
  }

  TensorId lower(const Dropout& op) {
    return in_place([op, shape = shape_](const Frame& f, Index i) {
      const nvmatrix::RandomSequence random(f.minibatch.pass.seed, f.minibatch.step, op.stream,
                                            static_cast<unsigned>(f.minibatch.first_item + f.first + i));
      if (!op.whole_cases) {
        f.kernels.dropout(random, op.probability, shape, f.in[0][i], f.out[i]);
      } else if (random.uniform(0) < op.probability) {
        std::fill_n(f.out[i], shape.size(), 0.0F);
      } else if (f.in[0][i] != f.out[i]) {
        std::copy_n(f.in[0][i], shape.size(), f.out[i]);
      }
    });
  }

  TensorId lower(const Pool& op) {
    return by_case([shapes = PoolShapes{op, in_, shape_}](const Frame& f, Index i) {
      f.kernels.pool(shapes, f.in[0][i], f.out[i]);
    });
  }
  TensorId lower(const Gradient<Pool>& of) {
    const PoolShapes shapes{of.op, shape_, in_};
    if (!of.op.picks()) {
      return by_case([shapes](const Frame& f, Index i) {
        f.kernels.pool_gradient(shapes, nullptr, nullptr, f.in[0][i], f.out[i]);
      });
    }
    const auto kernel = [shapes](const Frame& f, Index i) {
      f.kernels.pool_gradient(shapes, f.in[0][i], f.in[1][i], f.in[2][i], f.out[i]);
    };
    Work work = per_case("pool_gradient", {input(1), input(2), input(0)}, kernel);
    work.in_place = !of.op.one_winner;
    return add(std::move(work), shape_);
  }

  TensorId lower(const Norm& op) {
    const auto kernel = [op, shape = shape_](const Frame& f, Index i) {
      f.kernels.norm({op, shape, f.in[0][i], f.in.back()[i], f.workspace}, f.out[i]);
    };
    return in_place(kernel, norm_workspace(shape_));
  }
  TensorId lower(const Gradient<Norm>& of) {
    const auto kernel = [of, shape = shape_](const Frame& f, Index i) {
      f.kernels.norm_gradient({of.op, shape, f.in[1][i], f.in.back()[i], f.workspace}, of.input == 0,
                              std::cmp_equal(of.input + 2, f.in.size()), f.in[0][i], f.out[i]);
    };
    return in_place(kernel, norm_workspace(shape_));
  }

  TensorId lower(const Remap& op) {
    return by_case(
        [op, in = in_](const Frame& f, Index i) { remap(op, in, f.in[0][i], f.out[i], f.workspace); },
        remap_workspace(op, in_));
  }

  TensorId lower(const Reshape& /*op*/) {
    const auto is_flat = [](const Shape& shape) { return shape.channels == 1 || shape.pixels() == 1; };
    if (in_.channels == shape_.channels || (is_flat(in_) && is_flat(shape_))) return input();
    const auto kernel = [from = in_, to = shape_](const Frame& f, Index i) {
      transpose(f.in[0][i], from.pixels(), from.channels, f.workspace);
      transpose(f.workspace, to.channels, to.pixels(), f.out[i]);
    };
    return in_place(kernel, in_.size());
  }

  TensorId lower(const Concat& /*op*/) {
    std::vector<int> counts = step_->inputs;
    for (int& count : counts) count = schedule_.steps[count].shape.channels;
    return by_case([counts, shape = shape_](const Frame& f, Index i) {
      float* to = f.out[i];
      for (std::size_t k = 0; k < counts.size(); to += counts[k++]) {
        copy_channels(shape.pixels(), counts[k], f.in[k][i], counts[k], to, shape.channels);
      }
    });
  }

  TensorId lower(const Slice& op) {
    return by_case([op, in = in_, shape = shape_](const Frame& f, Index i) {
      if (shape.channels > in.channels) std::fill_n(f.out[i], shape.size(), 0.0F);
      copy_channels(in.pixels(), std::min(in.channels, shape.channels), f.in[0][i] + std::max(op.first, 0),
                    in.channels, f.out[i] + std::max(-op.first, 0), shape.channels);
    });
  }

  TensorId lower(const ChannelShuffle& op) {
    return by_case([op, size = shape_.size(), channels = shape_.channels](const Frame& f, Index i) {
      for (Index pixel = 0; pixel < size; pixel += channels) {
        transpose(f.in[0][i] + pixel, op.groups, channels / op.groups, f.out[i] + pixel);
      }
    });
  }

  TensorId lower(const Zoom& op) {
    return by_case([op, side = in_.width, shape = shape_, mode = mode_](const Frame& f, Index i) {
      const nvmatrix::RandomSequence draws(f.minibatch.pass.seed, f.minibatch.step, op.stream, 0);
      zoom(mode == Mode::test ? test_framing(side, shape.width, op.max_scale)
                              : random_framing(side, shape.width, op.max_scale, draws),
           shape, f.in[0][i], f.out[i]);
    });
  }

  TensorId lower(const Sum& op) {
    if (op.coefficients.size() == 1) {
      return op.coefficients[0] == 1 ? input() : lower(Neuron{Function::linear, op.coefficients[0]});
    }
    return in_place([factors = op.coefficients, size = shape_.size()](const Frame& f, Index i) {
      f.kernels.blend(factors[0], f.in[0][i], factors[1], f.in[1][i], f.out[i], size);
      for (std::size_t k = 2; k < factors.size(); ++k) {
        f.kernels.blend(1, f.out[i], factors[k], f.in[k][i], f.out[i], size);
      }
    });
  }

  TensorId lower(const Maximum& /*op*/) {
    return in_place([size = shape_.size()](const Frame& f, Index i) {
      f.kernels.maximum(f.in[0][i], f.in.back()[i], f.out[i], size);
      for (std::size_t k = 1; k + 1 < f.in.size(); ++k)
        f.kernels.maximum(f.out[i], f.in[k][i], f.out[i], size);
    });
  }
  TensorId lower(const Gradient<Maximum>& /*op*/) {
    return in_place([size = shape_.size()](const Frame& f, Index i) {
      f.kernels.where_equal(f.in[0][i], f.in[1][i], f.in[2][i], f.out[i], size);
    });
  }

  TensorId lower(const Gate& /*op*/) {
    return in_place([shape = shape_, alike = in_ == shape_](const Frame& f, Index i) {
      if (alike) {
        f.kernels.multiply(f.in[0][i], f.in[1][i], f.out[i], shape.size());
      } else {
        f.kernels.multiply_rows(f.in[0][i], f.in[1][i], f.out[i], shape.pixels(), shape.channels);
      }
    });
  }
  TensorId lower(const Gradient<Gate>& /*op*/) {
    const auto kernel = [shape = in_](const Frame& f, Index i) {
      std::fill_n(f.out[i], shape.channels, 0.0F);
      add_up_products(f, i, shape, f.out[i]);
    };
    return by_case(kernel, in_.channels + kSlack);
  }

  TensorId lower(const Softmax& /*op*/) {
    return in_place(
        [size = in_.size()](const Frame& f, Index i) { softmax(values(f.in[0][i], size), f.out[i]); });
  }
  TensorId lower(const Gradient<Softmax>& /*op*/) {
    return in_place([size = in_.size()](const Frame& f, Index i) {
      softmax_gradient(values(f.in[0][i], size), f.in[1][i], f.out[i]);
    });
  }

  TensorId lower(const CostWithTargets auto& op) {
    return by_case(
        [op, in = in_](const Frame& f, Index i) { cost_values(op, in, f.in[0][i], f.in[1][i], f.out[i]); });
  }
  template <CostWithTargets Cost>
  TensorId lower(const Gradient<Cost>& of) {
    return by_case([of, size = in_.size()](const Frame& f, Index i) {
      cost_gradient(of.op, of.fused, f.in[0][i], values(f.in[1][i], size), f.out[i]);
    });
  }

  TensorId lower(const SquareCost& /*op*/) {
    return by_case([size = in_.size()](const Frame& f, Index i) {
      *f.out[i] = sum_of_squares(values(f.in[0][i], size));
    });
  }

  const Graph& graph_;
  Schedule schedule_;
  Mode mode_;
  int minibatch_;
  int threads_;
  std::vector<GradientSums> sums_;
  std::vector<TensorId> tensors_;  // of each step so far
  std::map<NodeId, Index> transposed_;
  std::map<NodeId, BatchNormWorks> norms_;
  const Step* step_ = nullptr;
  Shape shape_;  // of the step's tensor
  Shape in_;     // of its last input
  Program program_;
};

}  // namespace

Program lower(const Graph& graph, const Goal& goal, int minibatch, int threads, bool with_ranks) {
  return Lowering(graph, goal, minibatch, threads, with_ranks).take();
}

}  // namespace cudaconv::cpu
