#include "cudaconv/cuda/model/gradient_tiling.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <numeric>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

#include "cudaconv/cuda/kernels/common/arguments.cuh"
#include "cudaconv/cuda/model/float_tiling.h"
#include "cudaconv/cuda/model/large_tiling.h"

namespace cudaconv::cuda {
namespace {

// Updating more in one task makes code that crowds the instruction cache.
constexpr int kMostUpdatedFragments = 8;
constexpr int kMostRegistersWithCopies = 196;
constexpr int kMostRegistersWithoutProducers = 180;  // since the same warps work out the copies

// The best way found to do one gradient with each number of blocks.
class Options {
 public:
  // A small net's update is too short to reach the full rate.
  Options(const Stage& stage, const Target& target)
      : cycles_per_split_((stage.kind == Kind::weight_gradient ? 1.5 : 1) *
                          static_cast<double>(stage.geometry.weights()) * 4 / target.rates.global /
                          target.multiprocessors) {}

  // What the update then spends on reading the partial sums.
  [[nodiscard]] double afterwards(const Tiling& tiling) const { return tiling.splits * cycles_per_split_; }

  void offer(Tiling tiling) {
    Tiling& held = by_blocks_.try_emplace(tiling.blocks, Tiling{.cycles = kNever}).first->second;
    if (tiling.cycles + afterwards(tiling) < held.cycles + afterwards(held)) held = std::move(tiling);
  }

  // The one that takes least of the GPU among those that end in time, if any.
  [[nodiscard]] const Tiling* within(double cycles, int slots) const {
    const Tiling* best = nullptr;
    const auto use = [&](const Tiling& tiling) {
      return tiling.blocks * cycles + afterwards(tiling) * slots;
    };
    for (const auto& [blocks, tiling] : by_blocks_) {
      if (tiling.cycles <= cycles && (best == nullptr || use(tiling) < use(*best))) best = &tiling;
    }
    return best;
  }

  // The next that takes more blocks and less time, without more partial sums.
  [[nodiscard]] const Tiling* after(const Tiling& slower) const {
    const auto found =
        std::find_if(by_blocks_.upper_bound(slower.blocks), by_blocks_.end(), [&](const auto& entry) {
          return entry.second.cycles < slower.cycles && entry.second.splits <= slower.splits;
        });
    return found != by_blocks_.end() ? &found->second : nullptr;
  }

