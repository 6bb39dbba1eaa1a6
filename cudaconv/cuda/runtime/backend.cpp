#include "cudaconv/cuda/runtime/backend.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <deque>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <ranges>
#include <set>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "cudaconv/cuda/compile.h"
#include "cudaconv/cuda/plan/muon.h"
#include "cudaconv/cuda/plan/residence.h"
#include "cudaconv/cuda/runtime/runner.h"
#include "cudaconv/cuda/runtime/uploader.h"
#include "nvmatrix/error.h"
#include "nvmatrix/gpu_group.h"
#include "nvmatrix/nvtx.h"

namespace cudaconv::cuda {
namespace {

using kernels::PassState;

// Memory that grows to the largest size asked for.
struct Growing {
  nvmatrix::Handle handle;
  std::size_t bytes = 0;

  // Returns whether it moved.
  bool reserve(nvmatrix::Handle (*allocate)(nvmatrix::Gpu&, std::size_t), nvmatrix::Gpu& gpu,
               std::size_t wanted) {
    if (wanted <= bytes) return false;
    *this = {};
    *this = {allocate(gpu, wanted), wanted};
    return true;
  }
  [[nodiscard]] char* data() const { return static_cast<char*>(handle.get()); }
};

// A pass on its way. Its pinned memory serves later ones.
struct Flight {
  nvmatrix::Event done;
  Growing controls;
  Growing results;
  Growing chosen_cases;
  std::shared_ptr<const Batch> batch;
  std::shared_ptr<void> rows_on_gpu;
  Goal goal;
  int row_width = 0;
  int most_steps = 0;  // in one replay
  std::int64_t first_place = 0;
  std::int64_t end_place = 0;
};

// The minibatches of a pass that one graph runs.
struct Replay {
  std::int64_t first;
  int count;
  int last_cases;
};

nvmatrix::CompileOptions compile_options(const nvmatrix::GpuProperties& planned,
                                         const nvmatrix::GpuProperties& own, const Target& target) {
  const int lower = std::min(planned.capability, own.capability);
  // We use no instruction that 8.6 or 8.9 added, so their stand-ins share their kernels with 8.0's.
  const bool is_like_ampere = lower < own.capability && lower / 10 == 8;
  return {.capability = own.capability,
          .line_info = target.debug && lower == own.capability,
          .oldest_capability = is_like_ampere ? 80 : lower};
}

std::size_t most_nodes(const Graph& graph) {
  std::size_t most = 0;
  for (int variant = 0; variant <= graph.last_variant(); ++variant)
    most = std::max(most, graph.variant(variant).nodes().size());
  return most;
}

class GpuBackend final : public Backend {
 public:
  GpuBackend(const Graph& graph, const Settings& settings, ParamStore& store)
      : graph_(graph),
        store_(store),

        gpus_(settings.ranks ? settings.ranks->gpus : nullptr),
        gpu_(nvmatrix::Gpu::open(settings.device.gpu)),
        planned_(planned_gpu(settings)),
        target_(settings, planned_),
        stream_(gpu_, planned_.multiprocessors),
        uploader_(gpu_),
        sources_offset_(sizeof(PassState)),
        rules_offset_(round_up(sources_offset_ + most_nodes(graph) * sizeof(void*), 16)),
        step_bytes_(graph.params().size() * sizeof(StepRule)),
        // The last step prefetches rules that are not there.
        control_(nvmatrix::allocate_device(gpu_, rules_offset_ + (kMostStepsInGraph + 1) * step_bytes_)) {
    if (gpus_) stream_.watch([gpus = gpus_] { gpus->check(); });
  }

  ~GpuBackend() override {
    try {
      stream_.wait();
    } catch (const nvmatrix::DeviceError&) {  // NOLINT(bugprone-empty-catch): then nothing runs any more
    }
  }

  std::shared_ptr<void> upload(const HostMatrix& matrix) override { return uploader_.upload(matrix); }

