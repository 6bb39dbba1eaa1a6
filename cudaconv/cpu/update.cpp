#include "cudaconv/cpu/update.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "cudaconv/cpu/matrix_rules.h"

namespace cudaconv::cpu {
namespace {

// How many floats of the sums a task of the update takes, over all the copies.
constexpr Index kSumsPerTask = 16384;
constexpr Index kChunk = 1024;

// A Param's arrays from some element on. Those that it does not keep are null.
struct Arrays {
  Arrays(const ParamStore& store, Index offset)
      : weights(from(store.weights, offset)),
        increments(from(store.increments, offset)),
        squares(from(store.squares, offset)),
        pending(from(store.pending, offset)),
        average(from(store.average, offset)) {}

  static float* from(const nvmatrix::NVMatrix& row, Index offset) {
    return row.columns() == 0 ? nullptr : row.data() + offset;
  }

  float* weights;
  float* increments;
  float* squares;
  float* pending;
  float* average;
};

void nesterov(StepRule rule, const float* sums, Index count, const Arrays& own) {
  for (Index i = 0; i < count; ++i) {
    const float push = sums[i] / rule.cases - rule.decay * own.weights[i];
    own.increments[i] = rule.momentum * own.increments[i] + push;
    own.weights[i] += rule.rate * (push + rule.momentum * own.increments[i]);
  }
}

void adamw(StepRule rule, const float* sums, Index count, const Arrays& own) {
  for (Index i = 0; i < count; ++i) {
    const float gradient = sums[i] / rule.cases;
    own.increments[i] += (1 - rule.momentum) * (gradient - own.increments[i]);
    own.squares[i] += (1 - rule.square_momentum) * (gradient * gradient - own.squares[i]);
    const float direction = rule.correction * own.increments[i] / (std::sqrt(own.squares[i]) + rule.epsilon);
    own.weights[i] += rule.rate * (direction - rule.decay * own.weights[i]);
  }
}

void muon_direction(StepRule rule, const float* sums, Index count, const Arrays& own, float* direction) {
  for (Index i = 0; i < count; ++i) {
    const float gradient = sums[i] / rule.cases;
    own.increments[i] = rule.momentum * own.increments[i] + gradient;
    direction[i] = gradient + rule.momentum * own.increments[i];
  }
}

class Updater {
 public:
  Updater(const Graph& graph, ParamId id, GradientSums sums, Index room)
      : param_(graph.param(id)), id_(id), offset_(graph.param_offset(id)), sums_(sums), room_(room) {}

  // One task takes all of a Param whose weights depend on each other.
  [[nodiscard]] Index per_task() const {
    return param_.learning.elementwise()
               ? round_up(kSumsPerTask / std::max<Index>(1, sums_.copies), 4 * kSlack)
               : param_.size();
  }

  void operator()(const Frame& frame) const {
    const Minibatch& minibatch = frame.minibatch;
    const Index first = frame.task * per_task();
    const Index count = std::min(per_task(), param_.size() - first);
    if (minibatch.pass.goal.mode == Mode::gradient) {
      frame.kernels.collect(sums_of(frame, first, count), minibatch.store.gradient.data() + offset_ + first);
      return;
    }
    const StepRule rule = minibatch.rules[id_];
    for (Index done = 0; done < count; done += kChunk) {
      take_gradient(frame, rule, first + done, std::min(kChunk, count - done));
    }
    const Arrays own(minibatch.store, offset_ + first);
    if (rule.turn == Turn::move) {
      if (param_.learning.optimiser == Optimiser::muon)
        muon(param_, rule, minibatch.arena + room_, own.weights);
      if (param_.learning.is_limited()) apply_limits(param_, own.weights);
    }
    for (Index i = 0; rule.average_share > 0 && i < count; ++i) {
      own.average[i] += rule.average_share * (own.weights[i] - own.average[i]);
    }
  }

 private:
  [[nodiscard]] PartialSums sums_of(const Frame& frame, Index first, Index count) const {
    return {sums_.copies == 0 ? nullptr : sums_.of(frame, 0) + first, count, sums_.copies, sums_.stride};
  }

  void take_gradient(const Frame& frame, const StepRule& rule, Index first, Index count) const {
    const Learning& learning = param_.learning;
    const Arrays own(frame.minibatch.store, offset_ + first);
    const PartialSums parts = sums_of(frame, first, count);
    const Descent descent{rule.momentum, rule.rate / rule.cases, -rule.rate * rule.decay};
    if (rule.turn == Turn::rest) {
      frame.kernels.collect(parts, nullptr);
      return;
    }
    if (learning.optimiser == Optimiser::momentum && learning.period == 1) {
      frame.kernels.descend(parts, descent, own.weights, own.increments);
      return;
    }

    std::array<float, kChunk + kSlack> sums{};
    frame.kernels.collect(parts, sums.data());
    for (Index i = 0; learning.period > 1 && i < count; ++i) {
      sums[i] += own.pending[i];
      own.pending[i] = rule.turn == Turn::gather ? sums[i] : 0;
    }
    if (rule.turn == Turn::gather) return;
    switch (learning.optimiser) {
      case Optimiser::momentum:
        frame.kernels.descend({sums.data(), count, 1, 0}, descent, own.weights, own.increments);
        break;
      case Optimiser::nesterov:
        nesterov(rule, sums.data(), count, own);
        break;
      case Optimiser::adamw:
        adamw(rule, sums.data(), count, own);
        break;
      case Optimiser::muon:
        muon_direction(rule, sums.data(), count, own, frame.minibatch.arena + room_ + first);
        break;
    }
  }

  const Param& param_;
  ParamId id_;
  Index offset_;
  GradientSums sums_;
  Index room_;
};

}  // namespace

Index update_floats(const Param& param) {
  return param.learning.optimiser == Optimiser::muon ? round_up(muon_floats(param), kSlack) : 0;
}

Work update_work(const Graph& graph, ParamId id, GradientSums sums, Index room) {
  const Index size = graph.param(id).size();
  const Updater updater(graph, id, sums, room);
  Work work{"update", {}, updater};
  work.tasks = divide_up(size, updater.per_task());
  work.param_bytes = static_cast<double>((4 + 2 * sums.copies) * size) * sizeof(float);
  return work;
}

}  // namespace cudaconv::cpu
