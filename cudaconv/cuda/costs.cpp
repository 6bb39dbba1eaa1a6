#include "cudaconv/cuda/costs.h"

#include <string>
#include <utility>

namespace cudaconv::cuda {
namespace {

// The function of costs.cuh whose name ends in `suffix`.
Call call_of(const Op& op, const std::string& suffix, ValueId targets, ValueId predictions) {
  Call call{.function = "cross_entropy" + suffix, .reads = {{"Targets", targets}, {"In", predictions}}};
  call.members.real("coefficient", cost_coefficient(op).value_or(0));
  if (const auto* logistic = std::get_if<LogisticCost>(&op)) {
    call.function = "logistic" + suffix;
    call.members.real("smoothing", logistic->smoothing).number("top_k", logistic->top_k);
  } else if (const auto* binary = std::get_if<BinaryCost>(&op)) {
    call.function = "binary" + suffix;
    call.members.real("positive_weight", binary->positive_weight).flag("counts", binary->counts);
  }
  return call;
}

}  // namespace

ValueId cost_values(ProgramBuilder& builder, const Node& cost, ValueId targets, ValueId predictions) {
  return builder.add({.kind = Kind::one_block, .head = call_of(cost.op, "_cost", targets, predictions)},
                     cost.shape);
}

ValueId cost_gradient(ProgramBuilder& builder, const Node& cost, ValueId targets, ValueId predictions,
                      bool fused) {
  Call call = call_of(cost.op, "_gradient", targets, predictions);
  call.members.flag("fused", fused);
  const Shape shape = builder.shape(predictions);
  // Its targets need not add up to 1, so their sum is part of the gradient.
  if (std::holds_alternative<CrossEntropyCost>(cost.op)) {
    return builder.add({.kind = Kind::one_block, .head = std::move(call)}, shape);
  }
  return builder.add_cells(std::move(call), shape, 1);
}

}  // namespace cudaconv::cuda
