#include "cudaconv/cuda/plan/spreading.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <variant>
#include <vector>

#include "cudaconv/cuda/model/estimates.h"
#include "cudaconv/cuda/plan/shared_layout.h"

namespace cudaconv::cuda {
namespace {

constexpr int kMostBands = 64;
constexpr std::int64_t kMostBlocksPerCase = 1024;
constexpr double kTasksThatFill = 4096;  // a multiprocessor, even at several for each thread

struct Option {
  double cycles = kNever;
  int blocks = 0;
};

class Estimator {
 public:
  Estimator(const Program& program, std::span<const int> chain, const Target& target)
      : program_(program),
        chain_(chain),
        target_(target),
        shared_(lay_out_shared_memory(program, chain, 0, target)) {}

  [[nodiscard]] double chained(int time) const {
    const Stage& stage = stage_at(time);
    double cycles = cycles_on_chip(program_, stage, target_);
    if (stage.kind == Kind::convolve) {
      cycles = vector_cycles(program_, stage) +
               shared_.tile(program_, stage, time, target_, shared_.exchange_room(time)).cycles;
    }
    // Eight warps hide little of a trip to global memory.
    double bytes = 0;
    for (const Read& read : stage.reads()) {
      const SharedBuffer* buffer = shared_.find(Tile(program_, read), time);
      if (buffer == nullptr || (buffer->fetched && buffer->first == time)) bytes += bytes_of(read);
    }
    const ValueId result = stage.last_result();
    const bool held = std::ranges::any_of(shared_.all, [&](const SharedBuffer& buffer) {
      const auto* tile = std::get_if<Tile>(&buffer.content);
      return tile != nullptr && tile->value == result && !buffer.fetched;
    });
    if (!held) bytes += result_bytes(stage);
    return target_.waves() * (cycles + bytes / target_.rates.streamed);
  }

  [[nodiscard]] Option spread(int time) const {
    const Stage& stage = stage_at(time);
    if (stage.totals_array) return {};
    double bytes = result_bytes(stage);
    for (const Read& read : stage.reads()) bytes += bytes_of(read);
    const double cases = static_cast<double>(target_.minibatch) / target_.multiprocessors;
    const double moving = cases * bytes / target_.rates.streamed;
    if (stage.kind == Kind::weight_gradient_of_case)
      return {kLaunchCycles + std::max(cases * 1.5 * cycles_on_chip(program_, stage, target_), moving)};
    if (stage.kind == Kind::convolve) return in_bands(stage, moving);
    if (stage.kind != Kind::vectors) return {};
    const std::int64_t tasks =
        ceil_div(vectors_of(program_.values[stage.head.result].shape), stage.vectors_per_task);
    int each = tasks > 4 * kThreads ? 2 : 1;
    // A thread first works out its case's crop and colours, which takes longer than reading several vectors.
    if (is_any_of<calls::ReadInput>(stage.head.function) && stage.vectors_per_task == 1 &&
        cases * static_cast<double>(tasks) >= kTasksThatFill)
      each = stage.tasks_together;
    return {kLaunchCycles + std::max(cases * 0.8 * vector_cycles(program_, stage), moving),
            static_cast<int>(std::min(ceil_div(tasks, each * kThreads), kMostBlocksPerCase))};
  }

  // What a chain costs more for starting or ending here.
  [[nodiscard]] double starting(int time) const {
    double bytes = 0;
    for (int soon = time; soon <= time + 1 && std::cmp_less(soon, chain_.size()); ++soon) {
      for (const Read& read : stage_at(soon).reads(false)) {
        if (program_.values[read.value].producer < chain_[time]) bytes += bytes_of(read);
      }
    }
    return kLaunchCycles + target_.waves() * (kGlobalLatency + bytes / target_.rates.global);
  }
  [[nodiscard]] double ending(int time) const {
    return target_.waves() * result_bytes(stage_at(time)) / target_.rates.global / 2;
  }

 private:
  [[nodiscard]] const Stage& stage_at(int time) const { return program_.stages[chain_[time]]; }
  [[nodiscard]] double bytes_of(const Read& read) const {
    return static_cast<double>(
        Strides(program_, Tile(program_, {.value = read.value, .as_operand = read.as_operand})).of_case);
  }
  [[nodiscard]] double result_bytes(const Stage& stage) const {
    return stage.head.result == kNoValue ? 0 : bytes_of({.value = stage.last_result()});
  }

  [[nodiscard]] Option in_bands(const Stage& stage, double moving) const {
    const Geometry& g = stage.geometry;
    const int height = Band(g, stage.direction, 1).rows;
    const std::int64_t weight_bytes = stage.weights().fetch_bytes;
    Option best;
    for (int blocks = 1; blocks <= std::min(height, kMostBands); ++blocks) {
      const Band band(g, stage.direction, blocks);
      const std::int64_t room = target_.shared_bytes - 4096 - band.bytes;
      if (room < 0 || ceil_div(height, band.rows) != blocks) continue;
      const auto cycles_with = [&](Supply supply, std::int64_t bytes) {
        return bytes > room
                   ? kNever
                   : tile_convolution(g, stage.direction, band.rows, true, supply, target_, room - bytes)
                             .cycles +
                         static_cast<double>(bytes) / kCachedBytesPerCycle;
      };
      const double multiplying = std::min(
          {cycles_with(Supply::global, 0), cycles_with(Supply::shared, weight_bytes),
           stage.can_stream ? cycles_with(Supply::ring, 3 * step_bytes(g, stage.direction)) : kNever});
      const double block =
          2.5 * kGlobalLatency + static_cast<double>(band.bytes) / target_.rates.global + multiplying +
          (vector_cycles(program_, stage) + result_bytes(stage) / target_.rates.global / 2) / blocks;
      const double cycles = kLaunchCycles + std::max(target_.waves(blocks) * block, moving);
      if (cycles < best.cycles) best = {cycles, blocks};
    }
    return best;
  }

  const Program& program_;
  std::span<const int> chain_;
  const Target& target_;
  SharedLayout shared_;
};

// The cheapest way through the stages so far.
struct Path {
  double cycles = 0;
  std::vector<Option> spread;  // kNever for those that stay
};

Path extended(const Path& first, double first_extra, const Path& second, double second_extra, double cycles,
              Option option) {
  const bool takes_first = first.cycles + first_extra <= second.cycles + second_extra;
  Path path = takes_first ? first : second;
  path.cycles += (takes_first ? first_extra : second_extra) + cycles;
  path.spread.push_back(option);
  return path;
}

}  // namespace

void spread_stages(Program& program, std::span<const int> chain, const Target& target) {
  const Estimator estimator(program, chain, target);
  // By what becomes of the last stage.
  Path chained{kNever};
  Path spread;
  for (int time = 0; std::cmp_less(time, chain.size()); ++time) {
    Option option = estimator.spread(time);
    Path leaving =
        extended(spread, 0, chained, time == 0 ? 0 : estimator.ending(time - 1), option.cycles, option);
    chained = extended(chained, 0, spread, estimator.starting(time), estimator.chained(time), {});
    spread = std::move(leaving);
  }

  const Path& best = chained.cycles <= spread.cycles ? chained : spread;
  for (std::size_t time = 0; time < chain.size(); ++time) {
    Stage& stage = program.stages[chain[time]];
    stage.blocks = best.spread[time].blocks;
    if (best.spread[time].cycles < kNever && stage.kind == Kind::weight_gradient_of_case)
      stage.kind = Kind::weight_gradient;
  }
}

}  // namespace cudaconv::cuda
