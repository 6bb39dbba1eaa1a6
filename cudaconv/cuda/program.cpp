#include "cudaconv/cuda/program.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>

#include "cudaconv/cuda/large_tiling.h"

namespace cudaconv::cuda {
namespace {

// A case's tile is indexed by ints, and a cell may take 32 bytes.
constexpr std::int64_t kMostCells = (std::int64_t{1} << 26) - (1 << 20);
// A sweep numbers the minibatch's pixels by ints.
constexpr std::int64_t kMostSweptPixels = std::int64_t{1} << 30;

// Those that take their cases from Tasks in then.cuh.
bool can_sweep(const std::string& function) {
  constexpr std::array<std::string_view, 8> kFunctions = {
      "copy",           "sum_windows",  "max_windows",           "maxabs_windows",
      "spread_windows", "sum_channels", "channel_norm_gradient", "shift_channels"};
  return std::ranges::find(kFunctions, function) != kFunctions.end();
}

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
  if (by_plane && stage.kind == Kind::cells && can_sweep(stage.head.function) &&
      std::max(result.pixels(), shape(stage.head.reads[0].value).pixels()) > 1 &&
      program.stages[producer(stage.head.reads[0].value)].head.function != "multiply_dense") {
    stage.kind = Kind::sweep;
  }
  if (stage.kind == Kind::sweep && std::int64_t{minibatch} * result.pixels() > kMostSweptPixels) {
    throw std::invalid_argument(
        nvmatrix::concat("layer '", layer, "': the minibatch has too many pixels for the GPU's kernels"));
  }
  stage.head.result = new_value(result, static_cast<int>(program.stages.size()));
  stage.head.members.type("Shape", dims_type(result));
  add(std::move(stage));
  return program.stages.back().head.result;
}

ValueId ProgramBuilder::add_cells(Call head, const Shape& result, int together) {
  head.members.number("unroll", together);
  return add({.kind = Kind::cells, .head = std::move(head), .tasks_together = together}, result);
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

bool ProgramBuilder::can_join(ValueId input, const Call& link) const {
  return last_result(program.stages[producer(input)]) == input &&
         std::ranges::all_of(link.reads,
                             [&](const Read& read) { return producer(read.value) < producer(input); });
}

Call& ProgramBuilder::append(ValueId input, Call link) {
  if (!can_join(input, link)) input = copy({"In", input});

  Stage& stage = program.stages[producer(input)];
  if (std::ranges::find(stage.layers, layer) == stage.layers.end()) stage.layers.push_back(layer);
  if (stage.kind == Kind::across_cases || (stage.kind == Kind::tiled && stage.head.reads[0].flattened)) {
    for (Read& read : link.reads) read.layout = Layout::across_cases;
  }
  link.members.type("Shape", dims_type(shape(input)));
  link.result = new_value(shape(input), producer(input));
  return stage.links.emplace_back(std::move(link));
}

ValueId ProgramBuilder::link(ValueId input, Call link) { return append(input, std::move(link)).result; }

void ProgramBuilder::observe(ValueId input, Call link) { append(input, std::move(link)).result = kNoValue; }

ValueId ProgramBuilder::sweep(ValueId input) {
  const Shape same = shape(input);
  return add({.kind = Kind::sweep,
              .head = {"copy", Members().number("unroll", 4), {{"In", input}}},
              .tasks_together = 4},
             same);
}

Stage& ProgramBuilder::add_up(ValueId input, Call link, int totals) {
  const Stage& made = program.stages[producer(input)];
  const bool spans_cases =
      made.kind == Kind::sweep ||
      (made.kind == Kind::tiled && (!made.head.reads[0].flattened || shape(input).pixels() == 1));
  if (!spans_cases || made.totals > 0 || !can_join(input, link)) input = sweep(input);
  observe(input, std::move(link));
  Stage& stage = program.stages[producer(input)];
  stage.totals = totals;
  return stage;
}

bool ProgramBuilder::can_pool_in_registers(ValueId input, const Target& target) const {
  const Stage& made = program.stages[producer(input)];
  return made.kind == Kind::tiled && made.direction == Direction::forward && made.totals == 0 &&
         made.winners == kNoValue && can_join(input, {}) &&
         tile_over_minibatch(made.geometry, made.direction, true, target).cycles < kNever;
}

ValueId ProgramBuilder::pool_in_registers(ValueId input, const Shape& result) {
  const ValueId maxima = link(input, {.function = std::string(kPoolLink)});
  program.values[maxima].shape = result;
  program.stages[producer(maxima)].winners = new_value(result, producer(maxima));
  return maxima;
}

Array ProgramBuilder::reserve(std::string name, std::int64_t floats) {
  return {std::move(name), Memory::arena,
          std::exchange(program.reserved_bytes, program.reserved_bytes + round_up(floats * 4, 128))};
}

Program ProgramBuilder::finish() {
  const auto lay_out = [&](Call& call) {
    for (Read& read : call.reads) {
      if (by_plane && read.layout == Layout::by_case && shape(read.value).pixels() > 1)
        read.layout = Layout::by_plane;
    }
  };
  for (Stage& stage : program.stages) {
    if (stage.flops == 0 || stage.kind == Kind::plain || stage.kind == Kind::plain_job) lay_out(stage.head);
    std::ranges::for_each(stage.links, lay_out);
  }
  return std::move(program);
}

Array ProgramBuilder::add_table(std::string name, std::span<const std::byte> bytes) {
  const std::size_t offset = round_up(program.tables.size(), 16);
  program.tables.resize(offset + bytes.size());
  std::ranges::copy(bytes, program.tables.begin() + static_cast<std::ptrdiff_t>(offset));
  return {std::move(name), Memory::tables, static_cast<std::int64_t>(offset)};
}

}  // namespace cudaconv::cuda
