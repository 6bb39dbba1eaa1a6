#include "cudaconv/cuda/tiling.h"

#include <algorithm>
#include <limits>

namespace cudaconv::cuda {
namespace {

// Of 255; the rest hold addresses.
constexpr int kTileRegisters = 176;
constexpr double kGlobalMatrixCycles = 3;
constexpr double kNever = std::numeric_limits<double>::infinity();

// Tensor cores and loads overlap only in part, and least where a scheduler has a single warp.
double overlapped(double multiplying, double loading, int warps) {
  return std::max(multiplying, loading) + (warps > 4 ? 0.25 : 0.5) * std::min(multiplying, loading);
}

int rows_read(int rows, int size, int stride) { return std::min((rows - 1) * stride + size, rows * size); }

// A warp's planes must lie in one group.
bool suits_groups(const Geometry& g, int channels_in_group, int planes) {
  return g.groups == 1 || channels_in_group / 8 % planes == 0;
}

}  // namespace

Tiling tile_convolution(const Geometry& g, Direction direction, bool shared_input, bool shared_weights) {
  const bool forward = direction == Direction::forward;
  const Shape& out = forward ? g.out : g.in;
  const int all_planes = planes_of(out.channels);
  const double steps = 1.0 * ceil_div(forward ? g.channels() : g.filters(), 16) * g.x.size;
  const int stride = forward ? g.y.stride : 1;
  // Rows that lie a stride apart share banks.
  const double conflicts = forward && g.x.stride % 2 == 0 ? 2 : 1;
  Tiling best{.cycles = kNever};
  for (int rows = 1; rows <= std::min(out.height, 8); ++rows) {
    for (int planes = 1; planes <= std::min(all_planes, 8); ++planes) {
      const int registers = planes * (rows * 4 + g.y.size * (shared_weights ? 2 : 4)) + (shared_input ? 0 : 32);
      if (registers > kTileRegisters || !suits_groups(g, out.channels / g.groups, planes)) continue;
      const std::int64_t tasks =
          ceil_div(std::int64_t{ceil_div(out.height, rows)} * out.width, 16) * ceil_div(all_planes, planes);
      const double input = rows_read(rows, g.y.size, stride) * 4 * conflicts;
      const double loading = input * (shared_input ? kMatrixCycles : kGlobalMatrixCycles) +
                             g.y.size * planes * 2 * (shared_weights ? kMatrixCycles : kGlobalMatrixCycles);
      const auto round_of = [&](int warps) {
        const double multiplying = ceil_div(warps, 4) * rows * g.y.size * planes * kProductCycles;
        const double waiting = shared_input && shared_weights ? 0 : kGlobalLatency / 2;
        const double finishing = 150 + ceil_div(warps, 4) * rows * planes * 20;
        return warps == 0 ? 0 : steps * std::max(overlapped(multiplying, warps * loading, warps), waiting) + finishing;
      };
      const std::int64_t full_rounds = tasks / kWarps;
      const double cycles = static_cast<double>(full_rounds) * round_of(kWarps) + round_of(static_cast<int>(tasks % kWarps));
      if (cycles < best.cycles) best = {Members().number("rows", rows).number("planes", planes), cycles};
    }
  }
  return best;
}

Tiling tile_across_cases(const Geometry& g, Direction direction, const Target& target) {
  const bool forward = direction == Direction::forward;
  const Shape& out = forward ? g.out : g.in;
  const int steps = g.taps() * ceil_div(forward ? g.channels() : g.filters(), 16);
  Tiling best{.cycles = kNever};
  for (const int sets : {1, 2, 4}) {
    for (const int planes : {1, 2, 4, 8}) {
      if (!suits_groups(g, out.channels / g.groups, planes)) continue;
      for (const int ways : {1, 2, 4, 8}) {
        const int scratch = ways > 1 ? kWarps * sets * planes * 512 : 0;
        if (scratch > target.shared_bytes) continue;
        const int matrices = sets * 4 + planes * 2;
        const int own_steps = ceil_div(steps, ways);
        const int rounds = ceil_div(own_steps, std::max((kTileRegisters - 16 - sets * planes * 4) / matrices, 1));
        const int tasks = ceil_div(target.minibatch, 16 * sets) * ceil_div(planes_of(out.channels), planes) * out.pixels();
        const int blocks = ceil_div(tasks, kWarps / ways);
        const double loading = 1.0 * kWarps * own_steps * matrices * 128 / kGlobalBytesPerCycle;
        const double finishing = kGlobalLatency * ceil_div(sets * planes, 2 * ways) / 2 + scratch / 64.0;
        const double cycles =
            ceil_div(blocks, target.multiprocessors) * (overlapped(rounds * kGlobalLatency, loading, 4) + finishing);
        if (cycles >= best.cycles) continue;
        best = {.cycles = cycles, .shared_bytes = scratch, .blocks = blocks};
        best.members.number("case_sets", sets)
            .number("planes", planes)
            .number("ways", ways)
            .number("steps_in_flight", ceil_div(own_steps, rounds))
            .number("minibatch", target.minibatch);
      }
    }
  }
  return best;
}

double FilterTile::cycles(int warps, double tasks) const {
  return tasks * (60 + overlapped(ceil_div(warps, 4) * products * kProductCycles, warps * matrices * kMatrixCycles, warps));
}

Members FilterTile::members(int ways) const {
  return Members().number("rows", rows).number("filter_sets", filter_sets).number("stacks", stacks).number("ways", ways);
}

std::vector<FilterTile> filter_tiles(const Geometry& g, bool biased) {
  const int all_stacks = planes_of(g.channels()) * g.x.size;
  std::vector<FilterTile> tiles;
  for (const int rows : {1, 2, 3, 4, 6, 8}) {
    for (int sets = 1; sets <= std::min(ceil_div(g.filters(), 16), 4); ++sets) {
      if (rows > g.out.height || !suits_groups(g, g.filters(), 2 * sets)) continue;
      for (int stacks = 1; stacks <= std::min(all_stacks, 12); ++stacks) {
        const int fragments = sets * (stacks * g.y.size + (biased ? 1 : 0));
        if (4 * (fragments + sets * std::min(rows, g.y.size)) > kTileRegisters) break;
        // A tap that is known only at run time costs an address for every load.
        const double addressing = stacks % g.x.size == 0 ? 1 : 1.25;
        const double matrices = rows * sets * 4 + stacks * rows_read(rows, g.y.size, g.y.stride) * 2 * addressing;
        tiles.push_back({rows, sets, stacks, fragments, 1.0 * rows * fragments, matrices});
      }
    }
  }
  return tiles;
}

std::optional<Tiling> tile_gradient_of_case(const Geometry& g, bool biased, const Target& target) {
  std::optional<Tiling> best;
  for (const FilterTile& tile : filter_tiles(g, biased)) {
    const int tiles =
        ceil_div(planes_of(g.channels()) * g.x.size, tile.stacks) * ceil_div(g.out.channels, 16 * tile.filter_sets);
    const int column_sets = ceil_div(ceil_div(g.out.height, tile.rows) * g.out.width, 16);
    for (int ways = 1; ways * tiles <= kWarps; ways *= 2) {
      const int scratch = tile.scratch_bytes(ways);
      if (scratch > target.shared_bytes / 3) continue;
      const double cycles =
          tile.cycles(ways * tiles, ceil_div(column_sets, ways)) + scratch / 64.0 + 40.0 * tile.fragments / ways;
      if (!best || cycles < best->cycles) best = {tile.members(ways), cycles, scratch, 1, target.minibatch};
    }
  }
  return best;
}

}  // namespace cudaconv::cuda
