// Declares the structs that tell a kernel's stages their shapes, their tiles and their epilogues.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "cudaconv/cuda/codegen/kernel_text.h"
#include "cudaconv/cuda/codegen/members.h"
#include "cudaconv/cuda/plan/placement.h"

namespace cudaconv::cuda {

template <class Call>
std::string_view name_in(const Call& call) {
  return std::visit([](const auto& kind) { return name_of(kind); }, call);
}

// Times are places in the group.
class StageStructs {
 public:
  StageStructs(const Program& program, const Placement& placement, const Group& group, KernelText& text)
      : program_(program), placement_(placement), group_(group), shared_(group.shared), text_(text) {}

  // Returns the struct's name.
  std::string declare(int time);
  Array in_arena(const std::variant<Tile, SumsId>& key);
  // In shared memory a tile holds only the block's own case.
  std::string tile_type(const Tile& tile, const Array& place, bool flattened = false);
  // Of all the arrays in global memory that have been named.
  [[nodiscard]] double bytes() const { return bytes_; }

 private:
  [[nodiscard]] const Stage& stage(int time) const { return program_.stages[group_.stages[time]]; }
  [[nodiscard]] const Tiling& tiling(int time) const { return placement_.tilings[group_.stages[time]]; }
  // The tiles that a producer warp brings for a stage's epilogue, with the types that stand in for them.
  std::vector<std::pair<Read, std::string>> staged(int time);
  std::string op_type(int time, const EpilogueOp& op, const Shape& shape);
  std::string read_type(int time, const Read& read);
  Members members_at(int time, std::function<std::string(const Read&)> tile_of);
  void add_stores(ValueId value, std::vector<std::string>& ops);
  void add_epilogues(int time, Members& members);

  const Program& program_;
  const Placement& placement_;
  const Group& group_;
  const SharedLayout& shared_;
  KernelText& text_;
  std::set<const Buffer*> counted_;
  double bytes_ = 0;
};

}  // namespace cudaconv::cuda
