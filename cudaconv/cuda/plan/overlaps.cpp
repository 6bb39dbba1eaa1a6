#include "cudaconv/cuda/plan/overlaps.h"

#include <algorithm>
#include <variant>

namespace cudaconv::cuda {
namespace {

// Then it reads stored tensors, and no weights but those that it may update.
bool only_sums(const Program& program, const Group& group) {
  return std::ranges::all_of(group.stages, [&](int id) {
    const Stage& stage = program.stages[id];
    return scope_of(stage.kind) == Scope::grouped && program.stored_reads(stage) == stage.reads();
  });
}

}  // namespace

// Stages that read only the data may run beside the last step's update, which writes only weights. The last
// of them is kept for the time that the first weights then take to arrive.
int count_early_stages(const Program& program, const Group& first) {
  const auto late = std::ranges::find_if(first.stages, [&](int id) {
    bool reads_weights = false;
    program.stages[id].for_each_operand([&](const Operand& operand, bool /*of_head*/) {
      const auto* array = std::get_if<Array>(&operand);
      reads_weights |= array != nullptr && array->memory != Memory::tables && array->memory != Memory::none;
    });
    return reads_weights;
  });
  return late == first.stages.end() ? 0 : std::max(static_cast<int>(late - first.stages.begin()) - 1, 0);
}

bool is_ready_early(ParamId id, const Program& program, const Placement& placement) {
  return !placement.groups.empty() && only_sums(program, placement.groups.back()) &&
         std::ranges::none_of(placement.groups.back().stages, [&](int last) {
           return std::ranges::count(program.stages[last].sums, id, &PartialSums::param) > 0;
         });
}

bool frees_early_stages(const Program& program, const Placement& placement) {
  const int early = placement.groups.empty() ? 0 : placement.groups[0].shared.early_stages;
  const auto is_early = [&](const Read& read) { return program.values[read.value].producer < early; };
  return early > 0 && only_sums(program, placement.groups.back()) &&
         std::ranges::none_of(placement.groups.back().stages, [&](int id) {
           return std::ranges::any_of(program.stages[id].reads(), is_early);
         });
}

}  // namespace cudaconv::cuda
