// How fast the GPU is taken to be, in clock cycles of one multiprocessor. The constants are fitted to stage
// times on an H100, and Rates scales those in which GPUs differ.
#pragma once

#include <limits>

#include "nvmatrix/gpu.h"

namespace cudaconv::cuda {

// Of all threads together. Integer and comparison instructions run at half rate.
inline constexpr double kInstructionsPerCycle = 64;
inline constexpr double kMatrixCycles = 1;  // an 8x8 matrix from shared memory
// From L2, while all multiprocessors ask. It grows with their number, and so differs little for each.
inline constexpr double kCachedBytesPerCycle = 28;
inline constexpr double kGlobalLatency = 800;
inline constexpr double kLaunchCycles = 3500;
inline constexpr double kTiledLayerCycles = 15000;  // what the kernels of its own cost a layer
inline constexpr double kNever = std::numeric_limits<double>::infinity();

struct Rates {
  explicit Rates(const nvmatrix::GpuProperties& gpu);

  double product_cycles;   // a 16x8x16 product by mma.sync, on one of four tensor cores
  double flops_per_cycle;  // as a chain reaches them
  // Bytes a cycle, of
  double memory;    // tensors that surely do not fit L2,
  double streamed;  // whole tensors, which may,
  double global;    // and what one kernel of a small net leaves for the next.
  double l2_bytes;  // for each multiprocessor
  double cycles_per_second;
};

}  // namespace cudaconv::cuda
