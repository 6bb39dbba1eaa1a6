#include "cudaconv/cuda/model/large_tiling.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <iterator>
#include <numeric>
#include <string>
#include <variant>
#include <vector>

#include "cudaconv/cuda/model/plane_tiling.h"
#include "nvmatrix/text.h"

namespace cudaconv::cuda {
namespace {

using kernels::kDeepestRing;
using kernels::kFirstBuffer;

constexpr int kMostPlanes = 32;
constexpr int kMostUnrolledSteps = 18;
constexpr int kMostPhasedStrips = 8;
constexpr double kTileBytesPerCycle = 32;
constexpr double kTurnCycles = 120;
constexpr double kPieceCycles = 25;
constexpr double kCopyLatency = 1500;
// What each tensor that an epilogue reads adds to each of a warp's fragments.
constexpr double kOperandCycles = 220;
constexpr double kStagedOperandCycles = 35;
// Of 8x8 sums in each warp. The rest of the registers serve the operands and the epilogue.
constexpr int kMostResultFragments = 36;
constexpr int kMostMmaFragments = 32;
constexpr int kMostBusyFragments = 36;
constexpr int kSpareTotals = 12;  // planes whose totals find room beside those
constexpr int kMostCopyRounds = 14;
constexpr int kMostUpdatedFragments = 16;
// For a weight gradient's sums and operands.
constexpr int kMostGradientRegisters = 216;
// For each multiprocessor. Any usual occupancy divides the first, and the second keeps the totals few.
constexpr int kGridStrideBlocks = 24;
constexpr int kTotallingGridStrideBlocks = 8;

// Of Taps in footprint.cuh.
struct Axis {
  Taps taps;
  bool backward;
  bool phased;

  [[nodiscard]] int last() const { return floor_div(taps.start + taps.reach(), taps.stride); }
  [[nodiscard]] int span() const {
    if (phased) return last() - floor_div(taps.start, taps.stride) + 1;
    return taps.reach() / (backward ? taps.stride : 1) + 1;
  }
  [[nodiscard]] std::int64_t first(int place) const {
    if (phased) return place - last();
    if (backward) return floor_div(place - taps.start, taps.stride) - (span() - 1);
    return std::int64_t{place} * taps.stride + taps.start;
  }
};

// The phases along one axis that some tap reaches.
int used_phases(const Taps& taps) {
  return std::min(taps.size, taps.stride / std::gcd(taps.stride, taps.dilation));
}

// What a tiled kernel numbers its tiles by.
Shape positions_of(const Geometry& g, bool backward, bool phased) {
  if (phased) return {g.in.channels, ceil_div(g.in.height, g.y.stride), ceil_div(g.in.width, g.x.stride)};
  return backward ? g.in : g.out;
}

// The constants of Footprint in footprint.cuh, for runs of any length.
class Footprints {
 public:
  struct Size {
    std::int64_t lead;
    std::int64_t length;
    int segments;
    std::int64_t plane_bytes;
  };

  Footprints(const Geometry& g, bool backward, bool pooled, bool phased = false)
      : operand_(backward ? g.out : g.in),
        y_{g.y, backward, phased},
        x_{g.x, backward, phased},
        side_(pooled ? 2 : 1) {
    const Shape result = positions_of(g, backward, phased);
    for (int y = 0; y < result.height; y += side_) {
      for (int x = 0; x < result.width; x += side_)
        numbers_.push_back(y_.first(y) * operand_.width + x_.first(x));
    }
    const auto [lowest, highest] = std::ranges::minmax(numbers_);
    least_after_.resize(numbers_.size());
    most_before_.resize(numbers_.size());
    std::inclusive_scan(
        numbers_.rbegin(), numbers_.rend(), least_after_.rbegin(),
        [](auto a, auto b) { return std::min(a, b); }, lowest + operand_.pixels());
    std::inclusive_scan(
        numbers_.begin(), numbers_.end(), most_before_.begin(), [](auto a, auto b) { return std::max(a, b); },
        highest - operand_.pixels());
  }

