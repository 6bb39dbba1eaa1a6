#include "cudaconv/cuda/estimates.h"

#include "cudaconv/cuda/tiling.h"

namespace cudaconv::cuda {
namespace {

// Of all threads together. Integer and comparison instructions run at half rate.
constexpr double kInstructionsPerCycle = 64;

}  // namespace

double cell_cycles(const Program& program, const Stage& stage) {
  if (stage.head.result == kNoValue) return 0;
  double instructions = stage.flops > 0 ? 0 : stage.head.instructions;
  for (const Call& link : stage.links) instructions += link.instructions;
  return static_cast<double>(cells_of(program.values[stage.head.result].shape)) * instructions /
         kInstructionsPerCycle;
}

double cycles_on_chip(const Program& program, const Stage& stage) {
  return 500 + cell_cycles(program, stage) + stage.flops / 4096 * kProductCycles / 4;
}

}  // namespace cudaconv::cuda
