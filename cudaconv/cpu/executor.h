// Runs a Plan on a pool of threads.
#pragma once

#include <atomic>
#include <vector>

#include "cudaconv/cpu/plan.h"
#include "nvmatrix/thread_pool.h"

namespace cudaconv::cpu {

struct Machine {
  const Graph& graph;
  const Kernels& kernels;
  const ParamStore& store;
  nvmatrix::ThreadPool& pool;
  float* arena;
  const Plan*& prepared;  // the test whose preparations are in the arena, and of the present weights
  // With `debug`, each step starts with NaN in every tensor, which shows up a read of anything unwritten.
  const Settings& settings;
  const std::atomic<bool>& cancelled;
};

Result run_pass(const Machine& machine, const Plan& plan, const Batch& batch, const Pass& pass,
                const std::vector<Rule>& rules);

std::vector<KernelProfile> profile_step(const Machine& machine, const Plan& plan, const Batch& batch,
                                        const Goal& goal);

}  // namespace cudaconv::cpu
