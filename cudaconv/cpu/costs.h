// Softmax and the costs, for one case.
#pragma once

#include <span>

namespace cudaconv::cpu {

using Values = std::span<const float>;

// The output may be the first input.
void softmax(Values x, float* y);
void softmax_gradient(Values g, const float* y, float* gx);

void logistic_cost(float label, Values probabilities, float* values);
// With respect to the probabilities, or to the logits that they came from.
void logistic_gradient(float label, Values probabilities, float coefficient, bool through_softmax, float* gx);

float sum_of_squares(Values x);

}  // namespace cudaconv::cpu
