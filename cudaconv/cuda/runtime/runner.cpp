#include "cudaconv/cuda/runtime/runner.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

#include "cudaconv/cuda/codegen/kernel_text.h"
#include "cudaconv/cuda/model/estimates.h"
#include "nvmatrix/blas.h"
#include "nvmatrix/error.h"
#include "nvmatrix/gpu_group.h"
#include "nvmatrix/nvtx.h"
#include "nvmatrix/text.h"

namespace cudaconv::cuda {
namespace {

using nvmatrix::concat;

// Batches of ever new sizes must not fill the memory with graphs.
constexpr std::size_t kMostRecordings = 8;
// More would take longer to record, and save nothing.
constexpr double kMostLaunchesInGraph = 2048;
constexpr int kTimedSteps = 32;
constexpr std::size_t kStampsPerKernel = 128;

}  // namespace

char* Runner::address_of(const Array& array, const Addresses& arguments) const {
  switch (array.memory) {
    case Memory::none:
    case Memory::shared:
      return reinterpret_cast<char*>(array.offset);
    case Memory::arena:
      return arguments.arena + array.offset;
    case Memory::packed:
      return arguments.packed + array.offset;
    case Memory::weights:
      return arguments.weights + array.offset;
    case Memory::gradient:
      return arguments.gradient + array.offset;
    case Memory::tables:
      return static_cast<char*>(tables_.get()) + array.offset;
    case Memory::muon:
      return arguments.muon + array.offset;
  }
  unreachable();
}

nvmatrix::Product Runner::product_of(const BlasCall& call, const Addresses& arguments) const {
  const auto floats = [&](const Array& array) {
    return reinterpret_cast<float*>(address_of(array, arguments));
  };
  float* x = floats(call.input);
  float* y = floats(call.output);
  float* w = floats(call.weights);
  const std::int64_t cases = arguments.cases;
  switch (call.direction) {
    case Direction::forward:
      return {cases, call.outputs,      call.inputs, {x, call.input_stride}, {w, call.outputs},
              y,     call.output_stride};
    case Direction::backward:
      return {cases, call.inputs,      call.outputs, {y, call.output_stride}, {w, call.outputs, true},
              x,     call.input_stride};
    case Direction::weights:
      return {call.inputs, call.outputs, cases, {x, call.input_stride, true}, {y, call.output_stride},
              w,           call.outputs};
  }
  unreachable();
}

Runner::Runner(Plan plan, const Target& target, const nvmatrix::Stream& stream,
               const nvmatrix::GpuGroup* gpus)
    : plan_(std::move(plan)), target_(target), stream_(stream) {
  if (nvmatrix::Gpu& gpu = stream.gpu(); gpus != nullptr)
    side_.emplace(SideStream{*gpus, nvmatrix::Stream(gpu), nvmatrix::Event(gpu), nvmatrix::Event(gpu)});
  if (plan_.tables.empty()) return;
  tables_ = nvmatrix::allocate_device(stream.gpu(), plan_.tables.size());
  stream.copy_to_device(tables_.get(), plan_.tables.data(), plan_.tables.size());
}

void Runner::take_kernels(const LoadedKernels& loaded) {
  kernels_.clear();
  for (const Launch& launch : plan_.launches) {
    kernels_.push_back(launch.is_kernel()
                           ? std::optional(loaded.at({launch.source.text, launch.shared_bytes}))
                           : std::nullopt);
  }
}

void Runner::sum_over_ranks(const RankSum& sum, const Addresses& arguments) const {
  if (!side_) throw std::logic_error("a plan for ranks was given none");
  auto* values = reinterpret_cast<float*>(address_of(sum.values, arguments));
  if (arguments.cases == 0) stream_.fill_bytes(values, 0, sum.floats * sizeof(float));
  stream_.signal(side_->parted);
  side_->stream.follow(side_->parted);
  side_->gpus.sum(side_->stream, values, sum.floats);
  if (sum.overlapped) return;
  side_->stream.signal(side_->summed);
  stream_.follow(side_->summed);
}

void Runner::enqueue(std::size_t index, const Addresses& arguments, bool follows_kernel) const {
  const Launch& launch = plan_.launches[index];
  const std::optional<nvmatrix::Kernel>& kernel = kernels_[index];
  const nvmatrix::NvtxRange range(joined(launch.layers));

  if (launch.blas) nvmatrix::multiply_on_gpu(stream_, product_of(*launch.blas, arguments));
  if (launch.sum) sum_over_ranks(*launch.sum, arguments);
  if (!kernel) return;
  kernels::Parameters<kernels::kMostSlots> parameters{arguments};
  std::ranges::transform(launch.slots, parameters.slots,
                         [&](const Array& array) { return address_of(array, arguments); });
  const int items = launch.by_case ? arguments.cases : launch.blocks;
  const int per_case = launch.by_case ? launch.blocks : 1;
  // A piece that left multiprocessors idle would take no less time.
  const int piece = std::max(ceil_div(items, launch.pieces), ceil_div(target_.multiprocessors, per_case));
  for (int& first = parameters.arguments.first_block; first < items; first += piece) {
    stream_.launch(*kernel,
                   {.x = static_cast<unsigned>(std::min(piece, items - first)),
                    .y = static_cast<unsigned>(per_case),
                    .overlaps_previous = overlaps_ && follows_kernel && first == 0},
                   &parameters);
  }
}

void Runner::launch(Addresses arguments, int steps, int last_cases, bool checked) const {
  bool follows_kernel = false;
  for (arguments.minibatch = 0; arguments.minibatch < steps; ++arguments.minibatch) {
    arguments.all_cases = arguments.minibatch + 1 < steps ? target_.share.minibatch : last_cases;
    arguments.cases = static_cast<int>(target_.share.of(arguments.all_cases));
    for (std::size_t index = 0; index < kernels_.size(); ++index) {
      const Launch& launch = plan_.launches[index];
      if (arguments.cases == 0 && !launch.without_cases) continue;
      try {
        enqueue(index, arguments, follows_kernel && !checked);
        if (checked) stream_.wait();
      } catch (const nvmatrix::DeviceError& error) {
        throw nvmatrix::DeviceError(
            concat("layer '", joined(launch.layers), "', in ", launch.name, ": ", error.what()));
      }
      follows_kernel = launch.is_kernel();
    }
  }
}

// cuBLAS and NCCL set themselves up at their first calls, which a recording is no place for. They write only
// where nothing lasts from one step to the next.
void Runner::warm_up(Addresses arguments) const {
  arguments.cases = target_.minibatch;
  for (std::size_t index = 0; index < kernels_.size(); ++index) {
    if (!kernels_[index]) enqueue(index, arguments, false);
  }
}

const nvmatrix::Recording& Runner::record(const Addresses& arguments, int steps, int last_cases) {
  if (!std::exchange(is_warm_, true)) warm_up(arguments);
  auto found = recordings_.find({steps, last_cases});
  if (found == recordings_.end()) {
    if (recordings_.size() == kMostRecordings) {
      stream_.wait();
      recordings_.clear();
    }
    const nvmatrix::Recording recording =
        stream_.record([&] { launch(arguments, steps, last_cases, false); });
    found = recordings_.emplace(std::pair(steps, last_cases), recording).first;
  }
  return found->second;
}

void Runner::replay(const Addresses& arguments, int steps, int last_cases) {
  if (is_slow()) {
    launch(arguments, steps, last_cases, false);
  } else {
    stream_.replay(record(arguments, steps, last_cases));
  }
}

double Runner::step_seconds() const {
  const Rates& rates = target_.rates;
  double seconds = 0;
  for (const Launch& launch : plan_.launches) {
    seconds += launch.seconds + (kLaunchCycles + launch.bytes / rates.memory / target_.multiprocessors) /
                                    rates.cycles_per_second;
  }
  return seconds;
}

// A watchdog may take a graph for one launch, and such a step gains nothing by it.
bool Runner::is_slow() const { return step_seconds() > kMostLaunchSeconds; }

int Runner::most_steps() const {
  if (plan_.launches.empty()) return kMostStepsInGraph;
  const double steps = std::min(kMostLaunchSeconds / step_seconds(),
                                kMostLaunchesInGraph / static_cast<double>(plan_.launches.size()));
  return static_cast<int>(std::clamp<double>(steps, 1, kMostStepsInGraph));
}

double Runner::microseconds_alone(std::size_t index, const Addresses& arguments) const {
  const nvmatrix::Recording recording = stream_.record([&] {
    for (int i = 0; i < kTimedSteps; ++i) enqueue(index, arguments, false);
  });
  const nvmatrix::Event start(stream_.gpu());
  const nvmatrix::Event end(stream_.gpu());
  stream_.replay(recording);
  stream_.signal(start);
  stream_.replay(recording);
  stream_.signal(end);
  end.wait();
  return 1000.0 * end.milliseconds_since(start) / kTimedSteps;
}

// For each kernel of kTimedSteps + 1 steps.
std::vector<long long> Runner::stamps_of_steps(Addresses arguments) const {
  launch(arguments, 1, arguments.cases, false);
  std::vector<long long> stamps((kTimedSteps + 1) * kernels_.size() * kStampsPerKernel);
  const std::size_t bytes = stamps.size() * sizeof(long long);
  const nvmatrix::Handle on_device = nvmatrix::allocate_device(stream_.gpu(), bytes);
  const nvmatrix::Recording recording = stream_.record([&] {
    for (std::size_t i = 0; i < (kTimedSteps + 1) * kernels_.size(); ++i) {
      arguments.stamps = static_cast<long long*>(on_device.get()) + i * kStampsPerKernel;
      enqueue(i % kernels_.size(), arguments, i > 0 && kernels_[(i - 1) % kernels_.size()]);
    }
  });
  stream_.replay(recording);
  stream_.replay(recording);
  stream_.copy_to_host(stamps.data(), on_device.get(), bytes);
  stream_.wait();
  return stamps;
}

std::vector<KernelProfile> Runner::profile(const Addresses& arguments) const {
  if (kernels_.empty()) return {};
  const std::vector<long long> stamps = stamps_of_steps(arguments);
  const auto mean_interval = [&](std::size_t from, std::size_t to) {
    long long sum = 0;
    for (std::size_t step = 0; step < kTimedSteps; ++step) {
      const std::size_t first = step * kernels_.size() * kStampsPerKernel;
      sum += stamps[first + to] - stamps[first + from];
    }
    return static_cast<double>(sum) / kTimedSteps / 1000;
  };

  std::vector<KernelProfile> profiles(kernels_.size());
  std::size_t next_kernel = kernels_.size();  // the first of the next step, which is never cuBLAS's
  double in_blas = 0;
  for (std::size_t index = kernels_.size(); index-- > 0;) {
    const Launch& launch = plan_.launches[index];
    KernelProfile& profile = profiles[index];
    profile = {launch.name, launch.layers, 0, launch.flops * arguments.cases / target_.minibatch,
               launch.bytes};
    const std::optional<nvmatrix::Kernel>& kernel = kernels_[index];
    if (!kernel) {
      in_blas += profile.microseconds = microseconds_alone(index, arguments);
      continue;
    }
    const std::size_t start = index * kStampsPerKernel;
    const double until_next = mean_interval(start, std::exchange(next_kernel, index) * kStampsPerKernel);
    profile.microseconds = std::max(until_next - std::exchange(in_blas, 0), 0.0);
    profile.registers = kernel->registers();
    profile.occupancy = static_cast<double>(kernel->blocks_per_multiprocessor() * launch.threads) / 32 /
                        most_warps(stream_.gpu().properties().capability);
    for (std::size_t i = 0; launch.stages.size() > 1 && i < launch.stages.size(); ++i) {
      const bool follows_stage = launch.by_case && std::cmp_not_equal(i, launch.early_stages);
      profile.stages.emplace_back(launch.stages[i],
                                  mean_interval(start + (follows_stage ? 1 + i : 0), start + 2 + i));
    }
  }
  return profiles;
}

}  // namespace cudaconv::cuda
