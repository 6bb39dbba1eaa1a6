// How a Param learns. optimisers.cuh says what an update does to each weight w. Muon goes on from there with
// X, a matrix with a column for each filter:
//
//   X /= |X| + 1e-7;  then `rounds` times, X = X (a + b A + c A^2) with A = X^T X;
//   in a step that rescales, w *= sqrt(filters) / |w|;  and then w moves along X.
//
// The Limits follow, and then the average.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "cudaconv/ir/optimisers.cuh"
#include "cudaconv/ir/reflection.h"

namespace cudaconv {

// What decides a Param's kernels and state.
struct Learning {
  Optimiser optimiser = Optimiser::momentum;
  int rounds = 3;
  int period = 1;         // an update sums the gradients of this many steps, counted from step 0
  bool averaged = false;  // tests use an average of the weights
  Limits limits{};
  // If above 0, each step's gradient first shrinks by as much as brings a norm down to this: that of the mean
  // gradients of all Params whose rates are above 0, taken as one vector.
  float clip = 0;

  [[nodiscard]] bool is_limited() const { return limits.most_spread > 0 || limits.ball > 0; }
  [[nodiscard]] bool keeps_squares() const {
    return with_constant(optimiser, []<Optimiser kOptimiser> { return Descent<kOptimiser>::keeps_squares; });
  }
  // Whether each weight's update depends on no other.
  [[nodiscard]] bool elementwise() const { return optimiser != Optimiser::muon && !is_limited(); }
  bool operator==(const Learning&) const = default;
};

// What may change between passes. A rate of 0 or less leaves all but the average as it is, and a decay below
// 0 counts as 0.
struct Rule {
  float rate = 0;
  float momentum = 0;
  float decay = 0;
  int cases = 0;  // that each minibatch counts as having; 0 for as many as it has
  float square_momentum = 0;
  float epsilon = 0;
  float a = 0;
  float b = 0;
  float c = 0;
  float average_keeps = 0;  // in the average, each update counts this much of the next

  // Unless empty, these have an entry for each minibatch of the batch.
  std::vector<float> rates;
  std::vector<bool> rescales;
  // For lookahead, in place of `average_keeps`: the share of the way that the average goes towards the
  // weights. Where that is above 0, the weights then become the average.
  std::vector<float> pulls;
};

// Both throw std::invalid_argument, naming the Param.
void check(const std::string& name, const Learning& learning);
void check(const std::string& name, const Learning& learning, const Rule& rule);

class Graph;

// Whether any trainable Param is clipped.
bool clips(const Graph& graph);
// They cover the trainable Params.
std::vector<GradientChunk> gradient_chunks(const Graph& graph);

// Fills in a StepRule for each Param. The minibatch is number `minibatch` of its batch, and has `cases`.
// Without any rules, as when profiling, the step changes nothing.
void rules_of_step(const Graph& graph, std::span<const Rule> rules, std::uint64_t first_step,
                   std::int64_t minibatch, std::int64_t cases, StepRule* step_rules);

}  // namespace cudaconv