  void prepare(std::span<const Goal> wanted) override {
    std::vector<Goal> goals(wanted.begin(), wanted.end());
    // Once the masters have come to the GPU, the plans so far have the wrong addresses.
    const bool moves = !residence_ || (on_gpu() && residence_->held_bytes > 0);
    if (moves) std::ranges::copy(std::views::keys(runners_), std::back_inserter(goals));
    const auto chosen = moves ? std::make_shared<const Residence>(graph_, target_, on_gpu()) : residence_;
    const Residence& residence = *chosen;
    std::vector<Plan> plans;
    plans.reserve(goals.size() + residence.methods.size());
    for (const Goal& goal : goals) plans.push_back(make_plan(residence, goal, target_));
    for (int variant = 0; moves && std::cmp_less(variant, residence.methods.size()); ++variant)
      plans.push_back(make_packing_plan(residence, variant, target_));

    drain();
    std::vector<std::unique_ptr<Runner>> runners;
    runners.reserve(plans.size());
    for (Plan& plan : plans)
      runners.push_back(std::make_unique<Runner>(std::move(plan), target_, stream_, gpus_.get()));
    if (moves) {
      // All or nothing, so that the earlier goals still run if there is no room.
      std::tie(held_, packed_, muon_) = std::tuple(zeros(residence.held_bytes), zeros(residence.packed_bytes),
                                                   zeros(on_gpu() ? muon_bytes(graph_, target_) : 0));
      packed_from_ = nullptr;
      packers_.assign(std::make_move_iterator(runners.begin() + std::ssize(goals)),
                      std::make_move_iterator(runners.end()));
      residence_ = chosen;
    }
    for (std::size_t i = 0; i < goals.size(); ++i) runners_[goals[i]] = std::move(runners[i]);
    reserve_arena();
  }

  void submit(std::shared_ptr<const Batch> batch, const Pass& pass, std::vector<Rule> rules) override {
    const nvmatrix::NvtxRange range(pass.goal.mode == Mode::test ? "test batch" : "training batch");
    Runner& runner = *runners_.at(pass.goal);
    load_kernels(runner, pass.goal);
    Flight flight = begin(std::move(batch), pass);
    if (pass.chosen_cases) send_chosen_cases(flight, *pass.chosen_cases);
    for (const auto [first, count, last_cases] : replays(flight)) {
      send_control(flight, pass, rules, first, count);
      if (target_.debug) {
        runner.launch(arguments(pass.goal.mode), count, last_cases, true);
      } else if (!runner.plan().launches.empty()) {
        runner.replay(arguments(pass.goal.mode), count, last_cases);
      }
    }
    flight.rows_on_gpu = pass.rows_on_gpu;
    if (flight.rows_on_gpu) {
      stream_.copy_on_device(flight.rows_on_gpu.get(), results_.data(), result_bytes(flight));
    } else {
      stream_.copy_to_host(flight.results.data(), results_.data(), result_bytes(flight));
    }
    stream_.signal(flight.done);
    flights_.push_back(std::move(flight));
  }

  void rehearse(const std::shared_ptr<const Batch>& batch, const Pass& pass, int queued) override {
    Runner& runner = *runners_.at(pass.goal);
    load_kernels(runner, pass.goal);
    std::vector<Flight> flights;
    do {
      flights.push_back(begin(batch, pass));
    } while (std::ssize(flights) < queued);
    for (const Replay& replay : replays(flights.front())) {
      if (!target_.debug && !runner.plan().launches.empty())
        runner.record(arguments(pass.goal.mode), replay.count, replay.last_cases);
    }
    for (Flight& flight : flights) {
      flight.batch.reset();
      spare_flights_.push_back(std::move(flight));
    }
    drain();
  }

