#include "cudaconv/cpu/executor.h"

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <functional>
#include <limits>
#include <span>
#include <utility>
#include <vector>

#include "cudaconv/cpu/memory.h"
#include "nvmatrix/error.h"
#include "nvmatrix/text.h"

namespace cudaconv::cpu {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kProfiledSteps = 5;
constexpr std::size_t kUncheckedResultBytes = std::size_t{64} << 20U;

// One pass. All that it allocates, it allocates on construction.
class Run {
 public:
  Run(const Machine& machine, const Plan& plan, const Batch& batch, const Pass& pass,
      const std::vector<Rule>& rules, Index cases)
      : machine_(machine),
        plan_(plan),
        works_(plan.program.works),
        share_(machine.settings.share()),
        rules_(rules),
        step_rules_(machine.graph.params().size()),
        results_(make_results(pass.goal, share_.of(cases))),
        minibatch_{machine.kernels, batch,         pass, step_rules_, machine.store,
                   results_.data(), machine.arena, 0,    0,           0},
        cases_(cases) {
    if (machine.settings.ranks) minibatch_.ranks = &*machine.settings.ranks;
    minibatch_.first_item = share_.first;
    std::size_t most_reads = 0;
    for (const Work& work : works_) most_reads = std::max(most_reads, work.reads.size());
    // The excess keeps the workers off each other's cache lines.
    operands_.assign(plan.threads, std::vector<Cases>(most_reads + 8));
    if (machine.prepared != &plan) machine.prepared = nullptr;
    std::fill_n(machine.arena, plan.program.sum_floats, 0.0F);
    if (!machine.store.uses_average(pass.goal.mode)) return;
    for (const auto& [offset, length] : unaveraged_runs(machine.graph)) {
      std::copy_n(machine.store.weights.data() + offset, length, machine.store.average.data() + offset);
    }
  }

  void step(Index number) {
    minibatch_.step = minibatch_.pass.first_step + number;
    minibatch_.first_place = number * share_.minibatch + share_.first;
    minibatch_.first_row = number * share_.size;
    minibatch_.all_cases = std::min<Index>(share_.minibatch, cases_ - number * share_.minibatch);
    minibatch_.cases = share_.of(minibatch_.all_cases);
    rules_of_step(machine_.graph, rules_, minibatch_.pass.first_step, number, minibatch_.all_cases,
                  step_rules_.data());
    // The weights do not change during a test, so what was prepared from them serves until another plan runs.
    const bool is_prepared = std::exchange(machine_.prepared, nullptr) == &plan_;
    if (machine_.settings.debug) {
      std::fill(machine_.arena + (is_prepared ? plan_.program.param_floats : plan_.program.sum_floats),
                machine_.arena + plan_.arena_floats(), std::numeric_limits<float>::quiet_NaN());
    }
    for (const Phase& phase : plan_.phases) {
      if (is_prepared && phase.end <= plan_.program.preparations) continue;
      machine_.pool.for_each(tasks(phase), [this, &phase](Index task, int worker) {
        const FlushDenormals flush;
        if (phase.tasks == 0) {
          run_lane(phase, task, worker);
        } else {
          run_task(phase, task, worker);
        }
      });
    }
    if (minibatch_.pass.goal.mode == Mode::test) machine_.prepared = &plan_;
  }

  // The seconds that each Work took, averaged over the threads of its phase.
  std::vector<double> timed_step() {
    seconds_.assign(plan_.threads, std::vector<double>(works_.size()));
    minibatch_.profiling = true;
    step(0);
    std::vector<double> means(works_.size());
    for (const Phase& phase : plan_.phases) {
      const auto threads = static_cast<double>(std::min<Index>(plan_.threads, tasks(phase)));
      for (std::size_t i = phase.first; i < phase.end; ++i) {
        for (const std::vector<double>& worker : seconds_) means[i] += worker[i] / threads;
      }
    }
    return means;
  }

  Result take_result() {
    const Index skipped = minibatch_.pass.first_minibatch * share_.size;
    const Index width = plan_.program.row_width;
    return gather_result(machine_.graph, minibatch_.pass.goal, results_.data() + skipped * width,
                         share_.of(cases_) - skipped, width);
  }

 private:
  [[nodiscard]] std::vector<float> make_results(const Goal& goal, Index cases) const {
    const auto count = static_cast<std::size_t>(cases * plan_.program.row_width);
    const std::size_t bytes = 2 * count * sizeof(float);  // the Result has a copy
    if (bytes > kUncheckedResultBytes && bytes > free_bytes()) {
      const Node& last = machine_.graph.node(returned_nodes(machine_.graph, goal).back());
      throw nvmatrix::OutOfMemory(nvmatrix::concat("the outputs of layer '", last.layer, "' for ", cases,
                                                   " cases need ", bytes / 1000000, " MB of memory and ",
                                                   free_bytes() / 1000000, " MB are free"));
    }
    return std::vector<float>(count);
  }

