#include "cudaconv/cuda/model/plane_tiling.h"

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "cudaconv/cuda/model/rates.h"
#include "cudaconv/ir/arithmetic.h"
#include "nvmatrix/text.h"

namespace cudaconv::cuda {
namespace {

constexpr int kMostRows = 8;
// Elsewhere than on capability 9.0, more rows would spill, and so would both gradients in one warp.
constexpr int kMostRowsWithoutWarpgroups = 4;
constexpr int kMostUnits = 64;
// Of the weight gradient, in each lane.
constexpr int kMostSums = 128;
constexpr int kMostSumsBesideOtherBlocks = 50;
constexpr int kMostSumsBesideResults = 25;
// Of the L2 cache. More would push what has been prefetched out of it.
constexpr double kMostPrefetchedShare = 0.375;
constexpr int kFarthestReach = 1 << 12;

// As in convolve_planes.cuh.
struct Stencil {
  Stencil(const Taps& window, bool backward)
      : size(window.size),
        reach(window.reach()),
        step(backward ? 1 : window.stride),
        spread(backward ? window.stride : 1),
        first(backward ? -window.start - reach : window.start) {}

  [[nodiscard]] int pixels_for(int results) const {
    return floor_div((results - 1) * step + first + reach, spread) + floor_div(-first, spread) + 1;
  }

  int size;
  int reach;
  int step;
  int spread;
  int first;
};

int sums_in_lane(const Geometry& g) { return g.taps() * (g.channels() == 1 ? 1 : 2); }

// The least length from `least` on for which `times` of them end in the banks where a row of `row` would.
int padded(int least, int times, int row) {
  for (int length = least; length < least + 8; ++length) {
    if ((length * times - row) % 8 == 0) return length;
  }
  return least;
}

}  // namespace

bool suits_plane_tiles(const Geometry& g, const Target& target) {
  const auto is_near = [](const Taps& window) {
    return std::max({window.stride, window.reach(), window.start, -window.start}) <= kFarthestReach;
  };
  return g.groups > 1 && !g.local && g.channels() == g.filters() && 8 % g.channels() == 0 &&
         sums_in_lane(g) <= kMostSums && is_near(g.y) && is_near(g.x) &&
         std::max({g.in.height, g.in.width, g.out.height, g.out.width}) <= kFarthestReach &&
         tile_planes(g, Direction::forward, false, target).cycles < kNever &&
         tile_planes(g, Direction::backward, true, target).cycles < kNever;
}

Tiling tile_planes(const Geometry& g, Direction direction, bool with_weights, const Target& target) {
  const bool backward = direction != Direction::forward;
  const Shape& operand = backward ? g.out : g.in;
  const Shape& result = backward ? g.in : g.out;
  const Stencil y(g.y, backward);
  const Stencil x(g.x, backward);
  const int planes = planes_of(result.channels);
  const int passes = with_weights ? 2 : 1;
  const int by_registers = !with_weights ? 3 : sums_in_lane(g) <= kMostSumsBesideOtherBlocks ? 2 : 1;
  const int least_pitch =
      std::max((result.width - 1) * x.step + x.first + x.reach, (operand.width - 1) * x.spread) + 1 -
      std::min(x.first, 0);
  const double most_prefetched = kMostPrefetchedShare * target.rates.l2_bytes;
  Tiling best{.cycles = kNever};

  const auto offer = [&](int rows, int strips, int units) {
    const int band = rows * strips;
    const int strip_rows = rows * y.step / y.spread;
    const int pitch = strips > 1 ? padded(least_pitch, strip_rows, result.width * x.step) : least_pitch;
    const std::int64_t held = std::int64_t{std::max(y.pixels_for(band), 1)} * pitch;
    if (held * units * 16 > target.shared_bytes) return;
    const int unit_vectors =
        padded(static_cast<int>(held), 1, (strips - 1) * strip_rows * pitch + result.width * x.step);
    const int bytes = std::max({g.taps() * 128 + units * unit_vectors * 16, kWarps * 64,
                                with_weights ? kWarps * g.taps() * g.channels() * 32 : 0});
    const int residents = std::min(by_registers, (target.shared_bytes + 1024) / (bytes + 1024));
    if (residents < 1) return;

    const int bands = ceil_div(result.height, band);
    const double staged = 1.0 * units * std::min(y.pixels_for(band), operand.height) * operand.width;
    const double results = 1.0 * units * std::min(band, result.height) * result.width;
    const double prefetched = (staged * passes + results * (passes - 1)) * 16 * residents;
    const double crowding = std::max(prefetched / most_prefetched, 1.0);
    const int tasks = ceil_div(units * strips * result.width, 16);
    const double products = 1.0 * passes * rows * y.size / y.spread * ceil_div(x.size, 2);
    const double matrices = 2.0 * passes * y.pixels_for(rows) * x.size * std::gcd(x.step, 8) + g.taps();
    const double instructions = 100 + products + passes * (rows * 45.0 + g.taps());
    const double moving = crowding * (staged + results) * passes * 16 / target.rates.memory;
    const double working =
        staged * passes * 0.5 +
        tasks * std::max({products * target.rates.product_cycles / 4, matrices, instructions / 4});
    const double alone =
        (1 + staged / kThreads / 4) * kGlobalLatency / 2 +
        ceil_div(tasks, kWarps) * (passes * kGlobalLatency / 4 + 3 * instructions + 8 * products);

    const std::int64_t tiles = ceil_div(std::int64_t{target.minibatch} * bands, units);
    const int slots = target.multiprocessors * residents;
    for (const int waves : {1, 2, 3, 4, 6, 8}) {
      const std::int64_t own_tiles = ceil_div(tiles, std::max(waves * slots / planes, 1));
      const auto splits = static_cast<int>(ceil_div(tiles, own_tiles));
      const int blocks = planes * splits;
      const double together = std::min(residents, ceil_div(blocks, target.multiprocessors));
      const double sharing = 1.0 * blocks / ceil_div(blocks, slots) / target.multiprocessors;
      const double tile =
          std::max({alone, together * working, sharing * moving}) + 0.2 * (alone + together * working);
      const double cycles =
          ceil_div(blocks, slots) * (static_cast<double>(own_tiles) * tile + passes * 1.5 * kGlobalLatency) +
          splits * 4.0;
      if (cycles >= best.cycles) continue;
      best = {.shape = PlaneShape{rows, band, units, pitch, unit_vectors,
                                  with_weights &&
                                      (sums_in_lane(g) > kMostSumsBesideResults || !target.warpgroups)},
              .cycles = cycles,
              .shared_bytes = bytes,
              .blocks = blocks,
              .splits = splits,
              .note = nvmatrix::concat(" in tiles of ", units, "x", strips, "x", rows, " rows"),
              .residents = residents};
    }
  };

  for (int rows = y.spread; rows <= (target.warpgroups ? kMostRows : kMostRowsWithoutWarpgroups);
       rows += y.spread) {
    const int all_strips = ceil_div(result.height, rows);
    for (int strips = 1; strips < all_strips; ++strips) {
      if (ceil_div(all_strips, ceil_div(all_strips, strips)) == strips) offer(rows, strips, 1);
    }
    for (int units = 1; units <= std::min(target.minibatch, kMostUnits); ++units)
      offer(rows, all_strips, units);
  }
  return best;
}

}  // namespace cudaconv::cuda