  [[nodiscard]] Size of_run(int pixels) const {
    const std::int64_t units = pixels / side_ / side_;
    const auto period = std::ssize(numbers_);
    std::int64_t lead = 0;
    std::int64_t reach = 0;
    for (std::int64_t first = 0, step = std::gcd(units, period); first < period; first += step) {
      const std::int64_t last = first + units - 1;
      lead = std::max(lead, numbers_[first] - least_after_[first]);
      reach =
          std::max(reach, last / period * operand_.pixels() + most_before_[last % period] - numbers_[first]);
    }
    const std::int64_t length =
        lead + reach + x_.span() +
        (side_ - 1) * (std::int64_t{y_.taps.stride} * operand_.width + x_.taps.stride);
    const std::int64_t vectors = (y_.span() - 1) * std::min<std::int64_t>(length, operand_.width) + length;
    return {lead, length, length < operand_.width ? y_.span() : 1, round_up(vectors, 8) * 16};
  }

 private:
  Shape operand_;
  Axis y_;
  Axis x_;
  int side_;
  std::vector<std::int64_t> numbers_;  // of each window's first input, over one case
  std::vector<std::int64_t> least_after_;
  std::vector<std::int64_t> most_before_;
};

// The ways to share out a group's planes evenly.
std::vector<int> plane_counts(int channels, int groups) {
  const int all = planes_of(channels / groups);
  std::vector<int> counts;
  for (int planes = 1; planes <= std::min(all, kMostPlanes); ++planes) {
    if (groups > 1 ? all % planes == 0 : ceil_div(all, ceil_div(all, planes)) == planes)
      counts.push_back(planes);
  }
  return counts;
}

struct Turn {
  int strips;
  int planes;
  int steps;
  double bytes;
  double pieces;
  int depth;
  int conflicts;  // of ldmatrix's rows
  int copy_rounds;

