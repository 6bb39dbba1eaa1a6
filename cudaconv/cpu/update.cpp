#include "cudaconv/cpu/update.h"

#include <algorithm>

#include "cudaconv/cpu/matrix_rules.h"

namespace cudaconv::cpu {
namespace {

// How many floats of the sums a task of the update takes, over all the copies.
constexpr Index kSumsPerTask = 16384;

class Updater {
 public:
  Updater(const Graph& graph, ParamId id, GradientSums sums, Index room, Index norm)
      : param_(graph.param(id)),
        id_(id),
        offset_(graph.param_offset(id)),
        sums_(sums),
        room_(room),
        norm_(norm) {}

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
    const PartialSums sums{sums_.copies == 0 ? nullptr : sums_.of(frame, 0) + first, count, sums_.copies,
                           sums_.stride};
    if (minibatch.pass.goal.mode == Mode::gradient) {
      frame.kernels.collect(sums, minibatch.store.gradient.data() + offset_ + first);
      return;
    }
    const StepRule rule = minibatch.rules[id_];
    if (const Learning& learning = param_.learning; learning.clip > 0 && sums.copies > 0) {
      const float factor = clipping_factor(rule, learning.clip, learning.period, minibatch.arena[norm_]);
      for (Index i = 0; i < count; ++i) sums.data[i] *= factor;
    }
    const auto own = [&](Part part) {
      return keeps(param_, part) ? minibatch.store[part].data() + offset_ + first : nullptr;
    };
    float* weights = own(Part::weights);
    float* room = minibatch.arena + room_;
    frame.kernels.update(param_.learning.optimiser, rule, sums,
                         {weights, own(Part::increments), own(Part::squares), own(Part::pending), room});
    if (rule.turn == Turn::move) {
      if (param_.learning.optimiser == Optimiser::muon) muon(param_, rule, room, weights);
      if (param_.learning.is_limited()) apply_limits(param_, weights);
    }
    float* average = own(Part::average);
    for (Index i = 0; rule.average_share > 0 && i < count; ++i) {
      average[i] += rule.average_share * (weights[i] - average[i]);
    }
    if (rule.looks_ahead && rule.average_share > 0) std::copy_n(average, count, weights);
  }

 private:
  const Param& param_;
  ParamId id_;
  Index offset_;
  GradientSums sums_;
  Index room_;
  Index norm_;
};

}  // namespace

Index update_floats(const Param& param) {
  return param.learning.optimiser == Optimiser::muon ? round_up(muon_floats(param), kSlack) + kSlack : 0;
}

Work update_work(const Graph& graph, ParamId id, GradientSums sums, Index room, Index norm) {
  const Index size = graph.param(id).size();
  const Updater updater(graph, id, sums, room, norm);
  Work work{"update", {}, updater};
  work.tasks = ceil_div(size, updater.per_task());
  work.param_bytes = static_cast<double>((4 + 2 * sums.copies) * size) * sizeof(float);
  return work;
}

}  // namespace cudaconv::cpu
