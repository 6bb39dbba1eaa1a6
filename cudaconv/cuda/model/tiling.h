// The cost model that cuts tensor-core work into warps' tiles. Times are in clock cycles of one
// multiprocessor.
#pragma once

#include <cstdint>

#include <optional>
#include <vector>

#include "cudaconv/cuda/ir/program.h"
#include "cudaconv/cuda/ir/tiling.h"
#include "cudaconv/cuda/model/rates.h"
#include "cudaconv/cuda/model/target.h"

namespace cudaconv::cuda {

// Where a convolution finds its weights. Only warpgroups can use a ring.
enum class Supply : std::uint8_t { global, shared, ring };

// The rows of a convolution's result that one of `blocks` blocks makes, and the rows of its operand for them.
struct Band {
  Band(const Geometry& g, Direction direction, int blocks);

  int rows;
  int input_rows;
  std::int64_t bytes;
};

// Of kernels/common/copies.cuh: the vectors that a thread copies in one turn, of two kinds of operand.
inline int copy_rounds(std::int64_t bytes, std::int64_t other_bytes) {
  return static_cast<int>(ceil_div(bytes, kThreads * 16) + ceil_div(other_bytes, kThreads * 16));
}
inline constexpr double kCopyRoundCycles = 35;

// What one step of a convolution takes from a ring.
std::int64_t step_bytes(const Geometry& g, Direction direction);

// For `band` rows of the result. The Tiling's shared_bytes, at most `room`, are for warpgroups to exchange
// sums.
Tiling tile_convolution(const Geometry& g, Direction direction, int band, bool shared_input, Supply supply,
                        const Target& target, std::int64_t room = 0);
Tiling tile_across_cases(const Geometry& g, Direction direction, const Target& target);

// One warpgroup's share of a convolution's weight gradient; see filter_sums.cuh and warpgroup_sums.cuh.
struct FilterTile {
  int product_warps = 1;
  int rows = 1;
  int planes = 2;
  int stacks = 1;
  int fragments = 0;  // in each warp
  int walked_width = 0;
  // What one warp spends on 16 columns of a strip.
  double multiplying = 0;
  double loading = 0;
  int registers = 0;             // with the addresses of taps that are known only at run time
  double multiplying_alone = 0;  // at the least, with no other warp to fill its gaps

  [[nodiscard]] int column_sets(int band) const { return ceil_div(ceil_div(band, rows) * walked_width, 16); }
  // For `warps` warps that each take `tasks` such sets of columns.
  [[nodiscard]] double cycles(int warps, double tasks) const;
  [[nodiscard]] int scratch_bytes(int ways) const { return ways > 1 ? kWarps * fragments * 512 : 0; }
  [[nodiscard]] FilterShape shape(int ways) const { return {rows, planes, stacks, ways}; }
};

// Those that fit the registers.
std::vector<FilterTile> filter_tiles(const Geometry& g, bool biased, const Target& target);
std::vector<FilterTile> warpgroup_filter_tiles(const Geometry& g, bool biased);

// Nothing if one block's registers cannot hold all the sums.
std::optional<Tiling> tile_gradient_of_case(const Geometry& g, bool biased, const Target& target);

}  // namespace cudaconv::cuda
