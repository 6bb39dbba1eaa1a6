#include "cudaconv/cuda/lower/recomputation.h"

#include <algorithm>
#include <cstddef>
#include <map>
#include <set>
#include <utility>
#include <variant>
#include <vector>

namespace cudaconv::cuda {
namespace {

bool can_be_recomputed(const Stage& stage) {
  const auto is_cheap = [](const EpilogueOp& op) {
    const auto* mask = std::get_if<calls::Mask>(&op.function);
    return op.result != kNoValue && (mask == nullptr || mask->whole_cases);
  };
  return stage.kind == Kind::grid_stride && is_any_of<calls::Copy>(stage.head.function) &&
         std::ranges::all_of(stage.epilogue, is_cheap);
}

// Others copy their operands as they lie, or read each of their elements too often.
bool can_recompute(const Stage& reader, bool in_head) {
  if (reader.kind == Kind::convolve_planes) return true;
  if (reader.kind != Kind::grid_stride) return false;
  const auto* pool = std::get_if<calls::MaxWindows>(&reader.head.function);
  if (const auto* spread = std::get_if<calls::SpreadWindows>(&reader.head.function);
      spread != nullptr && in_head)
    return spread->y.size <= spread->y.stride && spread->x.size <= spread->x.stride;
  return !in_head || is_any_of<calls::Copy, calls::SumPixels>(reader.head.function) ||
         (pool != nullptr && pool->y.size < 2 * pool->y.stride && pool->x.size < 2 * pool->x.stride);
}

struct Reader {
  int stage;
  ValueId value;
  bool in_head;
};

}  // namespace

void choose_recomputed_stages(Program& program) {
  std::vector<std::vector<Reader>> readers(program.stages.size());
  for (int id = 0; std::cmp_less(id, program.stages.size()); ++id) {
    program.stages[id].for_each_operand([&](const Operand& operand, bool of_head) {
      if (const auto* read = std::get_if<Read>(&operand))
        readers[program.values[read->value].producer].push_back({id, read->value, of_head});
    });
  }

  for (std::size_t id = 0; id < program.stages.size(); ++id) {
    Stage& stage = program.stages[id];
    const auto is_able = [&](const Reader& reader) {
      return can_recompute(program.stages[reader.stage], reader.in_head) &&
             !program.values[reader.value].within;
    };
    if (!can_be_recomputed(stage) || !std::ranges::all_of(readers[id], is_able)) continue;

    // Counted in trips of a tensor of its size, to or from memory.
    const auto trips_of = [&](const Stage& of) {
      std::set<ValueId> whole;
      for (const Read& read : program.stored_reads(of)) {
        if (read.layout != Layout::signs &&
            program.values[read.value].shape == program.values[stage.head.result].shape)
          whole.insert(read.value);
      }
      return whole.size();
    };
    std::set<int> reading;
    std::set<ValueId> written;
    for (const Reader& reader : readers[id]) {
      reading.insert(reader.stage);
      written.insert(reader.value);
    }
    const auto trips_of_readers = [&] {
      std::size_t trips = 0;
      for (const int reader : reading) trips += trips_of(program.stages[reader]);
      return trips;
    };
    const std::size_t stored = trips_of(stage) + written.size() + trips_of_readers();
    stage.recomputed = true;
    if (trips_of_readers() >= stored) stage.recomputed = false;
  }
}

}  // namespace cudaconv::cuda
