// Writes the kernels of kernels/muon.cuh. Each takes all of a net's Muon matrices side by side.
#pragma once

#include <cstdint>
#include <string>

#include "cudaconv/cuda/weight_jobs.h"

namespace cudaconv::cuda {

// The size of Arguments::muon, which must start as zeros.
std::int64_t muon_bytes(const Graph& graph, const Target& target);

// The type of the matrix in which the update leaves X for the first round.
std::string muon_input(const Graph& graph, ParamId id, const Target& target);

// For those of `params` that use Muon.
void write_muon(const WeightJobs& jobs, std::span<const ParamId> params, std::vector<Launch>& launches);

}  // namespace cudaconv::cuda
