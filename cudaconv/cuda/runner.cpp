#include "cudaconv/cuda/runner.h"

#include <algorithm>

#include "cudaconv/cuda/kernel_text.h"
#include "nvmatrix/blas.h"
#include "nvmatrix/error.h"
#include "nvmatrix/nvtx.h"

namespace cudaconv::cuda {
namespace {

using nvmatrix::concat;

// Batches of ever new sizes must not fill the memory with graphs.
constexpr std::size_t kMostRecordings = 8;
constexpr int kTimedLaunches = 20;
constexpr int kMostWarps = 64;

nvmatrix::Product product_of(const BlasCall& call, const kernels::Arguments& arguments) {
  const auto floats = [](char* base, std::int64_t offset) { return reinterpret_cast<float*>(base + offset); };
  float* x = floats(arguments.arena, call.input_offset);
  float* y = floats(arguments.arena, call.output_offset);
  float* w = floats(call.of_weights ? arguments.arena : arguments.weights, call.weights_offset);
  const std::int64_t cases = arguments.cases;
  if (call.of_weights) {
    return {call.inputs, call.outputs, cases, {x, call.input_stride, true}, {y, call.output_stride}, w, call.outputs};
  }
  if (call.backward) {
    return {cases, call.inputs, call.outputs, {y, call.output_stride}, {w, call.outputs, true}, x, call.input_stride};
  }
  return {cases, call.outputs, call.inputs, {x, call.input_stride}, {w, call.outputs}, y, call.output_stride};
}

}  // namespace

Runner::Runner(Plan plan, std::span<const nvmatrix::Binary> binaries, const Target& target, const nvmatrix::Stream& stream)
    : plan_(std::move(plan)),
      target_(target),
      stream_(stream),
      blas_is_warm_(std::ranges::none_of(plan_.launches, [](const Launch& launch) { return launch.blas.has_value(); })) {
  auto binary = binaries.begin();
  for (const Launch& launch : plan_.launches) {
    std::optional<nvmatrix::Kernel>& kernel = kernels_.emplace_back();
    if (!launch.blas) kernel.emplace(stream.gpu(), *binary++, launch.source.name, kThreads, launch.shared_bytes);
  }
  if (plan_.tables.empty()) return;
  tables_ = nvmatrix::allocate_device(stream.gpu(), plan_.tables.size());
  stream.copy_to_device(tables_.get(), plan_.tables.data(), plan_.tables.size());
}

void Runner::enqueue(std::size_t index, kernels::Arguments arguments, bool follows_kernel) const {
  const Launch& launch = plan_.launches[index];
  const std::optional<nvmatrix::Kernel>& kernel = kernels_[index];
  const nvmatrix::NvtxRange range(joined(launch.layers));
  arguments.tables = static_cast<char*>(tables_.get());
  if (launch.blas) nvmatrix::multiply_on_gpu(stream_, product_of(*launch.blas, arguments));
  if (!kernel) return;
  const auto blocks = static_cast<unsigned>(launch.blocks);
  stream_.launch(*kernel,
                 {.x = launch.by_case ? static_cast<unsigned>(arguments.cases) : blocks,
                  .y = launch.by_case ? blocks : 1,
                  .overlaps_previous = target_.hopper && follows_kernel},
                 &arguments);
}

void Runner::launch(kernels::Arguments arguments, int steps, int last_cases, bool checked) const {
  bool follows_kernel = false;
  for (arguments.minibatch = 0; arguments.minibatch < steps; ++arguments.minibatch) {
    arguments.cases = arguments.minibatch + 1 < steps ? target_.minibatch : last_cases;
    for (std::size_t index = 0; index < kernels_.size(); ++index) {
      const Launch& launch = plan_.launches[index];
      try {
        enqueue(index, arguments, follows_kernel && !checked);
        if (checked) stream_.wait();
      } catch (const nvmatrix::DeviceError& error) {
        throw nvmatrix::DeviceError(concat("layer '", joined(launch.layers), "', in ", launch.source.name, ": ", error.what()));
      }
      follows_kernel = !launch.blas;
    }
  }
}

void Runner::replay(const kernels::Arguments& arguments, int steps, int last_cases) {
  // cuBLAS sets itself up at its first product, which it cannot do inside a recording.
  if (!std::exchange(blas_is_warm_, true)) {
    launch(arguments, steps, last_cases, false);
    return;
  }
  auto found = recordings_.find({steps, last_cases});
  if (found == recordings_.end()) {
    if (recordings_.size() == kMostRecordings) {
      stream_.wait();
      recordings_.clear();
    }
    const nvmatrix::Recording recording = stream_.record([&] { launch(arguments, steps, last_cases, false); });
    found = recordings_.emplace(std::pair(steps, last_cases), recording).first;
  }
  stream_.replay(found->second);
}

double Runner::microseconds(std::size_t index, const kernels::Arguments& arguments) const {
  enqueue(index, arguments, false);
  const nvmatrix::Recording recording = stream_.record([&] {
    for (int i = 0; i < kTimedLaunches; ++i) enqueue(index, arguments, i > 0);
  });
  const nvmatrix::Event start(stream_.gpu());
  const nvmatrix::Event end(stream_.gpu());
  stream_.replay(recording);
  stream_.signal(start);
  stream_.replay(recording);
  stream_.signal(end);
  end.wait();
  return 1000.0 * end.milliseconds_since(start) / kTimedLaunches;
}

std::vector<KernelProfile> Runner::profile(kernels::Arguments arguments) const {
  long long* const stamps = std::exchange(arguments.stamps, nullptr);
  std::vector<KernelProfile> profiles;
  for (std::size_t index = 0; index < kernels_.size(); ++index) {
    const Launch& launch = plan_.launches[index];
    const double share = static_cast<double>(arguments.cases) / target_.minibatch;
    KernelProfile& profile = profiles.emplace_back(KernelProfile{
        launch.source.name, launch.layers, microseconds(index, arguments), launch.flops * share, launch.bytes});
    if (const std::optional<nvmatrix::Kernel>& kernel = kernels_[index]) {
      profile.registers = kernel->registers();
      profile.occupancy = static_cast<double>(kernel->blocks_per_multiprocessor() * kWarps) / kMostWarps;
    }
    if (!launch.by_case || launch.stages.size() == 1) continue;

    kernels::Arguments stamping = arguments;
    stamping.stamps = stamps;
    enqueue(index, stamping, false);
    std::vector<long long> ticks(launch.stages.size() + 1);
    stream_.copy_to_host(ticks.data(), stamps, ticks.size() * sizeof(long long));
    stream_.wait();
    const double per_tick = profile.microseconds / static_cast<double>(std::max(ticks.back() - ticks.front(), 1LL));
    for (std::size_t i = 0; i < launch.stages.size(); ++i) {
      profile.stages.emplace_back(launch.stages[i], per_tick * static_cast<double>(ticks[i + 1] - ticks[i]));
    }
  }
  return profiles;
}

}  // namespace cudaconv::cuda
