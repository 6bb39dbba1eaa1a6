#include "cudaconv/cuda/model/tiling.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

namespace cudaconv::cuda {
namespace {

// Of 255; the rest hold addresses.
constexpr int kTileRegisters = 196;
constexpr double kLoneProductCycles = 10.72;
constexpr double kGlobalMatrixCycles = 3;
// From L2, when all multiprocessors ask for the same.
constexpr double kWeightBytesPerCycle = 35;
// Between one warpgroup's wgmmas, for its operand from registers. Another warpgroup's can fill the gap.
constexpr double kOperandCycles = 17;

// The warpgroups that share a task, and the steps by which weights are asked for early.
constexpr std::array<std::pair<int, int>, 6> kWaysAndLeads{{{1, 1}, {2, 1}, {1, 2}, {1, 3}, {1, 4}, {1, 5}}};

// Tensor cores and loads overlap only in part, and least where a scheduler has a single warp.
double overlapped(double multiplying, double loading, int warps) {
  return std::max(multiplying, loading) + (warps > 4 ? 0.25 : 0.5) * std::min(multiplying, loading);
}

int rows_read(int rows, int size, int stride) { return std::min((rows - 1) * stride + size, rows * size); }

// A warp's planes must lie in one group.
bool suits_groups(const Geometry& g, int channels_in_group, int planes) {
  return g.groups == 1 || channels_in_group / 8 % planes == 0;
}

// One wgmma of 64 x 16 by `planes` planes, which keeps all four tensor cores busy.
double wgmma_cycles(int planes) { return std::max(planes * 4.5, 19.0); }

// One warp's share of a convolution; see strips.cuh.
struct StripTile {
  const Geometry& g;
  Direction direction;
  bool shared_input;
  Supply supply;
  int rows;
  int planes;
  int ways;
  int ahead;
  double product_cycles;
  bool has_warpgroups;

  [[nodiscard]] bool forward() const { return direction == Direction::forward; }
  [[nodiscard]] int steps() const { return ceil_div(forward() ? g.channels() : g.filters(), 16) * g.x.size; }
  [[nodiscard]] int input_rows() const { return rows_read(rows, g.y.size, forward() ? g.y.stride : 1); }

  [[nodiscard]] int registers(int product_warps) const {
    const int next_rows = steps() > 1 ? 4 * input_rows() : 0;
    const int weights =
        product_warps > 1 ? next_rows : planes * g.y.size * (supply == Supply::shared ? 2 : 2 + 2 * ahead);
    return 4 * (rows * planes + input_rows()) + weights;
  }

  // Of one step, while `warps` warps have work.
  [[nodiscard]] double step_cycles(int product_warps, int warps) const {
    // Pixels that lie an even stride apart share banks.
    const double conflicts = forward() && g.x.stride % 2 == 0 ? 2 : 1;
    const double input = input_rows() * 4 * (shared_input ? conflicts * kMatrixCycles : kGlobalMatrixCycles);
    if (product_warps == 1) {
      const double weights =
          g.y.size * planes * 2 * (supply == Supply::shared ? kMatrixCycles : kGlobalMatrixCycles);
      // A lone warp leaves its tensor core idle between products. With wgmma at hand, that is only in small
      // layers.
      const double lone = has_warpgroups ? product_cycles : std::max(product_cycles, kLoneProductCycles);
      const double multiplying = (warps > 4 ? 2 * product_cycles : lone) * rows * g.y.size * planes;
      const double waiting = !shared_input              ? kGlobalLatency
                             : supply == Supply::global ? kGlobalLatency * 0.7 / ahead
                                                        : 0;
      return std::max({multiplying, warps * (input + weights), waiting}) + 120;
    }
    const int warpgroups = warps / product_warps;
    const int parts = ceil_div(planes, 8);
    const double multiplying = rows * g.y.size * parts * wgmma_cycles(ceil_div(planes, parts));
    const double loading = product_warps * input + rows * g.y.size * planes * 2 * kMatrixCycles;
    const double alone = multiplying + rows * g.y.size * parts * kOperandCycles;
    const double streaming = supply == Supply::ring
                                 ? ways * static_cast<double>(step_bytes(g, direction)) / kWeightBytesPerCycle
                                 : 0;
    const double waiting = supply == Supply::ring ? 150 : 90;
    return std::max({std::max({warpgroups * multiplying, warpgroups * loading, alone}) + waiting, streaming,
                     shared_input ? 0 : kGlobalLatency});
  }

  [[nodiscard]] int exchanged_bytes() const { return ways > 1 ? rows * planes / 2 * kThreads * 16 : 0; }

