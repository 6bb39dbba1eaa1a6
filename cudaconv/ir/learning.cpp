#include "cudaconv/ir/learning.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "cudaconv/ir/graph.h"

namespace cudaconv {
namespace {

constexpr int kMostRounds = 16;
constexpr std::int64_t kChunkFloats = 16384;
constexpr float kLeastEpsilon = 1e-30F;  // stays a normal number when corrected

void require(const std::string& name, bool condition, const char* fault) {
  if (!condition) throw std::invalid_argument("'" + name + "': " + fault);
}

bool is_finite(float value) { return std::isfinite(value); }
bool is_share(float value) { return value >= 0 && value < 1; }

// The weights of a running mean that started at zero add up to this.
double filled(float keeps, std::uint64_t updates) {
  return 1 - std::pow(static_cast<double>(keeps), static_cast<double>(updates));
}

StepRule step_rule(const Learning& learning, const Rule& rule, std::uint64_t step, std::int64_t minibatch,
                   std::int64_t cases) {
  const float rate = rule.rates.empty() ? rule.rate : rule.rates[minibatch];
  const bool due = (step + 1) % learning.period == 0;
  const std::uint64_t update = step / learning.period + 1;
  StepRule result{.rate = rate,
                  .momentum = rule.momentum,
                  .decay = std::max(rule.decay, 0.0F),
                  .cases = static_cast<float>((rule.cases > 0 ? rule.cases : cases) * learning.period),
                  .turn = due ? Turn::move : Turn::gather,
                  .rescales = !rule.rescales.empty() && rule.rescales[minibatch],
                  .square_momentum = rule.square_momentum,
                  .a = rule.a,
                  .b = rule.b,
                  .c = rule.c};
  if (rate <= 0) result.turn = Turn::rest;
  if (learning.averaged && !rule.pulls.empty()) {
    result.looks_ahead = true;
    result.average_share = rule.pulls[minibatch];
  } else if (learning.averaged && due) {
    result.average_share =
        static_cast<float>(filled(rule.average_keeps, 1) / filled(rule.average_keeps, update));
  }
  if (learning.keeps_squares()) {
    const double root = std::sqrt(filled(rule.square_momentum, update));
    result.correction = static_cast<float>(root / filled(rule.momentum, update));
    result.epsilon = static_cast<float>(root * rule.epsilon);
  }
  return result;
}

}  // namespace

void check(const std::string& name, const Learning& learning) {
  const Limits& limits = learning.limits;
  require(name, learning.rounds >= 1 && learning.rounds <= kMostRounds, "Muon takes 1 to 16 rounds");
  require(name, learning.period >= 1, "an update takes at least one step");
  require(name,
          is_finite(limits.least_spread) && is_finite(limits.most_spread) && is_finite(limits.ball) &&
              is_finite(learning.clip),
          "a limit is not finite");
  require(name, limits.most_spread <= 0 || limits.least_spread <= limits.most_spread,
          "the least spread exceeds the most");
}

void check(const std::string& name, const Learning& learning, const Rule& rule) {
  require(name,
          is_finite(rule.rate) && is_finite(rule.momentum) && is_finite(rule.decay) &&
              std::ranges::all_of(rule.rates, is_finite),
          "the rate, momentum or decay is not finite");
  require(name, is_finite(rule.a) && is_finite(rule.b) && is_finite(rule.c), "a coefficient is not finite");
  require(name, is_share(rule.average_keeps), "an average keeps from 0 to less than 1 of itself");
  require(name, std::ranges::all_of(rule.pulls, [](float pull) { return pull >= 0 && pull <= 1; }),
          "an average goes from none to all of the way to its weights");
  if (!learning.keeps_squares()) return;
  require(name, is_share(rule.momentum) && is_share(rule.square_momentum),
          "AdamW's momenta are from 0 to below 1");
  require(name, rule.epsilon >= kLeastEpsilon && is_finite(rule.epsilon), "AdamW needs an epsilon above 0");
}

bool clips(const Graph& graph) {
  return std::ranges::any_of(graph.params(),
                             [](const Param& param) { return param.trainable && param.learning.clip > 0; });
}

std::vector<GradientChunk> gradient_chunks(const Graph& graph) {
  std::vector<GradientChunk> chunks;
  for (ParamId id = 0; std::cmp_less(id, graph.params().size()); ++id) {
    const std::int64_t size = graph.param(id).trainable ? graph.param(id).size() : 0;
    for (std::int64_t first = 0; first < size; first += kChunkFloats) {
      chunks.push_back(
          {graph.param_offset(id) + first, static_cast<int>(std::min(kChunkFloats, size - first)), id});
    }
  }
  return chunks;
}

void rules_of_step(const Graph& graph, std::span<const Rule> rules, std::uint64_t first_step,
                   std::int64_t minibatch, std::int64_t cases, StepRule* step_rules) {
  for (std::size_t id = 0; id < graph.params().size(); ++id) {
    step_rules[id] = rules.empty() ? StepRule{}
                                   : step_rule(graph.params()[id].learning, rules[id], first_step + minibatch,
                                               minibatch, cases);
  }
}

}  // namespace cudaconv
