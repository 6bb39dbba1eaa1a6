#include "cudaconv/cuda/products.h"

#include <algorithm>
#include <utility>

#include "cudaconv/cuda/large_tiling.h"

namespace cudaconv::cuda {
namespace {

Stage product_stage(const Geometry& g, Direction direction) {
  Stage stage{.geometry = g, .direction = direction, .flops = g.flops()};
  stage.head.members.axis("Y", g.y)
      .axis("X", g.x)
      .number("channels", g.in.channels)
      .number("filters", g.out.channels)
      .number("groups", g.groups)
      .flag("local", g.local)
      .flag("backward", direction == Direction::backward);
  return stage;
}

Read tiled_operand(const char* name, ValueId value, const Convolution& how) {
  return {name, value, true, how.flattened ? Layout::across_cases : Layout::by_plane, how.flattened};
}

// Then a partial sum for each case is less to write and read back than the case's operands.
bool has_few_weights(const Geometry& g) {
  return g.weights() * 4 * 4 <= (cells_of(g.in) + cells_of(g.out)) * 16;
}

}  // namespace

Array Products::master_weights(const Conv& op) const {
  return {"Weights", Memory::weights, graph_.param_offset(op.weights) * 4};
}

ValueId Products::prepare_input(const Conv& op, const Convolution& how, ValueId value) {
  if (!how.unfolded) return value;
  const Shape given = builder_.shape(value);
  const Shape unfolded{op.x.size * given.channels, given.height, how.geometry.out.width};
  return builder_.add({.head = {"unfold", Members().axis("X", op.x), {{"In", value, true}}},
                       .cells_per_task = planes_of(unfolded.channels)},
                      unfolded);
}

ValueId Products::multiply(const Conv& op, const Convolution& how, Direction direction, ValueId from,
                           ValueId input) {
  const Geometry& g = how.geometry;
  const Shape result = direction == Direction::forward ? g.out : builder_.shape(input);
  Stage stage = product_stage(g, direction);
  Call& head = stage.head;
  head.reads = {{"In", from, true}};
  const PackedWeights& packed = direction == Direction::forward ? how.packed : how.for_backward;
  head.arrays = {{"Weights", Memory::packed, packed.offset, packed.bytes}};
  head.members.flag("by_filters", packed.by_filters);
  stage.can_stream = direction == Direction::forward || packed.by_filters;
  switch (how.method) {
    case Method::plain:
      stage.kind = Kind::plain;
      head.function = "convolve_plainly";
      head.members.flag("rounds", target_.bf16).number("unroll", 1);
      head.arrays = {master_weights(op)};
      break;
    case Method::floats:
      stage.kind = Kind::floats;
      head.function = "convolve_floats";
      head.arrays = {master_weights(op)};
      break;
    case Method::blas:
      stage.kind = Kind::blas;
      head.function = "cublas";
      head.reads[0].layout = Layout::rows;
      head.arrays = {master_weights(op)};
      return builder_.copy({"In", builder_.add(std::move(stage), result), true, Layout::rows});
    case Method::dense:
      return multiply_dense(std::move(stage), result);
    case Method::across_cases:
      stage.kind = Kind::across_cases;
      head.function = "multiply_across";
      head.reads[0].layout = Layout::across_cases;
      break;
    case Method::spatial:
      stage.kind = Kind::convolve;
      head.function = "convolve";
      break;
    case Method::tiled:
      stage.kind = Kind::tiled;
      head.function = "convolve_tiled";
      head.reads[0] = tiled_operand("In", from, how);
      head.members.type("Result", dims_type(direction == Direction::forward ? g.out : g.in));
      break;
  }
  return builder_.add(std::move(stage), result);
}

ValueId Products::multiply_dense(Stage stage, const Shape& result) {
  stage.kind = Kind::one_block;
  stage.head.function = "multiply_dense";
  stage.head.members.number("loads_in_flight", 64);
  const Geometry& g = stage.geometry;
  const int steps = g.in.pixels() * ceil_div(g.in.channels, 16);
  const int shares = std::clamp(kWarps / ceil_div(planes_of(result.channels), 8), 1, ceil_div(steps, 4));
  if (stage.direction == Direction::backward || shares == 1) return builder_.add(std::move(stage), result);

  const ValueId parts = builder_.add(std::move(stage), {result.channels, 1, shares});
  builder_.keep_wide(parts);
  const Members sum =
      Members().axis("Y", {}).axis("X", {.size = shares}).flag("squares", false).flag("average", false);
  return builder_.add_cells({"sum_windows", sum, {{"In", parts}}}, result, 1);
}

bool Products::sum_weight_gradient(const Conv& op, const Convolution& how, ValueId input, ValueId gradient,
                                   const std::optional<BiasUse>& bias) {
  const Geometry& g = how.geometry;
  Stage stage = product_stage(g, Direction::weights);
  stage.sums = {{"Partials", op.weights, op.gradient_scale}};
  Layout layout = Layout::by_case;
  bool biased = false;
  switch (how.method) {
    case Method::plain:
      stage.kind = Kind::plain_job;
      stage.head.function = "weight_gradient_plainly";
      break;
    case Method::floats:
      stage.kind = Kind::float_job;
      stage.head.function = "weight_gradient_floats";
      biased = bias && bias->per_pixel == g.local;
      if (biased) stage.sums.push_back({"BiasPartials", bias->param});
      break;
    case Method::blas:
      stage.kind = Kind::blas;
      stage.head.function = "cublas";
      layout = Layout::rows;
      break;
    case Method::dense:
    case Method::across_cases:
      stage.kind = Kind::across_job;
      stage.head.function = "weight_gradient_across";
      layout = Layout::across_cases;
      biased = bias.has_value();
      if (bias) stage.sums.push_back({"BiasPartials", bias->param, 1, bias->per_pixel ? 1 : g.out.pixels()});
      break;
    case Method::tiled:
      stage.kind = Kind::tiled_job;
      stage.head.function = "weight_gradient_tiled";
      stage.head.arrays = {
          builder_.add_table("Zeros", std::vector<std::byte>(std::size_t{kLongestRun} * 16))};
      stage.head.reads = {tiled_operand("In", input, how), tiled_operand("Gradient", gradient, how)};
      biased = bias && !bias->per_pixel;
      if (biased) add_up_bias(bias->param, gradient);
      builder_.add(std::move(stage));
      return biased;
    case Method::spatial: {
      biased = bias && !bias->per_pixel;
      if (biased) stage.sums.push_back({"BiasPartials", bias->param});
      const bool in_chain = has_few_weights(g) && tile_gradient_of_case(g, biased, target_).has_value();
      stage.kind = in_chain ? Kind::gradient_of_case : Kind::spatial_job;
      stage.head.function = in_chain ? "weight_gradient_of_case" : "weight_gradient";
      break;
    }
  }
  stage.head.members.flag("biased", biased);
  stage.head.reads = {{"In", input, true, layout}, {"Gradient", gradient, true, layout}};
  builder_.add(std::move(stage));
  return biased;
}

void Products::add_up_bias(ParamId bias, ValueId gradient) {
  builder_.add_up(gradient, {"AddUp", Members().flag("rounds", false)}, 1).sums.push_back({"Totals", bias});
}

void Products::sum_bias_gradient(const BiasUse& bias, ValueId gradient) {
  if (builder_.by_plane && !bias.per_pixel) {
    add_up_bias(bias.param, gradient);
    return;
  }
  // To the cost model it is a 1x1 filter over one channel.
  const Shape shape = builder_.shape(gradient);
  builder_.add(
      {.kind = Kind::plain_job,
       .head = {"bias_gradient", Members().flag("per_pixel", bias.per_pixel), {{"Gradient", gradient}}},
       .sums = {{"Partials", bias.param}},
       .geometry = {.out = shape, .local = bias.per_pixel},
       .direction = Direction::weights});
}

}  // namespace cudaconv::cuda
