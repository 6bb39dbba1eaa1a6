#include "cudaconv/cpu/backend.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "cudaconv/cpu/executor.h"
#include "cudaconv/cpu/memory.h"
#include "nvmatrix/text.h"

namespace cudaconv::cpu {
namespace {

// Threads without a case of their own share out the convolutions, which repays only so many.
constexpr int kThreadsForFewCases = 8;

int thread_count(const Settings& settings) {
  return std::min(settings.threads > 0 ? settings.threads : nvmatrix::available_cores(),
                  std::max(settings.share().largest, kThreadsForFewCases));
}

// A prediction may be of a picture or two, whatever the minibatch. Those get a plan that keeps threads busy.
struct Plans {
  Plans(const Graph& graph, const Goal& goal, const Settings& settings, int threads)
      : usual(graph.variant(goal.variant), goal, settings.share().largest, threads,
              settings.ranks.has_value()) {
    const int cases = std::min(threads, kThreadsForFewCases) / 2;
    if (!goal.costs && !settings.ranks && cases > 0 && 2 * usual.minibatch > threads)
      few.emplace(graph, goal, cases, threads);
  }

  [[nodiscard]] const Plan& for_cases(Index cases) const {
    return few && cases <= few->minibatch ? *few : usual;
  }
  [[nodiscard]] std::size_t arena_bytes() const {
    return std::max(usual.arena_bytes(), few ? few->arena_bytes() : 0);
  }

  Plan usual;
  std::optional<Plan> few;
};

// Runs passes in order on a thread of its own. Those that have not started when it ends never do.
class PassQueue {
 public:
  PassQueue() = default;
  PassQueue(const PassQueue&) = delete;
  PassQueue& operator=(const PassQueue&) = delete;

  ~PassQueue() {
    {
      const std::scoped_lock lock(mutex_);
      closed_ = true;
    }
    changed_.notify_one();
    thread_.join();
  }

  [[nodiscard]] const std::atomic<bool>& closed() const { return closed_; }

  std::future<Result> push(std::packaged_task<Result()> pass) {
    std::future<Result> result = pass.get_future();
    {
      const std::scoped_lock lock(mutex_);
      waiting_.push_back(std::move(pass));
    }
    changed_.notify_one();
    return result;
  }

 private:
  void serve() {
    while (true) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [this] { return closed_ || !waiting_.empty(); });
      if (closed_) return;
      std::packaged_task<Result()> pass = std::move(waiting_.front());
      waiting_.pop_front();
      lock.unlock();
      pass();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::packaged_task<Result()>> waiting_;
  std::atomic<bool> closed_ = false;
  std::thread thread_{&PassQueue::serve, this};
};

class CpuBackend final : public Backend {
 public:
  CpuBackend(const Graph& graph, const Settings& settings, ParamStore& store)
      : graph_(graph), settings_(settings), store_(store), pool_(thread_count(settings)) {}

  std::shared_ptr<void> upload(const HostMatrix& matrix) override {
    std::shared_ptr<void> memory = allocate(matrix.bytes());
    matrix.pack(memory.get());
    return memory;
  }

  void prepare(std::span<const Goal> goals) override {
    std::size_t bytes = 0;
    for (const Goal& goal : goals) {
      const Plans& plans = plans_.try_emplace(goal, graph_, goal, settings_, pool_.threads()).first->second;
      bytes = std::max(bytes, plans.arena_bytes());
    }
    if (bytes <= arena_bytes_) return;
    std::shared_ptr<void> larger = allocate(bytes);
    drain();
    arena_ = std::move(larger);
    arena_bytes_ = bytes;
    prepared_ = nullptr;
    std::memset(arena_.get(), 0, bytes);
  }

  void submit(std::shared_ptr<const Batch> batch, const Pass& pass, std::vector<Rule> rules) override {
    const Plan& plan = plans_.at(pass.goal).for_cases(batch->cases);
    results_.push_back(queue_.push(std::packaged_task<Result()>(
        [machine = machine(), &plan, batch = std::move(batch), pass, rules = std::move(rules)] {
          return run_pass(machine, plan, *batch, pass, rules);
        })));
  }

  Result finish() override {
    std::future<Result> oldest = std::move(results_.front());
    results_.pop_front();
    return oldest.get();
  }

  void drain() override {
    if (!results_.empty()) results_.back().wait();
  }

  void weights_changed() override { prepared_ = nullptr; }

  std::string describe(const Goal& goal) override {
    return nvmatrix::concat("CPU: ", kernels_.name, " kernels, ", pool_.threads(),
                            pool_.threads() == 1 ? " thread, " : " threads, ",
                            plans_.at(goal).usual.describe());
  }

  std::vector<KernelProfile> profile(std::shared_ptr<const Batch> batch, const Goal& goal) override {
    drain();
    return profile_step(machine(), plans_.at(goal).usual, *batch, goal);
  }

 private:
  Machine machine() {
    return {graph_,    kernels_,  store_,         pool_, static_cast<float*>(arena_.get()),
            prepared_, settings_, queue_.closed()};
  }

  const Graph& graph_;
  Settings settings_;
  ParamStore& store_;
  const Kernels& kernels_ = choose_kernels();
  nvmatrix::ThreadPool pool_;
  std::map<Goal, Plans> plans_;
  std::shared_ptr<void> arena_;  // passes run one at a time, so every plan uses the same
  std::size_t arena_bytes_ = 0;
  const Plan* prepared_ = nullptr;  // the passes change it, so others must drain them first
  std::deque<std::future<Result>> results_;
  PassQueue queue_;  // last, so that a running pass has stopped before anything else goes
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Graph& graph, const Settings& settings, ParamStore& store) {
  return std::make_unique<CpuBackend>(graph, settings, store);
}

std::size_t memory_needed(const Graph& graph, const Settings& settings, std::span<const Goal> goals) {
  std::size_t bytes = 0;
  for (const Goal& goal : goals) {
    bytes = std::max(bytes, Plans(graph, goal, settings, thread_count(settings)).arena_bytes());
  }
  return bytes;
}

}  // namespace cudaconv::cpu
