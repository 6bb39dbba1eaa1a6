// The GPU backend's entry points.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "cudaconv/cuda/ir/plan.h"
#include "cudaconv/runtime/engine.h"
#include "nvmatrix/gpu.h"

namespace cudaconv::cuda {

std::unique_ptr<Backend> make_backend(const Graph& graph, const Settings& settings, ParamStore& store);

// The kernels that an Engine with these goals will load, if it `learns` in one of them or in another. Opens
// no context.
std::unique_ptr<nvmatrix::Compilation> compile_ahead(const Graph& graph, const Settings& settings,
                                                     std::span<const Goal> goals, bool learns);

// Beyond the ParamStore.
std::size_t memory_needed(const Graph& graph, const Settings& settings, std::span<const Goal> goals,
                          const nvmatrix::GpuProperties& gpu);

// That of the settings, as their `as_gpu` leaves it.
nvmatrix::GpuProperties planned_gpu(const Settings& settings);

// What `gpu` would run. Needs no GPU.
std::vector<Launch> planned_launches(const Graph& graph, const Settings& settings, const Goal& goal,
                                     const nvmatrix::GpuProperties& gpu);
std::string describe_plan(const Graph& graph, const Settings& settings, const Goal& goal,
                          const nvmatrix::GpuProperties& gpu);

}  // namespace cudaconv::cuda
