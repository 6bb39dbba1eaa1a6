// A Plan, compiled and loaded: launches its kernels, one by one or as recorded graphs.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "cudaconv/cuda/kernels/arguments.cuh"
#include "cudaconv/cuda/plan.h"
#include "nvmatrix/gpu.h"

namespace cudaconv::cuda {

class Runner {
 public:
  // `binaries` has one for each launch that is a kernel. `gpus` may be null without ranks.
  Runner(Plan plan, std::span<const nvmatrix::Binary> binaries, const Target& target,
         const nvmatrix::Stream& stream, const nvmatrix::GpuGroup* gpus);

  [[nodiscard]] const Plan& plan() const { return plan_; }

  // Runs `steps` minibatches, of which the last has `last_cases` over all the ranks. Recordings hold the
  // arguments' pointers, so forget them if one changes.
  void replay(const kernels::Arguments& arguments, int steps, int last_cases);
  // Only records them, unless that has been done.
  const nvmatrix::Recording& record(const kernels::Arguments& arguments, int steps, int last_cases);
  void forget_recordings() { recordings_.clear(); }
  // The same without a graph. With `checked`, waits for each kernel and names the one that fails.
  void launch(kernels::Arguments arguments, int steps, int last_cases, bool checked) const;

  // Times the kernels in whole steps, where they meet the caches and their neighbours as they do in training.
  [[nodiscard]] std::vector<KernelProfile> profile(const kernels::Arguments& arguments) const;

 private:
  // Where the sums over the ranks run, beside the kernels.
  struct SideStream {
    const nvmatrix::GpuGroup& gpus;
    nvmatrix::Stream stream;
    nvmatrix::Event parted;
    nvmatrix::Event summed;
  };

  void warm_up(kernels::Arguments arguments) const;
  void enqueue(std::size_t index, kernels::Arguments arguments, bool follows_kernel) const;
  void sum_over_ranks(const RankSum& sum, const kernels::Arguments& arguments) const;
  [[nodiscard]] double microseconds_alone(std::size_t index, const kernels::Arguments& arguments) const;
  [[nodiscard]] std::vector<long long> stamps_of_steps(kernels::Arguments arguments) const;

  Plan plan_;
  Target target_;
  const nvmatrix::Stream& stream_;
  std::vector<std::optional<nvmatrix::Kernel>> kernels_;
  nvmatrix::Handle tables_;
  std::map<std::pair<int, int>, nvmatrix::Recording> recordings_;
  std::optional<SideStream> side_;
  bool is_warm_ = false;
};

}  // namespace cudaconv::cuda
