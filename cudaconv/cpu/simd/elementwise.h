// Neurons, dropout, biases and the update. kernels.h says what each does.
#pragma once

#include "cudaconv/cpu/simd/math.h"
#include "cudaconv/cpu/simd/prelude.h"

namespace cudaconv::cpu::simd {

// The CIELAB curve is a power above the knee and a line below it.
inline constexpr float kLabKnee = 0.0088564517F;
inline constexpr float kLabPower = 0.3333F;
inline constexpr float kLabSlope = 7.787037F;
inline constexpr float kLabIntercept = 0.13793103F;
inline constexpr float kSoftreluKnee = 4;

template <class V, Function kFunction>
V value_of(V x, V a, V b) {
  const V zero = V::all(0);
  switch (kFunction) {
    case Function::logistic:
      return logistic(x);
    case Function::relu:
      return V::if_less(x, zero, zero, x);
    case Function::brelu: {
      const V positive = V::if_less(x, zero, zero, x);
      return V::if_less(a, positive, a, positive);
    }
    case Function::softrelu:
      return V::if_less(V::all(kSoftreluKnee), x, x, log_of_one_plus(exp(x)));
    case Function::abs:
      return V::if_less(x, zero, zero - x, x);
    case Function::square:
      return x * x;
    case Function::sqrt:
      return x.root();
    case Function::tanh:
      return a * tanh(b * x);
    case Function::linear:
      return V::fused(a, x, b);
    case Function::lab:
      return a + V::if_less(V::all(kLabKnee), x, exp(V::all(kLabPower) * log(x)),
                            V::fused(V::all(kLabSlope), x, V::all(kLabIntercept)));
    case Function::gelu:
      return x * normal(x).below;
    case Function::silu:
      return x * logistic(x);
    case Function::log:
      return V::if_equal(a + x, zero, V::all(-std::numeric_limits<float>::infinity()), log(a + x));
    case Function::drelu:
      return x - a * tanh(x / a);
  }
  return x;
}

// `s` is the output or the input, as slope_needs_input says.
template <class V, Function kFunction>
V gradient_of(V g, V s, V a, V b) {
  const V zero = V::all(0);
  const V one = V::all(1);
  switch (kFunction) {
    case Function::logistic:
      return g * s * (one - s);
    case Function::relu:
      return V::if_less(zero, s, g, zero);
    case Function::brelu:
      return V::if_less(zero, s, V::if_less(s, a, g, zero), zero);
    case Function::softrelu:
      return V::if_less(V::all(kSoftreluKnee), s, g, g * logistic(s));
    case Function::abs:
      return V::if_less(zero, s, g, zero - g);
    case Function::square:
      return g * (s + s);
    case Function::sqrt:
      return V::if_equal(g, zero, zero, g / (s + s));
    case Function::tanh:
      return V::if_equal(a, zero, zero, g * b * (a - s) * (a + s) / a);
    case Function::linear:
      return g * a;
    case Function::lab:
      return g * V::if_less(V::all(kLabKnee), s, V::all(kLabPower) * exp(V::all(kLabPower - 1) * log(s)),
                            V::all(kLabSlope));
    case Function::gelu: {
      const Normal<V> at = normal(s);
      return g * V::fused(s, at.density, at.below);
    }
    case Function::silu: {
      const V gate = logistic(s);
      return g * gate * V::fused(s, one - gate, one);
    }
    case Function::log:
      return V::if_equal(g, zero, zero, g / (a + s));
    case Function::drelu: {
      const V root = tanh(s / a);
      return g * root * root;
    }
  }
  return g;
}

inline constexpr int kFunctions = static_cast<int>(Function::drelu) + 1;

// Each of these two steps through the functions until it is the one compiled for `op`.
template <class V, int kNumber = 0>
void neuron(const Neuron& op, const float* x, float* y, Index count) {
  constexpr auto kFunction = static_cast<Function>(kNumber);
  if (op.function == kFunction) {
    const V a = V::all(op.a);
    const V b = V::all(op.b);
    for (Index i = 0; i < count; i += V::kLanes) value_of<V, kFunction>(V::load(x + i), a, b).store(y + i);
  } else if constexpr (kNumber + 1 < kFunctions) {
    neuron<V, kNumber + 1>(op, x, y, count);
  }
}

template <class V, int kNumber = 0>
void neuron_gradient(const Neuron& op, const float* g, const float* saved, float* gx, Index count) {
  constexpr auto kFunction = static_cast<Function>(kNumber);
  if (op.function == kFunction) {
    const V a = V::all(op.a);
    const V b = V::all(op.b);
    for (Index i = 0; i < count; i += V::kLanes) {
      gradient_of<V, kFunction>(V::load(g + i), V::load(saved + i), a, b).store(gx + i);
    }
  } else if constexpr (kNumber + 1 < kFunctions) {
    neuron_gradient<V, kNumber + 1>(op, g, saved, gx, count);
  }
}

template <class V>
void blend(float p, const float* x, float q, const float* z, float* y, Index count) {
  for (Index i = 0; i < count; i += V::kLanes) {
    V::fused(V::all(q), V::load(z + i), V::all(p) * V::load(x + i)).store(y + i);
  }
}

template <class V>
void maximum(const float* x, const float* z, float* y, Index count) {
  for (Index i = 0; i < count; i += V::kLanes) V::larger(V::load(x + i), V::load(z + i)).store(y + i);
}

template <class V>
void where_equal(const float* g, const float* x, const float* y, float* gx, Index count) {
  for (Index i = 0; i < count; i += V::kLanes) {
    V::if_equal(V::load(x + i), V::load(y + i), V::load(g + i), V::all(0)).store(gx + i);
  }
}

// The compiler vectorises the draws.
template <class V>
void dropout(nvmatrix::RandomSequence random, float probability, const Shape& shape, const float* x,
             float* y) {
  const auto pixels = static_cast<unsigned>(shape.pixels());
  const Index channels = shape.channels;
  std::array<float, 16 * V::kLanes> draws{};
  for (unsigned pixel = 0; pixel < pixels; ++pixel, x += channels, y += channels) {
    for (Index first = 0; first < channels; first += std::ssize(draws)) {
      const Index count = std::min<Index>(draws.size(), channels - first);
      unsigned index = static_cast<unsigned>(first) * pixels + pixel;
      for (Index i = 0; i < count; ++i, index += pixels) draws[i] = random.uniform(index);
      for (Index i = 0; i < count; i += V::kLanes) {
        V::if_less(V::load(&draws[i]), V::all(probability), V::all(0), V::load(x + first + i))
            .store(y + first + i, std::min(V::kLanes, count - i));
      }
    }
  }
}

template <class V>
void add_to_rows(const float* x, const float* row, float* y, Index rows, Index columns) {
  const Index rest = columns % V::kLanes;
  const Index whole = columns - rest;
  for (Index r = 0; r < rows; ++r, x += columns, y += columns) {
    for (Index i = 0; i < whole; i += V::kLanes) (V::load(x + i) + V::load(row + i)).store(y + i);
    if (rest > 0) (V::load(x + whole) + V::load(row + whole)).store(y + whole, rest);
  }
}

template <class V>
void add_up_rows(const float* x, float* sums, Index rows, Index columns) {
  constexpr Index kBand = 64;  // rows that stay in the cache while their columns are walked
  for (Index top = 0; top < rows; top += kBand) {
    const Index bottom = std::min(rows, top + kBand);
    for (Index i = 0; i < columns; i += V::kLanes) {
      V even = V::all(0);
      V odd = V::all(0);
      Index r = top;
      for (; r + 1 < bottom; r += 2) {
        even = even + V::load(x + r * columns + i);
        odd = odd + V::load(x + (r + 1) * columns + i);
      }
      if (r < bottom) even = even + V::load(x + r * columns + i);
      (V::load(sums + i) + (even + odd)).store(sums + i, std::min(V::kLanes, columns - i));
    }
  }
}

template <class V>
V take_total(const PartialSums& sums, Index i) {
  V total = V::all(0);
  for (Index copy = 0; copy < sums.copies; ++copy) {
    float* at = sums.data + copy * sums.stride + i;
    total = total + V::load(at);
    V::all(0).store(at);
  }
  return total;
}

template <class V>
void descend(const PartialSums& sums, const Descent& descent, float* weights, float* increments) {
  const PartialSums local = sums;
  const V momentum = V::all(descent.momentum);
  const V gradient_factor = V::all(descent.gradient_factor);
  const V weight_factor = V::all(descent.weight_factor);
  for (Index i = 0; i < local.count; i += V::kLanes) {
    const V weight = V::load(weights + i);
    const V push = V::fused(gradient_factor, take_total<V>(local, i), weight_factor * weight);
    const V increment = V::fused(momentum, V::load(increments + i), push);
    increment.store(increments + i);
    (weight + increment).store(weights + i);
  }
}

template <class V>
void collect(const PartialSums& sums, float* total) {
  for (Index i = 0; i < sums.count; i += V::kLanes) {
    const V sum = take_total<V>(sums, i);
    if (total != nullptr) sum.store(total + i);
  }
}

}  // namespace cudaconv::cpu::simd