  Result finish() override {
    Flight flight = std::move(flights_.front());
    flights_.pop_front();
    stream_.wait(flight.done);
    const std::int64_t first_row = target_.share.of(flight.first_place);
    Result result{.cases = target_.share.of(flight.end_place) - first_row};
    if (!std::exchange(flight.rows_on_gpu, nullptr)) {
      const float* rows =
          reinterpret_cast<const float*>(flight.results.data()) + first_row * flight.row_width;
      result = gather_result(graph_, flight.goal, rows, result.cases, flight.row_width);
    }
    flight.batch.reset();
    spare_flights_.push_back(std::move(flight));
    return result;
  }

  void drain() override { stream_.wait(); }
  void weights_changed() override { packed_from_ = nullptr; }
  std::string describe(const Goal& goal) override { return cuda::describe(runners_.at(goal)->plan()); }

  std::vector<KernelProfile> profile(std::shared_ptr<const Batch> batch, const Goal& goal) override {
    Target stamping = target_;
    stamping.stamps = true;
    Runner runner(make_plan(*residence_, goal, stamping), target_, stream_, gpus_.get());
    load_kernels(runner, goal);
    const Flight flight = begin(std::move(batch), {.goal = goal});
    send_control(flight, {.goal = goal}, {}, 0, 1);
    Addresses given = arguments(goal.mode);
    given.profiling = 1;
    given.all_cases = given.cases =
        static_cast<int>(std::min<std::int64_t>(flight.batch->cases, target_.share.minibatch));
    std::vector<KernelProfile> profiles = runner.profile(given);
    drain();
    return profiles;
  }

 private:
  [[nodiscard]] bool on_gpu() const { return store_.weights.device().is_gpu(); }

  Growing zeros(std::size_t bytes) {
    Growing memory;
    if (memory.reserve(nvmatrix::allocate_device, gpu_, bytes)) stream_.fill_bytes(memory.data(), 0, bytes);
    return memory;
  }

  // Only once it is to run, so that no goal waits for another's. Each distinct one once.
  void load_kernels(Runner& runner, const Goal& goal) {
    Runner& packer = *packers_[goal.variant];
    if (runner.has_kernels() && packer.has_kernels()) return;
    std::set<LoadedKernels::key_type> seen;
    std::vector<const Launch*> missing;
    std::vector<nvmatrix::Source> sources;
    for (const Runner* each : {&runner, &packer}) {
      for (const Launch& launch : each->plan().launches) {
        const LoadedKernels::key_type key{launch.source.text, launch.shared_bytes};
        if (!launch.is_kernel() || kernels_.contains(key) || !seen.insert(key).second) continue;
        missing.push_back(&launch);
        sources.push_back(launch.source);
      }
    }
    const auto binaries = nvmatrix::compile(sources, compile_options(planned_, gpu_.properties(), target_));
    for (std::size_t i = 0; i < missing.size(); ++i) {
      const Launch& launch = *missing[i];
      kernels_.try_emplace({launch.source.text, launch.shared_bytes}, gpu_, binaries[i], launch.source.name,
                           launch.threads, launch.shared_bytes);
    }
    runner.take_kernels(kernels_);
    packer.take_kernels(kernels_);
  }

  void reserve_arena() {
    std::int64_t bytes = 0;
    for (const auto& [goal, runner] : runners_) bytes = std::max(bytes, runner->plan().arena_bytes);
    if (std::cmp_less_equal(bytes, arena_.bytes)) return;
    for (const auto& [goal, runner] : runners_) runner->forget_recordings();
    arena_.reserve(nvmatrix::allocate_device, gpu_, bytes);
  }

  [[nodiscard]] Addresses arguments(Mode mode) const {
    const char* control = static_cast<const char*>(control_.get());
    return {
        {.weights = held_.bytes > 0 ? held_.data() : reinterpret_cast<char*>(store_.weights_for(mode).data()),
         .increments = reinterpret_cast<char*>(store_.increments.data()),
         .gradient = reinterpret_cast<char*>(store_.gradient.data()),
         .squares = reinterpret_cast<char*>(store_.squares.data()),
         .pending = reinterpret_cast<char*>(store_.pending.data()),
         .average = reinterpret_cast<char*>(store_.average.data()),

         .pass = reinterpret_cast<const PassState*>(control),
         .sources = reinterpret_cast<const void* const*>(control + sources_offset_),
         .rules = reinterpret_cast<const StepRule*>(control + rules_offset_),
         .first_item = target_.share.first,
         .share = target_.share.size,
         .whole = target_.share.minibatch,
         .params = static_cast<int>(graph_.params().size())},
        arena_.data(),
        packed_.data(),
        muon_.data()};
  }

