#include "cudaconv/cuda/program.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace cudaconv::cuda {
namespace {

// A case's tile is indexed by ints, and a cell may take 32 bytes.
constexpr std::int64_t kMostCells = (std::int64_t{1} << 26) - (1 << 20);

}  // namespace

ValueId last_result(const Stage& stage) {
  ValueId last = stage.head.result;
  for (const Call& link : stage.links) {
    if (link.result != kNoValue) last = link.result;
  }
  return last;
}

ValueId ProgramBuilder::new_value(const Shape& shape, int producer) {
  if (std::int64_t{planes_of(shape.channels)} * (shape.pixels() | 1) > kMostCells) {
    throw std::invalid_argument(
        nvmatrix::concat("layer '", layer, "': one case is too large for the GPU's kernels"));
  }
  program.values.push_back({.shape = shape, .producer = producer});
  return static_cast<ValueId>(program.values.size()) - 1;
}

void ProgramBuilder::add(Stage stage) {
  stage.layers = {layer};
  program.stages.push_back(std::move(stage));
}

ValueId ProgramBuilder::add(Stage stage, const Shape& result) {
  stage.head.result = new_value(result, static_cast<int>(program.stages.size()));
  stage.head.members.type("Shape", dims_type(result));
  add(std::move(stage));
  return program.stages.back().head.result;
}

ValueId ProgramBuilder::add_cells(Call head, const Shape& result, int together) {
  head.members.number("unroll", together);
  return add({.kind = Kind::cells, .head = std::move(head)}, result);
}

ValueId ProgramBuilder::add_winners() {
  Stage& stage = program.stages.back();
  stage.winners = new_value(shape(stage.head.result), producer(stage.head.result));
  return stage.winners;
}

ValueId ProgramBuilder::copy(Read from) {
  const Shape same = shape(from.value);
  return add_cells({.function = "copy", .reads = {std::move(from)}}, same, 4);
}

Call& ProgramBuilder::append(ValueId input, Call link) {
  const bool reads_are_ready = std::ranges::all_of(
      link.reads, [&](const Read& read) { return producer(read.value) < producer(input); });
  if (!reads_are_ready || last_result(program.stages[producer(input)]) != input) input = copy({"In", input});

  Stage& stage = program.stages[producer(input)];
  if (std::ranges::find(stage.layers, layer) == stage.layers.end()) stage.layers.push_back(layer);
  if (stage.kind == Kind::across_cases) {
    for (Read& read : link.reads) read.layout = Layout::across_cases;
  }
  link.members.type("Shape", dims_type(shape(input)));
  link.result = new_value(shape(input), producer(input));
  return stage.links.emplace_back(std::move(link));
}

ValueId ProgramBuilder::link(ValueId input, Call link) { return append(input, std::move(link)).result; }

void ProgramBuilder::observe(ValueId input, Call link) { append(input, std::move(link)).result = kNoValue; }

Array ProgramBuilder::add_table(std::string name, std::span<const std::byte> bytes) {
  const std::size_t offset = round_up(program.tables.size(), 16);
  program.tables.resize(offset + bytes.size());
  std::ranges::copy(bytes, program.tables.begin() + static_cast<std::ptrdiff_t>(offset));
  return {std::move(name), Memory::tables, static_cast<std::int64_t>(offset)};
}

}  // namespace cudaconv::cuda
