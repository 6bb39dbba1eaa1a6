#include "cudaconv/cpu/epilogue.h"

#include <cmath>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "cudaconv/ir/neurons.cuh"

namespace cudaconv::cpu {
namespace {

// One channel's map so far.
class Folded {
 public:
  Folded(const Graph& graph, const Frame& frame, Index channel)
      : graph_(graph), frame_(frame), channel_(channel) {}

  void then(const Operation& op, bool may_centre) {
    if (const auto* bias = std::get_if<Bias>(&op)) shift += number(bias->biases);
    if (const auto* scale = std::get_if<Scale>(&op)) times(number(scale->scales));
    if (const auto* sum = std::get_if<Sum>(&op)) times(sum->coefficients[0]);
    if (const auto* gradient = std::get_if<Gradient<BatchNorm>>(&op)) times(factor_of(gradient->op));
    if (const auto* linear = std::get_if<Neuron>(&op)) {
      times(linear->a);
      shift += linear->b;
    }
    if (const auto* norm = std::get_if<BatchNorm>(&op)) {
      centre = may_centre ? number(norm->mean) : centre;
      shift -= may_centre ? 0 : number(norm->mean);
      times(factor_of(*norm));
      shift += norm->bias ? number(*norm->bias) : 0;
    }
  }

  double centre = 0;
  double factor = 1;
  double shift = 0;

 private:
  [[nodiscard]] double number(ParamId param) const {
    return frame_.weights(graph_.param_offset(param))[channel_];
  }
  [[nodiscard]] double factor_of(const BatchNorm& norm) const {
    return (norm.scale ? number(*norm.scale) : 1) / std::sqrt(number(norm.variance) + norm.epsilon);
  }
  void times(double more) {
    factor *= more;
    shift *= more;
  }

  const Graph& graph_;
  const Frame& frame_;
  Index channel_;
};

}  // namespace

Work fold(const Graph& graph, std::vector<Operation> ops, Affine affine, bool centred) {
  Work work{"fold", {}, [&graph, ops = std::move(ops), affine, centred](const Frame& frame) {
              for (Index c = 0; c < affine.channels; ++c) {
                Folded folded(graph, frame, c);
                for (const Operation& op : ops) folded.then(op, centred && &op == ops.data());
                affine.centres(frame)[c] = static_cast<float>(folded.centre);
                affine.factors(frame)[c] = static_cast<float>(folded.factor);
                affine.shifts(frame)[c] = static_cast<float>(folded.shift);
              }
            }};
  work.tasks = 1;
  return work;
}

std::vector<TensorId> Epilogue::reads(TensorId x) const {
  return addend == kNoTensor ? std::vector{x} : std::vector{x, addend};
}

Finish Epilogue::finish(const Frame& frame) const {
  Finish result;
  if (affine) result = {affine->factors(frame), affine->shifts(frame)};
  if (addend != kNoTensor) result.addend = frame.in[1].data;
  if (!neuron) return result;
  const bool is_relu = neuron->function == Function::relu;
  result.clamps = is_relu || (neuron->function == Function::brelu && neuron->a >= 0);
  result.ceiling = is_relu ? std::numeric_limits<float>::infinity() : neuron->a;
  result.neuron = result.clamps ? nullptr : &*neuron;
  return result;
}

Work finish_alone(std::string name, TensorId x, const Shape& shape, const Affine& affine,
                  const Epilogue& epilogue) {
  const auto kernel = [=](const Frame& f, Index i) {
    f.kernels.finish_rows({f.in[0][i], affine.centres(f)}, epilogue.finish(f).from(0, i * f.out.stride),
                          f.out[i], shape.pixels(), shape.channels);
  };
  return in_place(per_case(std::move(name), epilogue.reads(x), kernel));
}

}  // namespace cudaconv::cpu