  [[nodiscard]] double cycles(int product_warps, int band) const {
    const Shape& out = forward() ? g.out : g.in;
    const std::int64_t tasks = ceil_div(std::int64_t{ceil_div(band, rows)} * out.width, 16 * product_warps) *
                               product_warps * ways * ceil_div(planes_of(out.channels), planes);
    const auto round_of = [&](int warps) {
      const double finishing =
          250.0 * ways + exchanged_bytes() / 64.0 + 20.0 * ceil_div(warps, 4) * rows * planes / ways;
      return warps == 0 ? 0 : 1.0 * steps() / ways * step_cycles(product_warps, warps) + finishing;
    };
    const std::int64_t full_rounds = tasks / kWarps;
    const double fetching_code =
        30.0 * rows * planes / ways + (ahead - 1) * 8.0 * g.y.size * planes * (rows + 2);
    return static_cast<double>(full_rounds) * round_of(kWarps) + round_of(static_cast<int>(tasks % kWarps)) +
           fetching_code;
  }
};

}  // namespace

Band::Band(const Geometry& g, Direction direction, int blocks) {
  const bool forward = direction == Direction::forward;
  const Shape& operand = forward ? g.in : g.out;
  rows = ceil_div(forward ? g.out.height : g.in.height, blocks);
  const std::int64_t seen =
      forward ? std::int64_t{rows - 1} * g.y.stride + g.y.size : (rows + g.y.size - 2) / g.y.stride + 1;
  input_rows = static_cast<int>(std::min<std::int64_t>(seen, operand.height));
  bytes = std::int64_t{planes_of(operand.channels)} * (input_rows * operand.width | 1) * 16;
}

std::int64_t step_bytes(const Geometry& g, Direction direction) {
  return std::int64_t{round_up(direction == Direction::forward ? g.out.channels : g.in.channels, 16)} *
         g.y.size * 32;
}

Tiling tile_convolution(const Geometry& g, Direction direction, int band, bool shared_input, Supply supply,
                        const Target& target, std::int64_t room) {
  const int channels = direction == Direction::forward ? g.out.channels : g.in.channels;
  Tiling best{.cycles = kNever};
  for (const int product_warps : {1, kWarpgroupWarps}) {
    if (product_warps == 1 ? supply == Supply::ring
                           : !target.warpgroups || g.groups > 1 || supply == Supply::global)
      continue;
    for (int rows = 1; rows <= std::min(band, 8); ++rows) {
      for (int planes = 1; planes <= std::min(planes_of(channels), product_warps == 1 ? 8 : 16); ++planes) {
        if (!suits_groups(g, channels / g.groups, planes)) continue;
        for (const auto& [ways, ahead] : kWaysAndLeads) {
          const StripTile tile{g,
                               direction,
                               shared_input,
                               supply,
                               rows,
                               planes,
                               ways,
                               ahead,
                               target.rates.product_cycles,
                               target.warpgroups};
          // Only where no warpgroup could stream them are weights in global memory worth the longer code.
          if (ahead > 1 && (target.warpgroups || supply != Supply::global || tile.steps() % ahead != 0))
            continue;
          if (tile.registers(product_warps) > kTileRegisters || tile.exchanged_bytes() > room) continue;
          if (ways > 1 && (product_warps == 1 || planes % 2 != 0 || tile.steps() % 2 != 0)) continue;
          const double cycles = tile.cycles(product_warps, band);
          if (cycles >= best.cycles) continue;
          best = {.shape = StripShape{band, rows, planes, ways, 0, ahead},
                  .cycles = cycles,
                  .shared_bytes = tile.exchanged_bytes(),
                  .product_warps = product_warps};
        }
      }
    }
  }
  return best;
}

Tiling tile_across_cases(const Geometry& g, Direction direction, const Target& target) {
  const bool forward = direction == Direction::forward;
  const Shape& out = forward ? g.out : g.in;
  const int windows = std::min(ceil_div(g.y.size, g.y.stride), g.out.height) *
                      std::min(ceil_div(g.x.size, g.x.stride), g.out.width);
  const int steps = forward ? g.taps() * ceil_div(g.channels(), 16) : windows * ceil_div(g.filters(), 16);
  Tiling best{.cycles = kNever};
  for (const int sets : {1, 2, 3, 4}) {
    for (const int planes : {1, 2, 4, 8}) {
      if (!suits_groups(g, out.channels / g.groups, planes)) continue;
      for (const int ways : {1, 2, 4, 8}) {
        const int scratch = ways > 1 ? kWarps * sets * planes * 512 : 0;
        if (scratch > target.shared_bytes) continue;
        const int matrices = sets * 4 + planes * 2;
        const int own_steps = ceil_div(steps, ways);
        const int rounds =
            ceil_div(own_steps, std::max((kTileRegisters - 36 - sets * planes * 4) / matrices, 1));
        const int tasks =
            ceil_div(target.minibatch, 16 * sets) * ceil_div(planes_of(out.channels), planes) * out.pixels();
        const int blocks = ceil_div(tasks, kWarps / ways);
        const double loading = 1.0 * kWarps * own_steps * matrices * 128 / target.rates.global;
        const double finishing = kGlobalLatency * ceil_div(sets * planes, 2 * ways) / 2 + scratch / 64.0;
        const double cycles = ceil_div(blocks, target.multiprocessors) *
                              (overlapped(rounds * kGlobalLatency, loading, 4) + finishing);
        if (cycles >= best.cycles) continue;
        best = {AcrossShape{sets, planes, ways, ceil_div(own_steps, rounds)}, cycles, scratch, blocks};
      }
    }
  }
  return best;
}

double FilterTile::cycles(int warps, double tasks) const {
  const double all_multiplying = std::max(ceil_div(warps, 4) * multiplying, multiplying_alone);
  if (product_warps == 1)
    return tasks * (100 + std::max(all_multiplying, warps * loading) +
                    0.15 * std::min(all_multiplying, warps * loading));
  return tasks * (200 + 1.1 * std::max({all_multiplying, warps * loading,
                                        multiplying + 400 + product_warps * loading / 2}));
}

std::vector<FilterTile> filter_tiles(const Geometry& g, bool biased, const Target& target) {
  const int all_stacks = planes_of(g.channels()) * g.x.size;
  std::vector<FilterTile> tiles;
  for (const int rows : {1, 2, 3, 4, 6, 8}) {
    for (int sets = 1; sets <= std::min(ceil_div(g.filters(), 16), 4); ++sets) {
      if (rows > g.out.height || !suits_groups(g, g.filters(), 2 * sets)) continue;
      for (int stacks = 1; stacks <= std::min(all_stacks, 12); ++stacks) {
        const int fragments = sets * (stacks * g.y.size + (biased ? 1 : 0));
        const int registers = 4 * (fragments + sets * std::min(rows, g.y.size) + stacks);
        if (registers > kTileRegisters) break;
        // A tap that is known only at run time costs an address for every load.
        const double addressing = stacks % g.x.size == 0 ? 1 : 1.25;
        const double matrices =
            rows * sets * 4 + stacks * round_up(rows_read(rows, g.y.size, g.y.stride), 2) * 2 * addressing;
        tiles.push_back({1, rows, 2 * sets, stacks, fragments, g.out.width,
                         rows * fragments * target.rates.product_cycles, matrices * kMatrixCycles,
                         registers + (addressing > 1 ? 3 * stacks : 0),
                         rows * fragments * kLoneProductCycles});
      }
    }
  }
  return tiles;
}

std::vector<FilterTile> warpgroup_filter_tiles(const Geometry& g, bool biased) {
  std::vector<FilterTile> tiles;
  for (int rows = 1; g.groups == 1 && rows <= 8; ++rows) {
    for (int planes = 2; g.out.height % rows == 0 && planes <= std::min(planes_of(g.out.channels), 8);
         ++planes) {
      for (int pairs = 1; (pairs - 1) * 8 < planes_of(g.in.channels) * g.x.size; ++pairs) {
        const int fragments = pairs * g.y.size * planes + (biased ? 1 : 0);
        const int input_rows = pairs * rows_read(rows, g.y.size, g.y.stride);
        if (4 * (fragments + input_rows) > kTileRegisters + 8) break;
        const int products = rows * pairs * g.y.size;
        tiles.push_back({kWarpgroupWarps, rows, planes, 8 * pairs, fragments,
                         rows == 1 ? g.out.width : round_up(g.out.width, 8), products * wgmma_cycles(planes),
                         (input_rows * 4 + products * planes / 2.0) * kMatrixCycles});
      }
    }
  }
  return tiles;
}

std::optional<Tiling> tile_gradient_of_case(const Geometry& g, bool biased, const Target& target) {
  std::optional<Tiling> best;
  for (const FilterTile& tile : filter_tiles(g, biased, target)) {
    const int tiles = ceil_div(planes_of(g.channels()) * g.x.size, tile.stacks) *
                      ceil_div(planes_of(g.out.channels), tile.planes);
    for (int ways = 1; ways * tiles <= kWarps; ways *= 2) {
      const int scratch = tile.scratch_bytes(ways);
      if (scratch > target.shared_bytes / 3) continue;
      const double cycles = tile.cycles(ways * tiles, ceil_div(tile.column_sets(g.out.height), ways)) +
                            scratch / 64.0 + 40.0 * tile.fragments / ways;
      if (!best || cycles < best->cycles) best = {tile.shape(ways), cycles, scratch, 1, target.minibatch};
    }
  }
  return best;
}

}  // namespace cudaconv::cuda
