#include "cudaconv/cpu/costs.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>
#include <optional>

namespace cudaconv::cpu {
namespace {

std::optional<std::size_t> class_of(float label, std::size_t classes) {
  if (label >= 0 && static_cast<double>(label) < static_cast<double>(classes)) {
    return static_cast<std::size_t>(label);
  }
  return std::nullopt;
}

double dot(Values a, const float* b) {
  double sum = 0;
  for (std::size_t i = 0; i < a.size(); ++i) sum += static_cast<double>(a[i]) * b[i];
  return sum;
}

}  // namespace

void softmax(Values x, float* y) {
  const float largest = std::ranges::max(x);
  double sum = 0;
  for (std::size_t i = 0; i < x.size(); ++i) {
    y[i] = std::exp(x[i] - largest);
    sum += y[i];
  }
  for (std::size_t i = 0; i < x.size(); ++i) y[i] /= static_cast<float>(sum);
}

void softmax_gradient(Values g, const float* y, float* gx) {
  const auto expected = static_cast<float>(dot(g, y));
  for (std::size_t i = 0; i < g.size(); ++i) gx[i] = y[i] * (g[i] - expected);
}

void logistic_cost(float label, Values probabilities, float* values) {
  const std::optional<std::size_t> truth = class_of(label, probabilities.size());
  if (!truth) {
    values[0] = values[1] = std::numeric_limits<float>::quiet_NaN();
    return;
  }
  const float probability = probabilities[*truth];
  const bool is_top = probability == std::ranges::max(probabilities);
  values[0] = -std::log(probability);
  values[1] = is_top ? 1 - 1 / static_cast<float>(std::ranges::count(probabilities, probability)) : 1;
}

void logistic_gradient(float label, Values probabilities, float coefficient, bool through_softmax,
                       float* gx) {
  std::fill_n(gx, probabilities.size(), 0.0F);
  const std::optional<std::size_t> truth = class_of(label, probabilities.size());
  if (!truth) return;
  if (!through_softmax) {
    gx[*truth] = coefficient / probabilities[*truth];
    return;
  }
  for (std::size_t i = 0; i < probabilities.size(); ++i) {
    gx[i] = coefficient * ((i == *truth ? 1.0F : 0.0F) - probabilities[i]);
  }
}

float sum_of_squares(Values x) { return static_cast<float>(dot(x, x.data())); }

}  // namespace cudaconv::cpu
