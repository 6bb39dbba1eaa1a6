// At one pixel a group is a run of floats. Over all pixels it is a band of columns, so each channel is summed
// by itself, and then takes its group's mean.
#include "cudaconv/cpu/group_norm.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace cudaconv::cpu {
namespace {

bool is_in_runs(const GroupNorm& op, const Shape& shape) { return op.per_pixel || shape.pixels() == 1; }

Runs runs_of(const GroupNorm& op, const Shape& shape) {
  return {Index{shape.pixels()} * op.groups, shape.channels / op.groups};
}

// The statistics of one case, as rows of a float for each channel in the frame's workspace.
class Bands {
 public:
  static Index workspace(const Shape& shape) { return kRows * Index{shape.channels} + kSlack; }

  Bands(const GroupNorm& op, const Shape& shape, const Frame& frame, const float* x)
      : kernels_(frame.kernels),
        channels_(shape.channels),
        pixels_(shape.pixels()),
        width_(shape.channels / op.groups),
        rows_(frame.workspace),
        x_{x, row(kMeans)} {
    float* means = row(kMeans);
    float* factors = row(kFactors);
    float* apart = row(kSlopes);
    kernels_.moments(x, means, factors, pixels_, channels_);
    std::copy_n(means, channels_, apart);
    average(means, 1);
    for (Index c = 0; c < channels_; ++c) {
      factors[c] += static_cast<float>(pixels_) * (apart[c] - means[c]) * (apart[c] - means[c]);
    }
    average(factors, pixels_);
    for (Index c = 0; c < channels_; ++c) factors[c] = 1 / std::sqrt(factors[c] + op.epsilon);
  }

  void normalise(float* y) const {
    std::fill_n(row(kDrifts), channels_, 0.0F);
    kernels_.finish_rows(x_, {row(kFactors), row(kDrifts)}, y, pixels_, channels_);
  }

  // factor * (g - mean of g - (x - mean) * factor^2 * mean of g * (x - mean))
  void differentiate(const float* g, float* gx) const {
    const float* factors = row(kFactors);
    float* slopes = row(kSlopes);
    kernels_.gradient_sums({g, x_, row(kDrifts), slopes}, pixels_, channels_);
    average(row(kDrifts), pixels_);
    average(slopes, pixels_);
    for (Index c = 0; c < channels_; ++c) slopes[c] = -slopes[c] * factors[c] * factors[c] * factors[c];
    kernels_.combine_rows({g, row(kDrifts)}, factors, x_, slopes, gx, pixels_, channels_);
  }

 private:
  enum Row : unsigned char { kMeans, kFactors, kDrifts, kSlopes, kRows };

  [[nodiscard]] float* row(Row which) const { return rows_ + which * channels_; }

  // Turns the channels' sums, of so many terms each, into their groups' means.
  void average(float* sums, Index terms) const {
    for (float* group = sums; group < sums + channels_; group += width_) {
      const double total = std::accumulate(group, group + width_, 0.0);
      std::fill_n(group, width_, static_cast<float>(total / static_cast<double>(width_ * terms)));
    }
  }

  const Kernels& kernels_;
  Index channels_;
  Index pixels_;
  Index width_;
  float* rows_;
  Centred x_;
};

}  // namespace

Work group_norm(const GroupNorm& op, const Shape& shape, TensorId x) {
  const auto kernel = [op, shape](const Frame& f, Index i) {
    if (is_in_runs(op, shape)) {
      f.kernels.normalise_runs(runs_of(op, shape), op.epsilon, f.in[0][i], f.out[i]);
    } else {
      Bands(op, shape, f, f.in[0][i]).normalise(f.out[i]);
    }
  };
  return with_workspace(Bands::workspace(shape), in_place(per_case("group_norm", {x}, kernel)));
}

Work group_norm_gradient(const GroupNorm& op, const Shape& shape, TensorId g, TensorId x) {
  const auto kernel = [op, shape](const Frame& f, Index i) {
    if (is_in_runs(op, shape)) {
      f.kernels.normalise_runs_gradient(runs_of(op, shape), op.epsilon, f.in[0][i], f.in[1][i], f.out[i]);
    } else {
      Bands(op, shape, f, f.in[1][i]).differentiate(f.in[0][i], f.out[i]);
    }
  };
  return with_workspace(Bands::workspace(shape), in_place(per_case("group_norm_gradient", {g, x}, kernel)));
}

}  // namespace cudaconv::cpu
