#include "cudaconv/cuda/lower/products.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "cudaconv/cuda/model/large_tiling.h"

namespace cudaconv::cuda {
namespace {

calls::Product product_of(const Geometry& g, Direction direction) {
  return {g.y, g.x, g.in.channels, g.out.channels, g.groups, g.local, direction == Direction::backward};
}

// What a Method comes to.
struct Kernels {
  Kind multiply;
  Kind gradient;
  Layout layout;  // of the weight gradient's operands, and unless it is dense of the others' too
  bool packed;    // whether it reads the weights' packed copies
};

Kernels kernels_of(const Convolution& how) {
  switch (how.method) {
    case Method::plain:
      return {Kind::convolve_plainly, Kind::weight_gradient_plainly, Layout::by_case, false};
    case Method::floats:
      return {Kind::convolve_floats, Kind::weight_gradient_floats, Layout::by_case, false};
    case Method::blas:
      return {Kind::cublas, Kind::cublas, Layout::rows, false};
    case Method::dense:
      return {Kind::multiply_dense, Kind::weight_gradient_across, Layout::across_cases, true};
    case Method::across_cases:
      return {Kind::multiply_across, Kind::weight_gradient_across, Layout::across_cases, true};
    case Method::spatial:
      return {Kind::convolve, Kind::weight_gradient, Layout::by_case, true};
    case Method::tiled:
      return {Kind::convolve_tiled, Kind::weight_gradient_tiled,
              how.flattened ? Layout::across_cases : Layout::by_plane, true};
    case Method::planes:
      return {Kind::convolve_planes, Kind::convolve_planes, Layout::by_plane, false};
  }
  unreachable();
}

bool can_sum_bias(const Convolution& how, const BiasUse& bias) {
  switch (how.method) {
    case Method::plain:
    case Method::blas:
      return false;
    case Method::floats:
      return bias.per_pixel == how.geometry.local;
    case Method::dense:
    case Method::across_cases:
      return true;
    case Method::spatial:
    case Method::tiled:
    case Method::planes:
      return !bias.per_pixel;
  }
  unreachable();
}

constexpr std::int64_t kMostHeldOperandBytes = 200'000;

// Then a partial sum for each case is less to write and read back than the case's operands, which fit on
// chip.
bool has_few_weights(const Geometry& g) {
  const std::int64_t operands = (vectors_of(g.in) + vectors_of(g.out)) * 16;
  return g.weights() * 4 * 4 <= operands && operands <= kMostHeldOperandBytes;
}

}  // namespace

ValueId Products::prepare_input(const Conv& op, const Convolution& how, ValueId value, bool sole_reader) {
  if (const auto& folding = how.packed.folded) {
    const int planes = planes_of(how.geometry.in.channels);
    Stage& made = builder_.program.stages[builder_.producer(value)];
    auto* reading = std::get_if<calls::ReadInput>(&made.head.function);
    if (reading == nullptr || !made.epilogue.empty() || !sole_reader)
      return builder_.add({.head = {calls::Fold{{value, true}, *folding}}, .vectors_per_task = planes},
                          how.geometry.in);
    reading->folded = folding;
    made.vectors_per_task = planes;
    builder_.program.values[value].shape = how.geometry.in;
    return value;
  }
  if (!how.unfolded) return value;
  const Shape given = builder_.shape(value);
  const Shape unfolded{op.x.size * given.channels, given.height, how.geometry.out.width};
  return builder_.add(
      {.head = {calls::Unfold{{value, true}, op.x}}, .vectors_per_task = planes_of(unfolded.channels)},
      unfolded);
}

ValueId Products::multiply(const Conv& op, const Convolution& how, Direction direction, ValueId from,
                           ValueId input) {
  const Geometry& g = how.geometry;
  const bool forward = direction == Direction::forward;
  const Shape result = forward ? g.out : builder_.shape(input);
  if (how.method == Method::planes) {
    const ValueId product = builder_.add(planes_stage(op, how, direction, from), result);
    if (!forward) planes_gradients_[&how] = builder_.producer(product);
    return product;
  }
  const Kernels kernels = kernels_of(how);
  const PackedWeights& packed = forward ? how.packed : how.for_backward;
  const Read in{from, true, how.method == Method::dense ? Layout::by_case : kernels.layout, how.flattened};
  const Array weights = kernels.packed ? Array{Memory::packed, packed.offset, packed.bytes}
                                       : Array{Memory::weights, graph_.param_offset(op.weights) * 4};
  Stage stage{.kind = kernels.multiply,
              .head = {calls::Multiply{product_of(g, direction), in, weights, packed.by_filters,
                                       target_.precision, forward ? g.out : g.in}},
              .geometry = g,
              .direction = direction,
              .can_stream = forward || packed.by_filters,
              .flops = g.flops()};
  if (how.method == Method::dense && forward) return multiply_dense(std::move(stage), result);
  const ValueId product = builder_.add(std::move(stage), result);
  return how.method == Method::blas ? builder_.copy({product, true, Layout::rows}) : product;
}

Stage Products::planes_stage(const Conv& op, const Convolution& how, Direction direction,
                             ValueId from) const {
  const Geometry& g = how.geometry;
  const calls::ConvolvePlanes call{product_of(g, direction),
                                   {from, true, Layout::by_plane},
                                   {Memory::weights, graph_.param_offset(op.weights) * 4},
                                   direction == Direction::forward ? g.out : g.in,
                                   true};
  return {.kind = Kind::convolve_planes,
          .head = {call},
          .geometry = g,
          .direction = direction,
          .flops = g.flops()};
}

// Both gradients come from one read of the tensors.
void Products::sum_planes_gradient(const Conv& op, const Convolution& how, ValueId input, ValueId gradient) {
  const bool alone = !planes_gradients_.contains(&how);
  if (alone) builder_.add(planes_stage(op, how, Direction::backward, gradient));
  Stage& stage = alone ? builder_.program.stages.back() : builder_.program.stages[planes_gradients_.at(&how)];
  auto& call = std::get<calls::ConvolvePlanes>(stage.head.function);
  call.multiplies = !alone;
  call.other = Read{input, true, Layout::by_plane};
  stage.sums.push_back({SumsName::partials, op.weights, op.gradient_scale});
  if (!alone) stage.flops *= 2;
}

ValueId Products::multiply_dense(Stage stage, const Shape& result) {
  const Geometry& g = stage.geometry;
  const int steps = g.in.pixels() * ceil_div(g.in.channels, 16);
  const int shares = std::clamp(kWarps / ceil_div(planes_of(result.channels), 8), 1, ceil_div(steps, 4));
  if (shares == 1) return builder_.add(std::move(stage), result);

  const ValueId parts = builder_.add(std::move(stage), {result.channels, 1, shares});
  builder_.keep_precise(parts);
  return builder_.add_vectors({calls::SumWindows{{parts}, {}, {.size = shares}}}, result);
}

bool Products::sum_weight_gradient(const Conv& op, const Convolution& how, ValueId input, ValueId gradient,
                                   const std::optional<BiasUse>& bias) {
  const Geometry& g = how.geometry;
  const Kernels kernels = kernels_of(how);
  const bool biased = bias && can_sum_bias(how, *bias);
  if (how.method == Method::planes) {
    sum_planes_gradient(op, how, input, gradient);
    if (bias && biased) add_up_bias(bias->param, gradient);
    return biased;
  }
  calls::WeightGradient call{product_of(g, Direction::weights),
                             {input, true, kernels.layout, how.flattened},
                             {gradient, true, kernels.layout, how.flattened},
                             biased};
  Stage stage{.kind = kernels.gradient,
              .sums = {{SumsName::partials, op.weights, op.gradient_scale}},
              .geometry = g,
              .direction = Direction::weights,
              .flops = g.flops()};
  if (how.method == Method::tiled) {
    call.zeros = builder_.add_table(std::vector<std::byte>(std::size_t{kLongestRun} * 16));
    call.biased = false;
    call.folded = how.packed.folded;
    call.merged = how.packed.merged;
    if (bias && biased) add_up_bias(bias->param, gradient);
  } else if (bias && biased) {
    const bool by_pixel = stage.kind == Kind::weight_gradient_across && !bias->per_pixel;
    stage.sums.push_back({SumsName::bias_partials, bias->param, 1, by_pixel ? g.out.pixels() : 1});
  }
  if (how.method == Method::spatial) stage.sums[0].channels = g.channels();
  if (how.method == Method::spatial && has_few_weights(g) && tile_gradient_of_case(g, biased, target_))
    stage.kind = Kind::weight_gradient_of_case;
  stage.head = {call};
  builder_.add(std::move(stage));
  return biased;
}

void Products::add_up_bias(ParamId bias, ValueId gradient) {
  builder_.add_up(gradient, calls::AddUp{Element::fp32}, 1).sums.push_back({SumsName::bias_partials, bias});
}

void Products::sum_scale_gradient(ParamId scales, const calls::AddUpGradient& op, ValueId gradient,
                                  std::optional<ParamId> bias) {
  Stage& stage = builder_.add_up(gradient, op, 2);
  stage.sums.push_back({SumsName::scale_partials, scales});
  if (bias) stage.sums.push_back({SumsName::bias_partials, *bias});
}

void Products::sum_bias_gradient(const BiasUse& bias, ValueId gradient) {
  if (builder_.by_plane && !bias.per_pixel) {
    add_up_bias(bias.param, gradient);
    return;
  }
  // To the cost model it is a 1x1 filter over one channel.
  builder_.add({.kind = Kind::weight_gradient_plainly,
                .head = {calls::BiasGradient{{gradient}, bias.per_pixel}},
                .sums = {{SumsName::partials, bias.param}},
                .geometry = {.out = builder_.shape(gradient), .local = bias.per_pixel},
                .direction = Direction::weights});
}

}  // namespace cudaconv::cuda
