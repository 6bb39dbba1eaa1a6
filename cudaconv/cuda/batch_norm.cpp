#include "cudaconv/cuda/batch_norm.h"

#include <utility>

#include "cudaconv/cuda/large_tiling.h"

namespace cudaconv::cuda {
namespace {

constexpr std::int64_t kCoefficientRows = 6;

Stage gathering(const Shape& shape, Array totals, int splits) {
  totals.name = "Totals";
  return {.kind = Kind::per_channel,
          .head = {.members = Members().type("Shape", dims_type(shape)).number("splits", splits),
                   .arrays = {std::move(totals)}},
          .geometry = {.out = shape}};
}

Stage calling(Stage stage, const Call& call) {
  stage.head.function = call.function;
  stage.head.members.append(call.members);
  stage.head.arrays.insert(stage.head.arrays.end(), call.arrays.begin(), call.arrays.end());
  return stage;
}

}  // namespace

BatchNormStages::BatchNormStages(ProgramBuilder& builder, const Graph& graph, NodeId node,
                                 const Target& target)
    : builder_(&builder),
      graph_(&graph),
      target_(&target),
      op_(std::get<BatchNorm>(graph.node(node).op)),
      shape_(graph.node(node).shape) {}

Call BatchNormStages::with_params(std::string function) const {
  const auto array = [&](const char* name, ParamId id) {
    return Array{name, Memory::weights, graph_->param_offset(id) * 4};
  };
  return {std::move(function),
          Members()
              .flag("scaled", op_.scale.has_value())
              .flag("biased", op_.bias.has_value())
              .real("epsilon", op_.epsilon),
          {},
          {array("Mean", op_.mean), array("Variance", op_.variance),
           array("Scale", op_.scale.value_or(op_.mean)), array("Bias", op_.bias.value_or(op_.mean))}};
}

Stage BatchNormStages::add_up(ValueId value, Call link) {
  link.members.flag("rounds", target_->bf16 && !builder_->program.values[value].wide);
  Stage& stage = builder_->add_up(value, std::move(link), 2);
  const int splits = tile_alone(builder_->program, stage, *target_).splits;
  stage.head.arrays.push_back(builder_->reserve("Totals", std::int64_t{splits} * 2 * shape_.channels));
  return gathering(shape_, stage.head.arrays.back(), splits);
}

Stage BatchNormStages::over_ranks(Stage stage) {
  if (!target_->ranks) return stage;
  const Array merged = builder_->reserve("Merged", std::int64_t{2} * shape_.channels);
  builder_->add(calling(std::move(stage), {.function = "merge_totals", .arrays = {merged}}));
  builder_->add(
      {.kind = Kind::rank_sum, .head = {.arrays = {merged}}, .geometry = {.out = {2 * shape_.channels}}});
  return gathering(shape_, merged, 1);
}

void BatchNormStages::add_statistics(Stage stage, bool refines, bool moves) {
  Call call = with_params("batch_statistics");
  call.members.flag("refines", refines).flag("moves", moves).real("keep", op_.keep);
  call.arrays.push_back(coefficients_);
  stage = calling(over_ranks(std::move(stage)), call);
  stage.without_cases = true;
  builder_->add(std::move(stage));
}

ValueId BatchNormStages::forward(ValueId input, Mode mode) {
  if (mode == Mode::test) return builder_->link(input, with_params("NormalizeAsLearnt"));

  coefficients_ = builder_->reserve("Coefficients", kCoefficientRows * round_up(shape_.channels, 8));
  // The mean square less the squared mean keeps the digits of bf16, but not those of float32.
  const bool twice = !target_->bf16 || builder_->program.values[input].wide;
  input_ = input;
  add_statistics(add_up(input_, {.function = "AddUp"}), false, !twice && mode == Mode::train);
  if (twice) {
    const ValueId centred =
        builder_->link(builder_->sweep(input_), {.function = "Centre", .arrays = {coefficients_}});
    builder_->keep_wide(centred);
    add_statistics(add_up(centred, {.function = "AddUp"}), true, mode == Mode::train);
  }
  return builder_->link(builder_->copy({"In", input_}), {.function = "Normalize", .arrays = {coefficients_}});
}

Call BatchNormStages::from_input(Call times_slope) const {
  times_slope.function = "TimesSlopeOfNormalized";
  times_slope.reads = {{"Other", input_}};
  times_slope.arrays = {coefficients_};
  return times_slope;
}

void BatchNormStages::sum_gradient(ValueId gradient) {
  if (std::exchange(summed_gradient_, true)) return;
  const Stage totals = add_up(
      gradient, {.function = "AddUpGradient", .reads = {{"Other", input_}}, .arrays = {coefficients_}});

  const auto add = [&](const Stage& from, bool with_partials) {
    const auto learns = [&](const std::optional<ParamId>& id) {
      return with_partials && id && graph_->param(*id).trainable;
    };
    Stage stage = calling(from, {"gradient_statistics",
                                 Members().flag("scaled", learns(op_.scale)).flag("biased", learns(op_.bias)),
                                 {},
                                 {coefficients_}});
    if (op_.scale && learns(op_.scale)) stage.sums.push_back({"ScalePartials", *op_.scale});
    if (op_.bias && learns(op_.bias)) stage.sums.push_back({"BiasPartials", *op_.bias});
    builder_->add(std::move(stage));
  };
  add(totals, true);
  // The Params' gradients are summed over the ranks later, with all the others.
  if (target_->ranks) add(over_ranks(totals), false);
}

ValueId BatchNormStages::backward(ValueId gradient) {
  sum_gradient(gradient);
  return builder_->link(
      builder_->copy({"In", gradient}),
      {.function = "ThroughStatistics", .reads = {{"Other", input_}}, .arrays = {coefficients_}});
}

}  // namespace cudaconv::cuda