  [[nodiscard]] Index lanes() const { return std::min<Index>(plan_.threads, minibatch_.cases); }
  [[nodiscard]] Index tasks(const Phase& phase) const { return phase.tasks == 0 ? lanes() : phase.tasks; }

  // A lane's cases and its gradient sums depend on its number alone, never on the worker that takes it.
  void run_lane(const Phase& phase, Index lane, int worker) {
    const Share cases = share(minibatch_.cases, lane, lanes());
    const Index pieces = ceil_div(cases.count, plan_.piece);
    for (Index number = 0; number < pieces; ++number) {
      const Share piece = share(cases.count, number, pieces);
      for (std::size_t i = phase.first; i < phase.end; ++i) {
        run_work(i, cases.first + piece.first, piece.count, lane, worker);
      }
    }
  }

  void run_task(const Phase& phase, Index task, int worker) {
    std::size_t i = phase.first;
    for (; task >= works_[i].tasks; ++i) task -= works_[i].tasks;
    run_work(i, 0, minibatch_.cases, task, worker);
  }

  void run_work(std::size_t number, Index first, Index cases, Index task, int worker) {
    const Work& work = works_[number];
    float* scratch =
        machine_.arena + plan_.scratch_offset + (work.tasks == 0 ? task : 0) * plan_.scratch_floats;
    const auto locate = [&](TensorId tensor) {
      if (tensor == kNoTensor) return Cases{};
      const auto [in_scratch, offset] = plan_.places[tensor];
      const Index stride = plan_.program.strides[tensor];
      return Cases{in_scratch ? scratch + offset : machine_.arena + offset + first * stride, stride};
    };
    const std::span<Cases> in(operands_[worker].data(), work.reads.size());
    std::ranges::transform(work.reads, in.begin(), locate);
    const Frame frame{minibatch_, machine_.kernels,
                      in,         locate(work.writes),
                      first,      cases,
                      task,       machine_.arena + plan_.workspace_offset + worker * plan_.workspace_floats};
    if (seconds_.empty()) {
      work.run(frame);
      return;
    }
    const Clock::time_point start = Clock::now();
    work.run(frame);
    seconds_[worker][number] += std::chrono::duration<double>(Clock::now() - start).count();
  }

  const Machine& machine_;
  const Plan& plan_;
  const std::vector<Work>& works_;
  RankShare share_;
  const std::vector<Rule>& rules_;
  std::vector<StepRule> step_rules_;
  std::vector<float> results_;
  Minibatch minibatch_;
  Index cases_;
  std::vector<std::vector<Cases>> operands_;  // of each worker
  std::vector<std::vector<double>> seconds_;  // of each worker, while profiling
};

}  // namespace

Result run_pass(const Machine& machine, const Plan& plan, const Batch& batch, const Pass& pass,
                const std::vector<Rule>& rules) {
  const Index minibatch = machine.settings.minibatch;
  const Index cases = std::min<Index>(batch.cases, pass.end_minibatch * minibatch);
  Run run(machine, plan, batch, pass, rules, cases);
  for (Index step = pass.first_minibatch; step < ceil_div(cases, minibatch) && !machine.cancelled; ++step) {
    run.step(step);
  }
  return run.take_result();
}

std::vector<KernelProfile> profile_step(const Machine& machine, const Plan& plan, const Batch& batch,
                                        const Goal& goal) {
  const Pass pass{goal};
  const std::vector<Rule> frozen;
  const Index cases = std::min<Index>(batch.cases, plan.minibatch);
  Run run(machine, plan, batch, pass, frozen, cases);
  std::vector<double> best = run.timed_step();
  for (int step = 1; step < kProfiledSteps; ++step) {
    std::ranges::transform(best, run.timed_step(), best.begin(),
                           [](double a, double b) { return std::min(a, b); });
  }

  std::vector<KernelProfile> profiles;
  for (std::size_t i = goal.mode == Mode::test ? plan.program.preparations : 0; i < best.size(); ++i) {
    const Work& work = plan.program.works[i];
    Index floats = work.writes == kNoTensor ? 0 : plan.program.strides[work.writes];
    for (const TensorId tensor : work.reads) floats += plan.program.strides[tensor];
    profiles.push_back({work.name, work.layers, best[i] * 1e6, work.flops * static_cast<double>(cases),
                        work.param_bytes + static_cast<double>(floats * cases) * sizeof(float)});
  }
  return profiles;
}

}  // namespace cudaconv::cpu