  [[nodiscard]] std::size_t control_bytes(const Flight& flight) const {
    return round_up(rules_offset_ + flight.most_steps * step_bytes_, 16);
  }

  [[nodiscard]] std::size_t result_bytes(const Flight& flight) const {
    return target_.share.of(flight.batch->cases) * flight.row_width * sizeof(float);
  }

  [[nodiscard]] std::vector<Replay> replays(const Flight& flight) const {
    std::vector<Replay> all;
    const std::int64_t end = ceil_div(flight.end_place, target_.share.minibatch);
    for (std::int64_t first = flight.first_place / target_.share.minibatch; first < end;
         first += flight.most_steps) {
      const std::int64_t count = std::min<std::int64_t>(end - first, flight.most_steps);
      const std::int64_t left = flight.end_place - (first + count - 1) * target_.share.minibatch;
      all.push_back({first, static_cast<int>(count),
                     static_cast<int>(std::min<std::int64_t>(left, target_.share.minibatch))});
    }
    return all;
  }

  Flight begin(std::shared_ptr<const Batch> batch, const Pass& pass) {
    // An earlier attempt may have freed the arena and found no room for a larger one.
    reserve_arena();
    if (spare_flights_.empty()) spare_flights_.push_back({nvmatrix::Event(gpu_)});
    Flight flight = std::move(spare_flights_.back());
    spare_flights_.pop_back();
    flight.batch = std::move(batch);
    flight.goal = pass.goal;
    flight.row_width = runners_.at(pass.goal)->plan().row_width;
    flight.most_steps = runners_.at(pass.goal)->most_steps();
    flight.first_place = pass.first_minibatch * target_.share.minibatch;
    flight.end_place = std::min(flight.batch->cases, pass.end_minibatch * target_.share.minibatch);
    const std::int64_t replays =
        ceil_div(ceil_div(flight.end_place, target_.share.minibatch), flight.most_steps);
    flight.controls.reserve(nvmatrix::allocate_pinned, gpu_, replays * control_bytes(flight));
    if (!pass.rows_on_gpu) flight.results.reserve(nvmatrix::allocate_pinned, gpu_, result_bytes(flight));
    if (result_bytes(flight) > results_.bytes) drain();
    results_.reserve(nvmatrix::allocate_device, gpu_, result_bytes(flight));
    pack_for(pass.goal);
    return flight;
  }

  // All goals share the packed copies, though they may use different weights, and variants other layouts.
  void pack_for(const Goal& goal) {
    if (std::exchange(packed_variant_, goal.variant) != goal.variant) {
      if (packed_.bytes > 0) stream_.fill_bytes(packed_.data(), 0, packed_.bytes);
      packed_from_ = nullptr;
    }
    if (packed_from_ == &store_.weights_for(goal.mode)) return;
    held_.bytes > 0 ? pack_from_host() : pack_on_gpu(goal.mode);
    packed_from_ = &store_.weights_for(goal.mode);
  }