 private:
  double cycles_per_split_;
  std::map<int, Tiling> by_blocks_;
};

struct BlockShape {
  FilterTile tile;
  int filter_tiles;
  int stack_tiles;
  int band;
};

void offer_splits(Options& options, const Geometry& g, const BlockShape& shape, const Target& target) {
  const FilterTile& tile = shape.tile;
  const int ways = kWarps / (tile.product_warps * shape.filter_tiles * shape.stack_tiles);
  const int block_stacks = shape.stack_tiles * tile.stacks;
  const int gradient_planes = shape.filter_tiles * tile.planes;
  const int straddled = block_stacks % g.x.size == 0 || block_stacks == 1 ? 0 : 1;
  const int input_planes = std::min(ceil_div(block_stacks, g.x.size) + straddled, planes_of(g.channels()));
  const int input_rows = static_cast<int>(
      std::min<std::int64_t>(std::int64_t{shape.band - 1} * g.y.stride + g.y.size, g.in.height));
  const std::int64_t input_vectors = std::int64_t{input_planes} * input_rows * g.in.width;
  const std::int64_t band_bytes =
      (std::int64_t{gradient_planes} * shape.band * g.out.width + input_vectors) * 16;
  const std::int64_t buffer_bytes = kernels::kZeroBytes + band_bytes;
  const int room = target.shared_bytes - kernels::kFirstBuffer;
  const auto bands_that_fit = static_cast<int>(room / buffer_bytes);
  if (bands_that_fit < 2 || tile.scratch_bytes(ways) > room) return;
  if (!target.warpgroups && tile.registers > kMostRegistersWithoutProducers) return;
  if (tile.product_warps > 1 && (g.out.height % shape.band != 0 || input_vectors < 8)) return;

  const int column_sets = tile.column_sets(shape.band);
  // Without a ring's barriers, each round stops the whole block.
  const double pause = target.warpgroups ? 150.0 : 700;
  const double task_cycles = tile.cycles(kWarps, 1);
  int per_round = ways / std::gcd(ways, column_sets);
  while (per_round * column_sets * task_cycles < 4.0 * pause * ways) per_round *= 2;
  per_round = std::min(per_round, bands_that_fit / 2);
  const auto copies = [&] {
    return copy_rounds(per_round * (band_bytes - input_vectors * 16), per_round * input_vectors * 16);
  };
  while (!target.async_copies && tile.registers + 4 * copies() > kMostRegistersWithCopies) {
    if (--per_round == 0) return;
  }
  const int depth = std::min(bands_that_fit / per_round, target.warpgroups ? 6 : target.async_copies ? 3 : 2);
  const int shared_bytes =
      kernels::kFirstBuffer +
      std::max(static_cast<int>(buffer_bytes) * depth * per_round, tile.scratch_bytes(ways));
  const int weight_blocks = ceil_div(planes_of(g.channels()) * g.x.size, block_stacks) *
                            ceil_div(planes_of(g.out.channels), gradient_planes);
  const std::int64_t bands = std::int64_t{target.minibatch} * ceil_div(g.out.height, shape.band);

  const auto loading = [&](int count) {
    return static_cast<double>(band_bytes) * count / target.rates.global;
  };
  const auto round_of = [&](int count) {
    const double multiplying = task_cycles * ceil_div(count * column_sets, ways);
    const double issuing = target.warpgroups ? 0 : kCopyRoundCycles * copies();
    const double producing = target.warpgroups ? 70.0 * count * (gradient_planes + input_planes) : 0;
    return count == 0 ? 0
                      : pause + issuing + std::max({multiplying, loading(count), producing}) +
                            (depth > 2 ? 0.1 : 0.4) * std::min(multiplying, loading(count));
  };
  const double written = 512.0 * tile.fragments * kWarps / ways;
  const double fixed = (tile.product_warps > 1 ? 4.0 : 3.5) * kGlobalLatency + loading(per_round) +
                       tile.scratch_bytes(ways) / 64.0 + 0.8 * written / target.rates.global;
  const auto most_splits =
      static_cast<int>(std::clamp<std::int64_t>(target.multiprocessors / weight_blocks, 1, bands));
  for (int splits = 1; splits <= most_splits; ++splits) {
    const std::int64_t own_bands = ceil_div(bands, splits);
    const std::int64_t rounds = own_bands / per_round;
    const double cycles = fixed + static_cast<double>(rounds) * round_of(per_round) +
                          round_of(static_cast<int>(own_bands % per_round));
    const BandShape bands_shape{tile.shape(ways),
                                target.warpgroups,
                                shape.filter_tiles,
                                shape.stack_tiles,
                                shape.band,
                                per_round,
                                depth,
                                input_rows,
                                input_planes};
    options.offer({bands_shape, cycles, shared_bytes, weight_blocks * splits, splits, tile.product_warps});
  }
}

void offer_spatial(Options& options, const Geometry& g, bool biased, const Target& target) {
  const int all_stacks = planes_of(g.channels()) * g.x.size;
  std::vector<FilterTile> tiles = filter_tiles(g, biased, target);
  if (target.warpgroups) std::ranges::copy(warpgroup_filter_tiles(g, biased), std::back_inserter(tiles));
  for (const FilterTile& tile : tiles) {
    const int strips = ceil_div(g.out.height, tile.rows);
    const int warpgroups = kWarps / tile.product_warps;
    for (int filters = 1; filters <= warpgroups && (filters / 2) * tile.planes * 8 < g.filters();
         filters *= 2) {
      if (g.groups > 1 && g.filters() % (filters * tile.planes * 8) != 0) continue;
      for (int stacks = 1; filters * stacks <= warpgroups && (stacks / 2) * tile.stacks < all_stacks;
           stacks *= 2) {
        for (int band = strips;; band = ceil_div(band, 2)) {
          offer_splits(options, g, {tile, filters, stacks, std::min(band * tile.rows, g.out.height)}, target);
          if (band == 1) break;
        }
      }
    }
  }
}

void offer_tiled(Options& options, const Geometry& g, bool updates, const Target& target) {
  for (const GradientTile& tile : gradient_tiles(g, target)) {
    const int most_splits =
        updates ? 1 : std::clamp(2 * target.multiprocessors / tile.weight_blocks, 1, tile.turns);
    for (int splits = 1; splits <= most_splits; ++splits) {
      const double cycles = tile.fixed_cycles + ceil_div(tile.turns, splits) * tile.turn_cycles;
      options.offer(
          {tile.shape, cycles, tile.shared_bytes, tile.weight_blocks * splits, splits, 1, tile.note});
    }
  }
}

void offer_across(Options& options, const Geometry& g, bool updates, const Target& target) {
  for (const int sets : {1, 2, 4}) {
    for (const int planes : {1, 2, 4, 8}) {
      if (sets * planes > 16 || (g.groups > 1 && g.filters() / 8 % planes != 0)) continue;
      if (updates && (planes < 4 || sets * planes > kMostUpdatedFragments)) continue;
      const int matrices = sets * 4 + planes * 2;
      const int in_flight = std::min(matrices <= 12 ? 8 : 4, ceil_div(target.minibatch, 16));
      const std::int64_t tasks = std::int64_t{g.out.pixels()} * g.taps() * ceil_div(g.channels(), 16 * sets) *
                                 ceil_div(planes_of(g.out.channels), planes);
      for (int splits = 1; splits <= (updates ? 1 : ceil_div(target.minibatch, 16 * in_flight));
           splits *= 2) {
        const int rounds = ceil_div(target.minibatch, 16 * in_flight * splits);
        const double bytes = rounds * in_flight * matrices * 128.0 + sets * planes * 512 * (updates ? 4 : 1);
        const double task = (rounds + 0.5) * kGlobalLatency + kWarps * bytes / target.rates.global;
        for (int blocks = 1; blocks <= target.multiprocessors; ++blocks) {
          // A last turn that few warps take is the quicker for it.
          const double even = std::max(static_cast<double>(tasks * splits) / blocks / kWarps, 1.0);
          const double turns = (even + std::ceil(even)) / 2;
          options.offer({AcrossGradientShape{sets, planes, in_flight}, turns * task, 0, blocks, splits});
        }
      }
    }
  }
}

void offer_plain(Options& options, const Geometry& g, const Target& target) {
  const std::int64_t tasks = g.weights() / g.out.channels * planes_of(g.out.channels);
  const double case_cycles = kGlobalLatency / 4 * (g.local ? 1 : g.out.pixels());
  for (int splits = 1; splits <= target.minibatch; splits *= 2) {
    const auto blocks = static_cast<int>(ceil_div(tasks * splits, kThreads));
    options.offer({{}, ceil_div(target.minibatch, splits) * case_cycles, 0, blocks, splits});
    if (blocks > 8 * target.multiprocessors) break;
  }
}

// A small gradient across cases waits for memory, which the others' traffic can make twice as slow as
// estimated.
void use_idle_slots(std::span<const Stage* const> stages, std::span<const Options> all, int slots,
                    std::span<const Tiling*> chosen) {
  double longest = 0;
  for (const Tiling* tiling : chosen) {
    slots -= tiling->blocks;
    longest = std::max(longest, tiling->cycles);
  }
  for (std::size_t i = 0; i < chosen.size(); ++i) {
    if (stages[i]->kind != Kind::weight_gradient_across || stages[i]->update) continue;
    while (chosen[i]->cycles > 0.6 * longest) {
      const Tiling* faster = all[i].after(*chosen[i]);
      if (faster == nullptr || faster->blocks - chosen[i]->blocks > slots) break;
      slots -= faster->blocks - chosen[i]->blocks;
      chosen[i] = faster;
    }
  }
}

}  // namespace

std::vector<Tiling> tile_gradients(std::span<const Stage* const> stages, const Target& target) {
  std::vector<Options> all;
  bool only_plain = true;
  for (const Stage* stage : stages) {
    Options& options = all.emplace_back(*stage, target);
    const Geometry& g = stage->geometry;
    const bool biased = stage->sums.size() > 1;
    if (stage->kind == Kind::weight_gradient) offer_spatial(options, g, biased, target);
    if (stage->kind == Kind::weight_gradient_tiled)
      offer_tiled(options, g, stage->update.has_value(), target);
    if (stage->kind == Kind::weight_gradient_across)
      offer_across(options, g, stage->update.has_value(), target);
    if (stage->kind == Kind::weight_gradient_plainly) offer_plain(options, g, target);
    if (stage->kind == Kind::weight_gradient_floats) {
      for (const Tiling& tiling : float_gradient_tilings(g, biased, target)) options.offer(tiling);
    }
    only_plain = only_plain && stage->kind == Kind::weight_gradient_plainly;
  }

  const int slots = target.multiprocessors * (only_plain ? 4 : 1);
  std::vector<const Tiling*> best;
  double least = kNever;
  for (int turn = 0; turn < 2000; ++turn) {
    const double limit = kGlobalLatency * std::pow(1.02, turn);
    if (limit >= least) break;
    std::vector<const Tiling*> chosen;
    double blocks = 0;
    double afterwards = 0;
    for (const Options& options : all) {
      const Tiling* tiling = options.within(limit, slots);
      if (tiling == nullptr) break;
      chosen.push_back(tiling);
      blocks += tiling->blocks;
      afterwards += options.afterwards(*tiling);
    }
    const double cycles = std::ceil(blocks / slots) * limit + afterwards;
    if (chosen.size() == stages.size() && cycles < least) {
      least = cycles;
      best = chosen;
    }
  }
  if (best.empty()) throw std::logic_error("no tiling suits the weight gradient of " + stages[0]->layers[0]);
  use_idle_slots(stages, all, slots, best);
  std::vector<Tiling> tilings(best.size());
  std::ranges::transform(best, tilings.begin(), [](const Tiling* tiling) { return *tiling; });
  return tilings;
}

}  // namespace cudaconv::cuda
