// How fast the GPU is taken to be, in clock cycles of one multiprocessor. Fitted to stage times on an H100.
#pragma once

#include <limits>

namespace cudaconv::cuda {

inline constexpr double kProductCycles = 6.7;   // a 16x8x16 product by mma.sync, on one of four tensor cores
inline constexpr double kFlopsPerCycle = 3000;  // as a chain reaches them
// Of all threads together. Integer and comparison instructions run at half rate.
inline constexpr double kInstructionsPerCycle = 64;
inline constexpr double kMatrixCycles = 1;            // an 8x8 matrix from shared memory
inline constexpr double kGlobalBytesPerCycle = 28;    // from L2, while all multiprocessors ask
inline constexpr double kStreamedBytesPerCycle = 18;  // of whole tensors, which may not fit L2
inline constexpr double kMemoryBytesPerCycle = 12;    // of tensors that surely do not
inline constexpr double kGlobalLatency = 800;
inline constexpr double kLaunchCycles = 3500;
inline constexpr double kTiledLayerCycles = 15000;  // what the kernels of its own cost a layer
inline constexpr double kNever = std::numeric_limits<double>::infinity();

}  // namespace cudaconv::cuda