  // The kernels read pinned memory in place.
  void pack_from_host() {
    const std::size_t bytes = store_.weights.size() * sizeof(float);
    const nvmatrix::Handle pinned = nvmatrix::allocate_pinned(gpu_, bytes);
    Addresses given = arguments(Mode::test);
    given.weights = static_cast<char*>(pinned.get());
    std::memset(given.weights, 0, bytes);
    for (ParamId id = 0; std::cmp_less(id, graph_.params().size()); ++id) {
      const Param& param = graph_.param(id);
      const nvmatrix::NVMatrix& masters = param.learning.averaged ? store_.average : store_.weights;
      masters.slice(0, 1, graph_.param_offset(id), graph_.param_offset(id) + param.size())
          .copy_to({static_cast<float*>(pinned.get()) + residence_->graph.param_offset(id),
                    static_cast<std::size_t>(param.size())});
    }
    stream_.copy_to_device(held_.data(), given.weights, held_.bytes);
    packers_[0]->launch(given, 1, 1, target_.debug);
    drain();
  }

  void pack_on_gpu(Mode mode) {
    if (store_.uses_average(mode)) {
      for (const auto& [offset, length] : unaveraged_runs(graph_)) {
        stream_.copy_on_device(store_.average.data() + offset, store_.weights.data() + offset,
                               length * sizeof(float));
      }
    }
    packers_[packed_variant_]->launch(arguments(mode), 1, 1, target_.debug);
  }

  void send_chosen_cases(Flight& flight, const std::vector<int>& cases) {
    const std::size_t bytes = cases.size() * sizeof(int);
    if (bytes > chosen_cases_.bytes) drain();
    chosen_cases_.reserve(nvmatrix::allocate_device, gpu_, bytes);
    flight.chosen_cases.reserve(nvmatrix::allocate_pinned, gpu_, bytes);
    std::memcpy(flight.chosen_cases.data(), cases.data(), bytes);
    stream_.copy_to_device(chosen_cases_.data(), flight.chosen_cases.data(), bytes);
  }

  void send_control(const Flight& flight, const Pass& pass, const std::vector<Rule>& rules,
                    std::int64_t first_minibatch, int count) {
    char* control = flight.controls.data() + first_minibatch / flight.most_steps * control_bytes(flight);
    const View view = pass.view.value_or(View{});
    const std::optional<RankShare>& share = flight.batch->share;
    const PassState state{
        .seed = pass.seed,
        .first_step = pass.first_step,
        .first_minibatch = first_minibatch,
        .cases = flight.batch->cases,
        .rows = share ? share->of(flight.batch->cases) : flight.batch->cases,
        .results = reinterpret_cast<float*>(results_.data()),
        .batch_number = pass.batch_number,
        .epoch = pass.epoch,
        .only_share = share ? 1 : 0,
        .shuffle = pass.shuffle ? 1 : 0,
        .has_view = pass.view ? 1 : 0,
        .view_top = view.top,
        .view_left = view.left,
        .view_mirror = view.mirror ? 1 : 0,
        .chosen_cases = pass.chosen_cases ? reinterpret_cast<const int*>(chosen_cases_.data()) : nullptr};
    std::memcpy(control, &state, sizeof(state));
    std::ranges::transform(runners_.at(pass.goal)->plan().sources,
                           reinterpret_cast<void**>(control + sources_offset_),
                           [&](int source) { return flight.batch->matrices[source].data.get(); });
    const int steps = pass.goal.mode == Mode::train ? count : 0;
    const int whole = target_.share.minibatch;
    for (int step = 0; step < steps; ++step) {
      const std::int64_t minibatch = first_minibatch + step;
      rules_of_step(graph_, rules, pass.first_step, minibatch,
                    std::min<std::int64_t>(flight.end_place - minibatch * whole, whole),
                    reinterpret_cast<StepRule*>(control + rules_offset_ + step * step_bytes_));
    }
    stream_.copy_to_device(control_.get(), control, rules_offset_ + steps * step_bytes_);
  }

  const Graph& graph_;
  ParamStore& store_;

