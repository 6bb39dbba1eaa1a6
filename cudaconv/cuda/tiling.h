// The cost model that cuts tensor-core work into warps' tiles. Times are in clock cycles of one multiprocessor.
#pragma once

#include <optional>

#include "cudaconv/cuda/program.h"

namespace cudaconv::cuda {

// Measured on an H100. Only their ratios matter, and those differ little between GPUs.
inline constexpr double kProductCycles = 6.4;      // a 16x8x16 product, on one of four tensor cores
inline constexpr double kMatrixCycles = 1;         // an 8x8 matrix from shared memory
inline constexpr double kGlobalBytesPerCycle = 28;  // from L2, while all multiprocessors ask
inline constexpr double kGlobalLatency = 800;

struct Tiling {
  Members members;
  double cycles = 0;
  int shared_bytes = 0;
  int blocks = 1;
  int splits = 1;
};

Tiling tile_convolution(const Geometry& g, Direction direction, bool shared_input, bool shared_weights);
Tiling tile_across_cases(const Geometry& g, Direction direction, const Target& target);

// One warp's share of a convolution's weight gradient; see weight_gradient.cuh.
struct FilterTile {
  int rows = 1;
  int filter_sets = 1;
  int stacks = 1;
  int fragments = 0;
  // For 16 columns of a strip.
  double products = 0;
  double matrices = 0;

  // For `warps` warps that each take `tasks` such sets of columns.
  [[nodiscard]] double cycles(int warps, double tasks) const;
  [[nodiscard]] int scratch_bytes(int ways) const { return ways > 1 ? kWarps * fragments * 512 : 0; }
  [[nodiscard]] Members members(int ways) const;
};

// Those that fit the registers.
std::vector<FilterTile> filter_tiles(const Geometry& g, bool biased);

// Nothing if one block's registers cannot hold all the sums.
std::optional<Tiling> tile_gradient_of_case(const Geometry& g, bool biased, const Target& target);

}  // namespace cudaconv::cuda
