#include "cudaconv/cuda/calls.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <string>
#include <utility>

namespace cudaconv::cuda {
namespace {

Members function_members(const std::string& name, float a, float b) {
  return Members().constant("function", "Function::" + name).real("a", a).real("b", b);
}

Members function_members(const Neuron& op) {
  constexpr const char* kNames[] = {"logistic", "relu", "brelu", "softrelu", "abs",
                                    "square",   "sqrt", "tanh",  "linear",   "lab"};
  return function_members(kNames[static_cast<int>(op.function)], op.a, op.b);
}

Array add_map(ProgramBuilder& builder, std::string name, const AxisMap& map) {
  std::vector<int> table = map.first;
  for (std::size_t k = 0; k < map.index.size(); ++k) {
    table.push_back(map.index[k]);
    table.push_back(std::bit_cast<int>(map.weight[k]));
  }
  return builder.add_table(std::move(name), std::as_bytes(std::span(table)));
}

// As Tint reads them.
Array add_channels(ProgramBuilder& builder, const Input& op) {
  std::vector<float> table;
  const bool normalised = !op.channel_means.empty();
  for (int c = 0; c < op.stored.channels; ++c) {
    table.push_back(normalised ? op.channel_means[c] : 0);
    table.push_back(normalised ? op.scale / op.channel_deviations[c] : op.scale);
    for (int k = 0; k < 3; ++k) table.push_back(op.colour_noise > 0 ? op.colour_axes[3 * c + k] : 0);
  }
  return builder.add_table("Channels", std::as_bytes(std::span(table)));
}

}  // namespace

Call activate(const Neuron& op) { return {"Activate", function_members(op)}; }

Call affine(float factor, float offset) { return activate({Function::linear, factor, offset}); }

Call raised_to(float exponent) { return {"Activate", function_members("power", exponent, 0)}; }

bool slope_needs_input(Function function) {
  return function == Function::softrelu || function == Function::abs || function == Function::square ||
         function == Function::lab;
}

Call times_slope(const Neuron& op, ValueId other) {
  if (op.function == Function::linear) return affine(op.a);
  return {"TimesSlope", function_members(op), {{"Other", other}}};
}

Call times_power(ValueId other, float exponent) {
  return {"TimesPower", Members().real("exponent", exponent), {{"Other", other}}};
}

Call add_scaled(ValueId other, float factor) {
  return {"AddScaled", Members().real("factor", factor), {{"Other", other}}};
}

Call drop(const Dropout& op, bool training) {
  if (!training) return affine(1 - op.probability);
  const auto threshold = static_cast<std::int64_t>(std::ceil(op.probability * 0x1p24));
  return {
      .function = "Mask",
      .members = Members().number("stream", op.stream).constant("threshold", std::to_string(threshold) + "U"),
      .instructions = 150};
}

ValueId read_input(ProgramBuilder& builder, const Input& op, const Shape& shape, bool training) {
  std::vector<int>& sources = builder.program.sources;
  const auto slot = std::ranges::find(sources, op.source) - sources.begin();
  if (std::cmp_equal(slot, sources.size())) sources.push_back(op.source);
  Call call{.function = "read_input", .instructions = 60};
  call.members.type("Stored", dims_type(op.stored))
      .type("Element", op.element == Element::uint8 ? "unsigned char" : "float")
      .number("slot", slot)
      .number("source", op.source)
      .number("shuffle_stream", kShuffleStream)
      .flag("random_crop", training && op.random_crop)
      .flag("random_mirror", training && op.random_mirror)
      .flag("alternate_mirror", training && op.alternate_mirror)
      .flag("follows_view", op.follows_view)
      .flag("reflect_edge", op.edge == Edge::reflect)
      .flag("zero_edge", op.edge == Edge::zeros)
      .number("padding", op.padding)
      .number("cutout", training ? op.cutout : 0)
      .flag("centred", !op.mean.empty())
      .real("scale", op.scale);
  if (!op.mean.empty()) call.arrays = {builder.add_table("Mean", std::as_bytes(std::span(op.mean)))};
  const bool jittered = training && (op.brightness > 0 || op.contrast > 0 || op.colour_noise > 0);
  const bool tinted = jittered || !op.channel_means.empty();
  call.members.flag("tinted", tinted);
  if (tinted) {
    call.members.real("brightness", training ? op.brightness : 0)
        .real("contrast", training ? op.contrast : 0)
        .real("colour_noise", training ? op.colour_noise : 0);
    call.arrays.push_back(add_channels(builder, op));
  }
  return builder.add_cells(std::move(call), shape, 4);
}

ValueId remap(ProgramBuilder& builder, const Remap& op, ValueId input, const Shape& shape) {
  Call call{.function = "remap", .reads = {{"In", input}}, .instructions = 500};
  call.arrays = {add_map(builder, "Channels", op.channels), add_map(builder, "Rows", op.y),
                 add_map(builder, "Columns", op.x)};
  return builder.add_cells(std::move(call), shape, 1);
}

ValueId sum_neighbours(ProgramBuilder& builder, const Norm& op, ValueId input, Direction direction) {
  const bool forward = direction == Direction::forward;
  const Window window{op.size, 1, forward ? -(op.size / 2) : op.size / 2 - op.size + 1};
  Call call{op.neighbours == Neighbours::pixels ? "sum_windows" : "sum_channels",
            Members().flag("squares", forward),
            {{"In", input}}};
  call.instructions = 16.0 * op.size * (op.neighbours == Neighbours::pixels ? op.size : 1);
  if (op.neighbours == Neighbours::pixels) {
    call.members.axis("Y", window).axis("X", window).flag("average", false);
  } else {
    call.members.number("size", op.size)
        .number("start", window.start)
        .flag("blocked", op.neighbours == Neighbours::channel_blocks);
  }
  return builder.add_cells(std::move(call), builder.shape(input),
                           op.neighbours == Neighbours::pixels ? 1 : 2);
}

}  // namespace cudaconv::cuda
