#include "cudaconv/cuda/model/estimates.h"

#include "cudaconv/cuda/model/rates.h"

namespace cudaconv::cuda {

// Of one multiprocessor, on the slow side.
constexpr double kFloatFlopsPerCycle = 32;
constexpr double kPlainFlopsPerCycle = 2;

double vector_cycles(const Program& program, const Stage& stage) {
  if (stage.head.result == kNoValue) return 0;
  double instructions = stage.flops > 0 ? 0 : stage.head.instructions;
  for (const EpilogueOp& op : stage.epilogue) instructions += op.instructions;
  return static_cast<double>(vectors_of(program.values[stage.head.result].shape)) * instructions /
         kInstructionsPerCycle;
}

double cycles_on_chip(const Program& program, const Stage& stage, const Target& target) {
  return 500 + vector_cycles(program, stage) + stage.flops / 4096 * target.rates.product_cycles / 4;
}

double seconds_at_most(const Stage& stage, const Target& target) {
  const bool plain = stage.kind == Kind::convolve_plainly || stage.kind == Kind::weight_gradient_plainly;
  const double fast = target.tensor_cores() ? target.rates.flops_per_cycle / 4 : kFloatFlopsPerCycle;
  return stage.flops * target.minibatch / (plain ? kPlainFlopsPerCycle : fast) / target.multiprocessors /
         target.rates.cycles_per_second;
}

}  // namespace cudaconv::cuda
