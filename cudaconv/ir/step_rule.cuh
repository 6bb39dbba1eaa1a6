// What one step does to one Param. Both devices' updates read it, so both sides compile this file.
#pragma once

namespace cudaconv {

// optimisers.cuh has the members, and their formulas.
enum class Optimiser : unsigned char;

enum class Turn : unsigned char {
  rest,    // the gradient is dropped
  gather,  // it is added to the pending sum
  move,    // the weights change
};

// As optimisers.cuh and learning.h use the terms. All zeros change nothing.
struct alignas(16) StepRule {
  float rate;
  float momentum;
  float decay;
  float cases;  // by which the summed gradient is divided

  Turn turn;
  bool rescales;
  bool looks_ahead;  // the weights go back to their average, whenever that has changed
  float average_share;
  // AdamW moves by correction * v / (sqrt(s) + epsilon): these two allow for the moments' start at zero.
  float correction;
  float epsilon;
  float square_momentum;
  // Muon's polynomial.
  float a;
  float b;
  float c;
};

// A piece of the whole gradient, whose squares one task or block adds up.
struct GradientChunk {
  long long offset;  // in the engine's flat arrays
  int count;
  int param;
};

// What a summed gradient is multiplied by. `norm` is that of all of them, and `clip` and `period` are as in
// Learning.
constexpr float clipping_factor(const StepRule& rule, float clip, int period, float norm) {
  const float most = clip * rule.cases / static_cast<float>(period);
  return norm > most ? most / norm : 1;
}

inline constexpr float kMuonEpsilon = 1e-7F;

// On each filter's column of the weights, in this order. 0 turns `most_spread` or `ball` off.
struct Limits {
  // The norm of the column less its mean, over the number of its entries.
  float least_spread;
  float most_spread;
  float ball;        // the column's norm
  bool by_position;  // each position has its own columns, which `ball` only shrinks

  bool operator==(const Limits&) const = default;
};

// No factor can change a spread or a norm of 0, so those are left alone.
constexpr float limiting_factor(Limits limits, float spread, float norm) {
  float factor = 1;
  if (limits.most_spread > 0 && spread > 0) {
    if (spread < limits.least_spread) factor = limits.least_spread / spread;
    if (spread > limits.most_spread) factor = limits.most_spread / spread;
  }
  const bool within = limits.by_position && factor * norm <= limits.ball;
  return limits.ball > 0 && norm > 0 && !within ? limits.ball / norm : factor;
}

}  // namespace cudaconv
