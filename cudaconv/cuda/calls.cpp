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

Members function_members(const Neuron& op, bool rounded) {
  constexpr const char* kNames[] = {"logistic", "relu",   "brelu", "softrelu", "abs",  "square", "sqrt",
                                    "tanh",     "linear", "lab",   "gelu",     "silu", "log",    "drelu"};
  const bool quick = rounded && (op.function == Function::gelu || op.function == Function::silu);
  return function_members(std::string(quick ? "quick_" : "") + kNames[static_cast<int>(op.function)], op.a,
                          op.b);
}

double instructions_of(const Neuron& op, bool rounded) {
  if (op.function < Function::gelu) return Call().instructions;
  return rounded && op.function <= Function::silu ? 80 : 300;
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

Call activate(const Neuron& op, bool rounded) {
  return {.function = "Activate",
          .members = function_members(op, rounded),
          .instructions = instructions_of(op, rounded)};
}

Call affine(float factor, float offset) { return activate({Function::linear, factor, offset}); }

Call raised_to(float exponent) { return {"Activate", function_members("power", exponent, 0)}; }

Call times_slope(const Neuron& op, ValueId other, bool rounded) {
  if (op.function == Function::linear) return affine(op.a);
  return {.function = "TimesSlope",
          .members = function_members(op, rounded),
          .reads = {{"Other", other}},
          .instructions = instructions_of(op, rounded)};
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

ValueId shift_channels(ProgramBuilder& builder, ValueId input, int shift, const Shape& shape) {
  return builder.add_cells({"shift_channels", Members().number("shift", shift), {{"In", input}}}, shape, 2);
}

ValueId concatenate(ProgramBuilder& builder, std::span<const ValueId> inputs, const Shape& shape) {
  ValueId joined = shift_channels(builder, inputs[0], 0, shape);
  int shift = 0;
  for (std::size_t i = 1; i < inputs.size(); ++i) {
    shift -= builder.shape(inputs[i - 1]).channels;
    joined = builder.link(joined, {"AddShifted", Members().number("shift", shift), {{"Other", inputs[i]}}});
  }
  return joined;
}

ValueId zoom(ProgramBuilder& builder, const Zoom& op, ValueId input, const Shape& shape, bool training) {
  Call call{.function = "zoom", .reads = {{"In", input}}, .instructions = 120};
  call.members.number("stream", op.stream).real("max_scale", op.max_scale).flag("training", training);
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
