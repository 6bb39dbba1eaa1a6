// Rough times of the stages that work by case, in clock cycles of one multiprocessor.
#pragma once

#include "cudaconv/cuda/ir/program.h"
#include "cudaconv/cuda/model/target.h"

namespace cudaconv::cuda {

// For one case: the head's instructions unless it runs on tensor cores, and the epilogue's.
double vector_cycles(const Program& program, const Stage& stage);

// For one case, with all operands in shared memory.
double cycles_on_chip(const Program& program, const Stage& stage, const Target& target);

// What its products may take for a whole minibatch. Nothing else comes near a watchdog's two seconds.
double seconds_at_most(const Stage& stage, const Target& target);
inline constexpr double kMostLaunchSeconds = 0.25;

}  // namespace cudaconv::cuda