  std::shared_ptr<const nvmatrix::GpuGroup> gpus_;
  nvmatrix::Gpu& gpu_;
  nvmatrix::GpuProperties planned_;
  Target target_;
  std::shared_ptr<const Residence> residence_;
  nvmatrix::Stream stream_;
  Uploader uploader_;
  // What changes between replays: a PassState, the data matrices' addresses, and each step's rules.
  std::size_t sources_offset_;
  std::size_t rules_offset_;
  std::size_t step_bytes_;
  nvmatrix::Handle control_;
  Growing arena_;
  Growing packed_;
  Growing held_;
  Growing muon_;
  Growing results_;
  Growing chosen_cases_;
  const nvmatrix::NVMatrix* packed_from_ = nullptr;
  int packed_variant_ = 0;
  LoadedKernels kernels_;
  std::vector<std::unique_ptr<Runner>> packers_;  // of each variant
  std::map<Goal, std::unique_ptr<Runner>> runners_;
  std::deque<Flight> flights_;
  std::vector<Flight> spare_flights_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Graph& graph, const Settings& settings, ParamStore& store) {
  return std::make_unique<GpuBackend>(graph, settings, store);
}

nvmatrix::GpuProperties planned_gpu(const Settings& settings) {
  nvmatrix::GpuProperties own = nvmatrix::Gpu::describe(settings.device.gpu);
  if (!settings.as_gpu) return own;
  nvmatrix::GpuProperties gpu = settings.exactly ? *settings.as_gpu : own;
  // Capability 9.0 has every instruction that a plan for a later one uses, but not the other way round.
  const int wanted = settings.as_gpu->capability;
  const bool can_be = own.capability >= 90 ? wanted != 90 : wanted < own.capability;
  gpu.capability = can_be ? wanted : own.capability;
  gpu.shared_bytes = std::min(own.shared_bytes, settings.as_gpu->shared_bytes);
  gpu.drives_screen |= own.drives_screen;
  return gpu;
}

std::unique_ptr<nvmatrix::Compilation> compile_ahead(const Graph& graph, const Settings& settings,
                                                     std::span<const Goal> goals, bool learns) {
  const nvmatrix::GpuProperties planned = planned_gpu(settings);
  const Target target(settings, planned);
  const Residence residence(graph, target, learns);
  std::vector<nvmatrix::Source> sources;
  const auto add = [&](Plan plan) {
    for (Launch& launch : plan.launches) {
      if (launch.is_kernel()) sources.push_back(std::move(launch.source));
    }
  };
  for (const Goal& goal : goals) {
    add(make_plan(residence, goal, target));
    add(make_packing_plan(residence, goal.variant, target));
  }
  return std::make_unique<nvmatrix::Compilation>(
      sources, compile_options(planned, nvmatrix::Gpu::describe(settings.device.gpu), target));
}

std::size_t memory_needed(const Graph& graph, const Settings& settings, std::span<const Goal> goals,
                          const nvmatrix::GpuProperties& gpu) {
  const Target target(settings, gpu);
  const Residence residence(graph, target, learns(goals));
  std::int64_t arena_bytes = 0;
  std::size_t table_bytes = 0;
  for (const Goal& goal : goals) {
    const Plan plan = make_plan(residence, goal, target);
    arena_bytes = std::max(arena_bytes, plan.arena_bytes);
    table_bytes += plan.tables.size();
  }
  return residence.packed_bytes + (learns(goals) ? muon_bytes(graph, target) : residence.held_bytes) +
         arena_bytes + table_bytes;
}

std::string describe_plan(const Graph& graph, const Settings& settings, const Goal& goal,
                          const nvmatrix::GpuProperties& gpu) {
  const Target target(settings, gpu);
  return describe(make_plan({graph, target, true}, goal, target));
}

std::vector<Launch> planned_launches(const Graph& graph, const Settings& settings, const Goal& goal,
                                     const nvmatrix::GpuProperties& gpu) {
  const Target target(settings, gpu);
  const Residence residence(graph, target, true);
  std::vector<Launch> launches = make_plan(residence, goal, target).launches;
  for (Launch& launch : make_packing_plan(residence, goal.variant, target).launches)
    launches.push_back(std::move(launch));
  return launches;
}

}  // namespace cudaconv::cuda
