// A Plan, compiled and loaded: launches its kernels, one by one or as recorded graphs.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cudaconv/cuda/ir/plan.h"
#include "cudaconv/cuda/kernels/common/arguments.cuh"
#include "cudaconv/cuda/model/target.h"
#include "nvmatrix/blas.h"
#include "nvmatrix/gpu.h"

namespace cudaconv::cuda {

// Enough for a CIFAR-10 batch in one graph.
inline constexpr int kMostStepsInGraph = 128;

// With the memories that only a kernel's slots point into.
struct Addresses : kernels::Arguments {
  char* arena;
  char* packed;
  char* muon;
};

// By their text and their shared memory.
using LoadedKernels = std::map<std::pair<std::string, int>, nvmatrix::Kernel>;

class Runner {
 public:
  // `gpus` may be null without ranks.
  Runner(Plan plan, const Target& target, const nvmatrix::Stream& stream, const nvmatrix::GpuGroup* gpus);

  [[nodiscard]] const Plan& plan() const { return plan_; }
  // Before anything runs.
  void take_kernels(const LoadedKernels& loaded);
  [[nodiscard]] bool has_kernels() const { return kernels_.size() == plan_.launches.size(); }

  // In one replay.
  [[nodiscard]] int most_steps() const;
  // Runs `steps` minibatches, of which the last has `last_cases` over all the ranks. Recordings hold the
  // arguments' pointers, so forget them if one changes.
  void replay(const Addresses& arguments, int steps, int last_cases);
  // Only records them, unless that has been done.
  const nvmatrix::Recording& record(const Addresses& arguments, int steps, int last_cases);
  void forget_recordings() { recordings_.clear(); }
  // The same without a graph. With `checked`, waits for each kernel and names the one that fails.
  void launch(Addresses arguments, int steps, int last_cases, bool checked) const;

  // Times the kernels in whole steps, where they meet the caches and their neighbours as they do in training.
  [[nodiscard]] std::vector<KernelProfile> profile(const Addresses& arguments) const;

 private:
  // Where the sums over the ranks run, beside the kernels.
  struct SideStream {
    const nvmatrix::GpuGroup& gpus;
    nvmatrix::Stream stream;
    nvmatrix::Event parted;
    nvmatrix::Event summed;
  };

  [[nodiscard]] char* address_of(const Array& array, const Addresses& arguments) const;
  [[nodiscard]] nvmatrix::Product product_of(const BlasCall& call, const Addresses& arguments) const;
  [[nodiscard]] double step_seconds() const;
  [[nodiscard]] bool is_slow() const;
  void warm_up(Addresses arguments) const;
  void enqueue(std::size_t index, const Addresses& arguments, bool follows_kernel) const;
  void sum_over_ranks(const RankSum& sum, const Addresses& arguments) const;
  [[nodiscard]] double microseconds_alone(std::size_t index, const Addresses& arguments) const;
  [[nodiscard]] std::vector<long long> stamps_of_steps(Addresses arguments) const;

  Plan plan_;
  Target target_;
  const nvmatrix::Stream& stream_;
  std::vector<std::optional<nvmatrix::Kernel>> kernels_;
  nvmatrix::Handle tables_;
  std::map<std::pair<int, int>, nvmatrix::Recording> recordings_;
  std::optional<SideStream> side_;
  bool is_warm_ = false;
  // A graph can hold a programmatic dependent launch only since CUDA 12.3.
  bool overlaps_ = target_.hopper && nvmatrix::driver_version() >= 12030;
};

}  // namespace cudaconv::cuda