  [[nodiscard]] double cycles(const Target& target) const {
    const double operands = 8.0 * strips * 4 * conflicts + (target.warpgroups ? 4.0 * strips : 16.0) * planes;
    const double products =
        strips * planes * (target.warpgroups ? 8 + 8.0 / planes : 2 * target.rates.product_cycles);
    const double multiplying =
        steps * (std::max(products, operands + bytes / 128 / steps) + 10) +
        (target.warpgroups ? kTurnCycles : 2 * kTurnCycles + copy_rounds * kCopyRoundCycles);
    const double loading = bytes / kTileBytesPerCycle;
    return std::max({multiplying, loading, target.warpgroups ? pieces * kPieceCycles : 0,
                     (kCopyLatency + loading) / (depth - 1.4)}) +
           0.1 * (loading + kTurnCycles);
  }
  [[nodiscard]] std::string note(int rows) const {
    return nvmatrix::concat(" in tiles of ", rows, "x", planes * 8, "x", steps * 16, " by ", depth);
  }
  [[nodiscard]] PipelineShape shape(const Footprints::Size& footprint, int stagger,
                                    const Target& target) const {
    return {strips,         planes,          depth, stagger, target.warpgroups, strips * planes > 40,
            footprint.lead, footprint.length};
  }
};

// A copy that waits in registers is only one turn ahead.
int deepest_ring(const Target& target) { return target.async_copies ? kDeepestRing : 2; }

// Without warpgroups. `busy` is what else needs registers meanwhile, counted in fragments too.
bool suits_registers(int fragments, int busy, int copy_rounds, const Target& target) {
  if (target.warpgroups) return true;
  if (target.async_copies) return fragments + busy <= kMostBusyFragments && copy_rounds <= kMostCopyRounds;
  return fragments + copy_rounds + std::max(busy - 4, 0) <= kMostBusyFragments;
}

int bank_conflicts(int stride) { return std::gcd(stride, 8); }

// What a tiled convolution holds in shared memory, beside the buffers of its turns.
struct Holding {
  bool resident;
  int staged_depth;
};

Tiling tile_product(const Geometry& g, bool backward, bool pooled, bool phased, int operand_bytes,
                    const Target& target) {
  const Shape result = positions_of(g, backward, phased);
  const int phases = phased ? g.y.stride * g.x.stride : 1;
  const int summed_phases = phased ? used_phases(g.y) * used_phases(g.x) : 1;
  const int all_pairs = ceil_div(backward ? g.filters() : g.channels(), 16);
  const Footprints footprints(g, backward, pooled, phased);
  Tiling best{.cycles = kNever};

  const auto offer = [&](int strips, int planes, int pairs, int columns, const Footprints::Size& footprint,
                         Holding holding) {
    const int parts = g.x.size / columns;
    const int steps = columns * pairs * g.y.size;
    const std::int64_t weight_bytes = std::int64_t{steps} * planes * 256;
    const std::int64_t input_bytes = 2 * footprint.plane_bytes * pairs;
    const int turns = all_pairs / pairs * parts;
    const int staged = holding.staged_depth > 0 ? operand_bytes : 0;
    const int staged_planes = std::min(std::max(4 / strips / phases, 1), planes);
    const int places = kWarps * 16 * strips;
    const int staged_pixels =
        phased ? round_up((ceil_div(places - 1, result.width) + 1) * g.y.stride * g.in.width + 15, 16)
               : places;
    const std::int64_t staged_bytes =
        std::int64_t{holding.staged_depth} * staged * staged_planes * staged_pixels;
    const auto bytes_at = [&](int depth) {
      return kFirstBuffer + (holding.resident ? turns : depth) * weight_bytes +
             (ceil_div(depth - 1, parts) + 1) * input_bytes + staged_bytes;
    };
    int depth = deepest_ring(target) - holding.staged_depth;
    while (depth >= 2 && bytes_at(depth) > target.shared_bytes) --depth;
    if (depth < 2 || steps > kMostUnrolledSteps) return;
    const int copies = copy_rounds(weight_bytes, input_bytes);
    const int epilogue =
        strips * (operand_bytes == 0 ? phases : std::max(4 * phases, operand_bytes > 16 ? 6 : 4));
    // A norm may ask for these, and without a loop over taps their registers are taken early.
    const int totals =
        g.taps() > 1 ? std::max(planes - kSpareTotals, 0) : planes / (target.async_copies ? 3 : 2);
    if (!suits_registers(strips * planes * summed_phases, epilogue + totals, copies, target)) return;

    const bool flat = g.in.pixels() * g.out.pixels() * g.taps() == 1;
    const double weight_pieces = holding.resident ? 0 : flat && backward ? planes : 2 * pairs * columns;
    const double input_pieces = flat && round_up(target.minibatch, 8) == kWarps * 16 * strips
                                    ? 1
                                    : 2.0 * pairs * footprint.segments / parts;
    const Turn turn{
        strips,
        planes,
        steps,
        static_cast<double>(holding.resident ? 0 : weight_bytes) + static_cast<double>(input_bytes) / parts,
        (weight_pieces + input_pieces) * (staged > 0 ? 4.0 / 3 : 1),
        depth,
        backward ? 1 : bank_conflicts(g.x.stride),
        copies};
    const int plane_tiles = ceil_div(planes_of(result.channels), planes);
    const int tiles = ceil_div(target.minibatch * result.pixels(), kWarps * 16 * strips);
    const int splits = std::clamp(target.multiprocessors / plane_tiles, 1, tiles);
    const int rounds = ceil_div(tiles, splits) * ceil_div(plane_tiles, target.multiprocessors);
    if (holding.resident && ceil_div(tiles, splits) < 2) return;
    const int fragments = strips * planes * phases;
    double finishing = 600 + fragments * (60.0 + ceil_div(operand_bytes, 16) *
                                                     (staged > 0 ? kStagedOperandCycles : kOperandCycles));
    if (staged > 0) {
      // What the ring could not hold while the tile was multiplied arrives no faster than it goes round.
      const double rate =
          std::min(kTileBytesPerCycle * 0.75,
                   static_cast<double>(staged_bytes) * (1 - 1.0 / holding.staged_depth) / kCopyLatency);
      finishing =
          std::max(finishing,
                   600 + static_cast<double>(std::int64_t{planes} * staged_pixels * staged - staged_bytes) /
                             rate) +
          0.02 * finishing / holding.staged_depth;
    }
    const double first_weights = holding.resident ? static_cast<double>(weight_bytes) * (1 + turns / 4.0) : 0;
    const double cycles = (turn.bytes + first_weights) / kTileBytesPerCycle +
                          rounds * (turns * turn.cycles(target) + finishing);
    if (cycles >= best.cycles) return;
    const int totals_bytes = kFirstBuffer + kWarps * 2 * round_up(planes, 2) * 8 * 4;
    const int stagger = rounds > 1 && depth > 2 ? static_cast<int>(turn.cycles(target) * 0.5) : 150;

    best = {TiledShape{turn.shape(footprint, stagger, target),
                       pairs,
                       columns,
                       pooled,
                       phased,
                       holding.resident,
                       {staged, staged_pixels, staged_planes, holding.staged_depth,
                        static_cast<int>(bytes_at(depth) - staged_bytes)}},
            cycles,
            std::max(static_cast<int>(bytes_at(depth)), totals_bytes),
            plane_tiles * splits,
            splits,
            1,
            turn.note(kWarps * 16 * strips) + (phased ? ", by phases" : "") +
                (holding.resident ? ", weights resident" : "") + (staged > 0 ? ", operands staged" : "")};
  };

  std::vector<Holding> holdings;
  for (const int staged_depth : {0, 2, 3, 4, 5}) {
    if (staged_depth > 0 && (operand_bytes == 0 || pooled || !target.warpgroups)) break;
    holdings.push_back({false, staged_depth});
    holdings.push_back({true, staged_depth});
  }
  for (int strips = 1; strips <= 4 && strips * phases <= kMostPhasedStrips; ++strips) {
    const Footprints::Size footprint = footprints.of_run(kWarps * 16 * strips);
    for (const int planes : plane_counts(result.channels, g.groups)) {
      if (strips * planes * summed_phases >
          (target.warpgroups && !phased ? kMostResultFragments : kMostMmaFragments))
        continue;
      // The widest tiles have no registers for the operands of a long turn.
      for (int pairs = 1; pairs <= (planes > 24 ? 4 : 8); ++pairs) {
        if (all_pairs % pairs != 0) continue;
        for (const Holding holding : holdings) {
          offer(strips, planes, pairs, g.x.size, footprint, holding);
          if (!phased && g.x.size > 1) offer(strips, planes, pairs, 1, footprint, holding);
        }
      }
    }
  }
  return best;
}

}  // namespace

Tiling tile_over_minibatch(const Geometry& g, Direction direction, bool pooled, const Target& target,
                           int operand_bytes) {
  const bool backward = direction == Direction::backward;
  if (backward && g.y.stride * g.x.stride > 1) {
    if (Tiling phased = tile_product(g, true, false, true, operand_bytes, target); phased.cycles < kNever)
      return phased;
  }
  return tile_product(g, backward, pooled, false, operand_bytes, target);
}

std::vector<GradientTile> gradient_tiles(const Geometry& g, const Target& target) {
  const Footprints footprints(g, false, false);
  const int units = planes_of(g.channels()) * g.taps();
  // A fully connected layer's gradient may go on to update the weights, which takes registers and whole
  // lines.
  const bool flat = g.out.pixels() == 1 && g.groups == 1;
  std::vector<GradientTile> tiles;
  for (const int run : {16, 32, 64, 128, 192, kLongestRun}) {
    const Footprints::Size footprint = footprints.of_run(run);
    for (int strips = 1; strips <= 6 && 2 * kWarps * (strips - 1) < units; ++strips) {
      const int block_units = 2 * kWarps * strips;
      int input_planes = 0;
      for (int first = 0; first < units; first += block_units)
        input_planes = std::max(input_planes,
                                (std::min(first + block_units, units) - 1) / g.taps() + 1 - first / g.taps());
      for (const int planes : flat ? std::vector{4, 8, 16} : plane_counts(g.out.channels, g.groups)) {
        if (flat && strips * planes > kMostUpdatedFragments) continue;
        const std::int64_t bytes = std::int64_t{planes} * run * 16 + input_planes * footprint.plane_bytes;
        const auto depth = static_cast<int>(
            std::min<std::int64_t>((target.shared_bytes - kFirstBuffer) / bytes, deepest_ring(target)));
        if (depth < 2 || (target.warpgroups ? strips * (4 * planes + 8) > kMostGradientRegisters
                                            : strips * planes > kMostMmaFragments))
          continue;
        const int copies = copy_rounds(std::int64_t{planes} * run * 16, input_planes * footprint.plane_bytes);
        if (!suits_registers(strips * planes, 0, copies, target)) continue;
        const Turn turn{strips,
                        planes,
                        run / 16,
                        static_cast<double>(bytes),
                        static_cast<double>(planes + input_planes * footprint.segments),
                        depth,
                        bank_conflicts(g.x.stride),
                        copies};
        tiles.push_back({{turn.shape(footprint, 150, target), run, input_planes},
                         ceil_div(units, block_units) * ceil_div(planes_of(g.out.channels), planes),
                         ceil_div(target.minibatch * g.out.pixels(), run),
                         turn.cycles(target),
                         2 * kCopyLatency + (turn.bytes + 4096.0 * strips * planes) / kTileBytesPerCycle,
                         kFirstBuffer + depth * static_cast<int>(bytes),
                         turn.note(block_units * 8)});
      }
    }
  }
  return tiles;
}

Tiling tile_alone(const Program& program, const Stage& stage, const Target& target) {
  if (stage.tiling) return *stage.tiling;
  if (stage.kind == Kind::convolve_tiled) {
    int operand_bytes = 0;
    // A fully connected layer's tensors lie across the cases.
    for (const Read& read : program.epilogue_operands(stage))
      operand_bytes += stage.input().flattened ? 0 : staged_bytes(read);
    return tile_over_minibatch(stage.geometry, stage.direction, stage.winners != kNoValue, target,
                               operand_bytes);
  }
  if (const auto* call = std::get_if<calls::ConvolvePlanes>(&stage.head.function))
    return tile_planes(stage.geometry, stage.direction, call->other.has_value(), target);
  if (stage.kind == Kind::per_channel)
    return {.shared_bytes = kThreads * static_cast<int>(sizeof(double)),
            .blocks = planes_of(stage.geometry.out.channels)};

  const Shape& shape = program.values[stage.head.result].shape;
  const int planes = planes_of(shape.channels);
  const int blocks =
      target.multiprocessors * (stage.totals > 0 ? kTotallingGridStrideBlocks : kGridStrideBlocks);
  const int rounds = ceil_div(target.minibatch * shape.pixels() * stage.lanes_per_vector,
                              kThreads * stage.vectors_per_task * stage.tasks_together);
  const int splits = ceil_div(rounds, ceil_div(rounds, std::max(blocks / planes, 1)));
  return {.shared_bytes = stage.totals > 0 ? kWarps * 64 : 0,
          .blocks = planes * splits,
          .splits = splits,
          .residents = stage.vectors_per_task > 1 && target.warpgroups ? 4 : 2};
}

}  // namespace cudaconv::cuda
