#include "cudaconv/cuda/codegen/stage_structs.h"

#include <algorithm>
#include <functional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "cudaconv/ir/neurons.cuh"
#include "nvmatrix/text.h"

namespace cudaconv::cuda {
namespace {

using nvmatrix::concat;

bool is_clipping(const EpilogueOp& op) {
  const auto* call = std::get_if<calls::Activate>(&op.function);
  return call != nullptr &&
         (call->op.function == Function::relu || (call->op.function == Function::brelu && call->op.a >= 0));
}

}  // namespace

Array StageStructs::in_arena(const std::variant<Tile, SumsId>& key) {
  const Buffer& buffer = placement_.arena.buffers.at(key);
  if (counted_.insert(&buffer).second) bytes_ += static_cast<double>(buffer.size);
  return {Memory::arena, buffer.offset};
}

std::string StageStructs::tile_type(const Tile& tile, const Array& place, bool flattened) {
  const Strides strides(program_, tile);
  const Shape& shape = program_.values[tile.value].shape;
  if (tile.layout == Layout::signs)
    return concat("Signs<", dims_type(shape), ", ", text_.type_of(place), ", ", strides.of_unit, ">");
  return concat("Tile<", dims_type(flattened ? Shape{shape.size()} : shape),
                ", Element::", name_of(tile.element), ", ", text_.type_of(place), ", ",
                place.memory == Memory::shared ? 0 : strides.of_case, ", ", strides.of_unit, ", ",
                flattened ? strides.of_case : strides.of_pixel, ">");
}

std::vector<std::pair<Read, std::string>> StageStructs::staged(int time) {
  const auto* tiles = std::get_if<TiledShape>(&tiling(time).shape);
  if (tiles == nullptr) return {};
  const StagedShape& ring = tiles->operands;
  std::vector<std::pair<Read, std::string>> found;
  int bytes = 0;
  for (const Read& read : program_.epilogue_operands(stage(time))) {
    if (bytes + staged_bytes(read) > ring.vector_bytes) break;
    const int offset =
        ring.staged_offset + bytes * ring.staged_depth * ring.staged_planes * ring.staged_pixels;
    found.emplace_back(read, concat("Staged<", read_type(time, read), ", ", offset, ">"));
    bytes += staged_bytes(read);
  }
  return found;
}

std::string StageStructs::op_type(int time, const EpilogueOp& op, const Shape& shape) {
  const auto tile_of = [&, tiles = staged(time)](const Read& read) {
    const auto found = std::ranges::find(tiles, read, &std::pair<Read, std::string>::first);
    return found != tiles.end() ? found->second : read_type(time, read);
  };
  return concat(name_in(op.function), "<",
                members_at(time, tile_of).add("shape", shape).fields(op.function).declare(), ">");
}

std::string StageStructs::read_type(int time, const Read& read) {
  const Tile tile(program_, read);
  if (const Stage& source = program_.producer_of(read.value); source.recomputed) {
    std::vector<std::string> ops;
    for (const EpilogueOp& op : source.ops_up_to(read.value))
      ops.push_back(op_type(time, op, program_.values[read.value].shape));
    const bool clips = read.as_operand && !ops.empty() && is_clipping(source.ops_up_to(read.value).back());
    const std::string last = clips ? ", " + ops.back() : "";
    if (clips) ops.pop_back();
    return concat("Recomputed<", read_type(time, source.input()),
                  ", Element::", name_of(read.as_operand ? tile.element : Element::fp32), ", Fused<",
                  joined(ops), ">", last, ">");
  }
  const SharedBuffer* buffer = shared_.find(tile, time);
  return buffer != nullptr ? tile_type(tile, {Memory::shared, buffer->offset})
                           : tile_type(tile, in_arena(tile), read.flattened);
}

Members StageStructs::members_at(int time, std::function<std::string(const Read&)> tile_of) {
  const auto array_of = [this, time](const Array& array) {
    const bool streamed = array.memory == Memory::packed && shared_.find(Ring{}, time) != nullptr;
    const SharedBuffer* buffer = streamed ? nullptr : shared_.find(ArrayId{array.memory, array.offset}, time);
    return buffer != nullptr ? Array{Memory::shared, buffer->offset} : array;
  };
  return Members(text_, {std::move(tile_of), array_of});
}

void StageStructs::add_stores(ValueId value, std::vector<std::string>& ops) {
  for (const SharedBuffer& buffer : shared_.all) {
    const auto* tile = std::get_if<Tile>(&buffer.content);
    if (tile != nullptr && tile->value == value && !buffer.fetched)
      ops.push_back("Store<" + tile_type(*tile, {Memory::shared, buffer.offset}) + ">");
  }
  for (const auto& [key, buffer] : placement_.arena.buffers) {
    const auto* tile = std::get_if<Tile>(&key);
    if (tile == nullptr || tile->value != value) continue;
    if (program_.values[value].made_of.empty() || !tile->can_be_view(program_))
      ops.push_back("Store<" + tile_type(*tile, in_arena(key)) + ">");
  }
}

void StageStructs::add_epilogues(int time, Members& members) {
  const Stage& own = stage(time);
  std::vector<std::string> ops;
  const auto end_list = [&](const char* name) {
    members.type(name, "Fused<" + joined(std::exchange(ops, {})) + ">");
  };
  const char* list = "epilogue";
  // Stores wait for the ops that only observe, whose loads could not overtake them.
  ValueId unstored = own.head.result;
  for (const EpilogueOp& op : own.epilogue) {
    const Shape& shape = program_.values[unstored].shape;
    if (op.result != kNoValue) add_stores(std::exchange(unstored, op.result), ops);
    if (is_any_of<calls::Pool>(op.function)) {
      end_list(std::exchange(list, "after_pooling"));
    } else {
      ops.push_back(op_type(time, op, shape));
    }
  }
  add_stores(unstored, ops);
  end_list(list);
  if (own.winners == kNoValue) return;
  add_stores(own.winners, ops);
  end_list("winners");
}

std::string StageStructs::declare(int time) {
  const Stage& own = stage(time);
  const Tiling& tiles = tiling(time);
  Members members = members_at(time, [&](const Read& read) { return read_type(time, read); });
  members.fields(own.head.function)
      .fields(tiles.shape)
      .add("splits", tiles.splits)
      .add("blocks", tiles.blocks)
      .add("product_warps", tiles.product_warps);
  if (own.head.result != kNoValue) {
    members.add("shape", program_.values[own.head.result].shape)
        .add("unroll", own.tasks_together)
        .add("totals", own.totals);
    add_epilogues(time, members);
  }
  if (scope_of(own.kind) == Scope::minibatch) members.add("reversed", argument(own.reversed ? 1 : 0));
  std::vector<std::string> sources;
  for (const auto& [read, type] : staged(time)) sources.push_back(type);
  if (own.kind == Kind::convolve_tiled) members.type("sources", "Each<" + joined(sources) + ">");
  if (own.totals_array) members.add("totals", *own.totals_array);
  if (scope_of(own.kind) == Scope::grouped) members.add("updates", own.update.has_value());
  if (own.update) {
    members.type("update", Members(text_).fields(*own.update).declare());
    bytes_ += bytes_moved(*own.update);
  }
  for (int i = own.update ? 1 : 0; std::cmp_less(i, own.sums.size()); ++i)
    members.add(name_of(own.sums[i].name), in_arena(SumsId{group_.stages[time], i}));
  if (own.coefficients) members.type("kept", text_.type_of(*own.coefficients));
  if (own.kind == Kind::convolve || own.kind == Kind::weight_gradient_of_case || own.coefficients ||
      is_any_of<calls::TotalsOfCase>(own.head.function)) {
    const auto or_none = [&](const Content& content) {
      const SharedBuffer* buffer = shared_.find(content, time);
      return buffer != nullptr ? *buffer : SharedBuffer{};
    };
    const SharedBuffer ring = or_none(Ring{});
    members.add("scratch", or_none(Scratch{}).offset).add("exchange", or_none(Exchange{}).offset);
    members.add("ring", ring.offset).add("depth", ring.barriers).add("first_barrier", ring.first_barrier);
  }
  return members.declare();
}

}  // namespace cudaconv::cuda
