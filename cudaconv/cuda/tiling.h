// The cost model that cuts tensor-core work into warps' tiles. Times are in clock cycles of one
// multiprocessor.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "cudaconv/cuda/program.h"

namespace cudaconv::cuda {

// Fitted to stage times on an H100.
inline constexpr double kProductCycles = 6.7;  // a 16x8x16 product by mma.sync, on one of four tensor cores
inline constexpr double kMatrixCycles = 1;     // an 8x8 matrix from shared memory
inline constexpr double kGlobalBytesPerCycle = 28;  // from L2, while all multiprocessors ask
inline constexpr double kGlobalLatency = 800;
inline constexpr double kNever = std::numeric_limits<double>::infinity();

struct Tiling {
  Members members;
  double cycles = 0;
  int shared_bytes = 0;
  int blocks = 1;
  int splits = 1;
  int team = 1;      // warps that multiply together
  std::string note;  // for people
};

// Where a convolution finds its weights. Only teams can use a ring.
enum class Supply : std::uint8_t { global, shared, ring };

// The rows of a convolution's result that one of `blocks` blocks makes, and the rows of its operand for them.
struct Band {
  Band(const Geometry& g, Direction direction, int blocks);

  int rows;
  int input_rows;
  std::int64_t bytes;
};

// What one step of a convolution takes from a ring.
std::int64_t step_bytes(const Geometry& g, Direction direction);

// For `band` rows of the result. The Tiling's shared_bytes, at most `room`, are for teams to exchange sums.
Tiling tile_convolution(const Geometry& g, Direction direction, int band, bool shared_input, Supply supply,
                        const Target& target, std::int64_t room = 0);
Tiling tile_across_cases(const Geometry& g, Direction direction, const Target& target);

// One team's share of a convolution's weight gradient; see filter_sums.cuh and team_sums.cuh.
struct FilterTile {
  int team = 1;
  int rows = 1;
  int planes = 2;
  int stacks = 1;
  int fragments = 0;  // in each warp
  int walked_width = 0;
  // What one warp spends on 16 columns of a strip.
  double multiplying = 0;
  double loading = 0;

  [[nodiscard]] int column_sets(int band) const { return ceil_div(ceil_div(band, rows) * walked_width, 16); }
  // For `warps` warps that each take `tasks` such sets of columns.
  [[nodiscard]] double cycles(int warps, double tasks) const;
  [[nodiscard]] int scratch_bytes(int ways) const { return ways > 1 ? kWarps * fragments * 512 : 0; }
  [[nodiscard]] Members members(int ways) const;
};

// Those that fit the registers.
std::vector<FilterTile> filter_tiles(const Geometry& g, bool biased);
std::vector<FilterTile> team_filter_tiles(const Geometry& g, bool biased);

// Nothing if one block's registers cannot hold all the sums.
std::optional<Tiling> tile_gradient_of_case(const Geometry& g, bool biased, const Target& target);

}  // namespace cudaconv::cuda
