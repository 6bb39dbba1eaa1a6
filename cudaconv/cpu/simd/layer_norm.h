// Normalises runs of floats, each by its own mean and variance. kernels.h says what each kernel does.
#pragma once

#include "cudaconv/cpu/simd/prelude.h"

namespace cudaconv::cpu::simd {

// One run of x with its statistics. Loads beyond its end give 0, so those lanes add nothing to a sum.
template <class V>
struct Run {
  Run(const float* values, Index count, float epsilon)
      : x(values),
        whole(count - count % V::kLanes),
        rest(count % V::kLanes),
        length(static_cast<float>(count)) {
    mean = V::all(mean_of(x));
    V squares = last_centred() * last_centred();
    for (Index i = 0; i < whole; i += V::kLanes) squares = V::fused(centred(i), centred(i), squares);
    factor = V::all(1 / std::sqrt(squares.total() / length + epsilon));
  }

  [[nodiscard]] float mean_of(const float* values) const {
    V sum = V::load(values + whole, rest);
    for (Index i = 0; i < whole; i += V::kLanes) sum = sum + V::load(values + i);
    return sum.total() / length;
  }
  [[nodiscard]] V centred(Index i) const { return V::load(x + i) - mean; }
  [[nodiscard]] V last_centred() const {
    static constexpr std::array<float, 16> kOnes{1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    return V::load(x + whole, rest) - mean * V::load(kOnes.data(), rest);
  }

  const float* x;
  Index whole;
  Index rest;
  float length;
  V mean{};
  V factor{};
};

template <class V>
void normalise_runs(Runs runs, float epsilon, const float* x, float* y) {
  for (Index number = 0; number < runs.count; ++number, x += runs.length, y += runs.length) {
    const Run<V> run(x, runs.length, epsilon);
    for (Index i = 0; i < run.whole; i += V::kLanes) (run.centred(i) * run.factor).store(y + i);
    if (run.rest > 0) (run.last_centred() * run.factor).store(y + run.whole, run.rest);
  }
}

template <class V>
void normalise_runs_gradient(Runs runs, float epsilon, const float* g, const float* x, float* gx) {
  for (Index at = 0; at < runs.count * runs.length; at += runs.length) {
    const Run<V> run(x + at, runs.length, epsilon);
    const V last = V::load(g + at + run.whole, run.rest);
    V products = last * run.last_centred();
    for (Index i = 0; i < run.whole; i += V::kLanes) {
      products = V::fused(V::load(g + at + i), run.centred(i), products);
    }
    const V drift = V::all(run.mean_of(g + at));
    const V slope = V::all(-products.total() / run.length) * run.factor * run.factor;
    for (Index i = 0; i < run.whole; i += V::kLanes) {
      (V::fused(run.centred(i), slope, V::load(g + at + i) - drift) * run.factor).store(gx + at + i);
    }
    if (run.rest > 0) {
      (V::fused(run.last_centred(), slope, last - drift) * run.factor).store(gx + at + run.whole, run.rest);
    }
  }
}

}  // namespace cudaconv::cpu::simd
