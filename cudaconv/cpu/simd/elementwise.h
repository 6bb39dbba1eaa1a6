// Neurons, dropout, biases and the update. kernels.h says what each does.
#pragma once

#include "cudaconv/cpu/simd/number.h"
#include "cudaconv/cpu/simd/prelude.h"
#include "cudaconv/ir/neurons.cuh"
#include "cudaconv/ir/optimisers.cuh"

namespace cudaconv::cpu::simd {

template <class V, Function kFunction>
void values_of(Neuron op, const float* x, float* y, Index count) {
  for (Index i = 0; i < count; i += V::kLanes) {
    Formula<kFunction, Number<V>>::value(V::load(x + i), op.a, op.b).v.store(y + i);
  }
}

template <class V, Function kFunction>
void gradients_of(Neuron op, const float* g, const float* saved, float* gx, Index count) {
  for (Index i = 0; i < count; i += V::kLanes) {
    Formula<kFunction, Number<V>>::gradient(V::load(g + i), V::load(saved + i), op.a, op.b).v.store(gx + i);
  }
}

template <class V>
void neuron(const Neuron& op, const float* x, float* y, Index count) {
  with_constant(op.function, []<Function kFunction> { return &values_of<V, kFunction>; })(op, x, y, count);
}

template <class V>
void neuron_gradient(const Neuron& op, const float* g, const float* saved, float* gx, Index count) {
  const auto loop =
      with_constant(op.function, []<Function kFunction> { return &gradients_of<V, kFunction>; });
  loop(op, g, saved, gx, count);
}

template <class V>
void blend(float p, const float* x, float q, const float* z, float* y, Index count) {
  for (Index i = 0; i < count; i += V::kLanes) {
    V::fused(V::all(q), V::load(z + i), V::all(p) * V::load(x + i)).store(y + i);
  }
}

template <class V>
void multiply(const float* x, const float* z, float* y, Index count) {
  for (Index i = 0; i < count; i += V::kLanes) (V::load(x + i) * V::load(z + i)).store(y + i);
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
void multiply_rows(const float* x, const float* row, float* y, Index rows, Index columns) {
  const Index rest = columns % V::kLanes;
  const Index whole = columns - rest;
  for (Index r = 0; r < rows; ++r, x += columns, y += columns) {
    for (Index i = 0; i < whole; i += V::kLanes) (V::load(x + i) * V::load(row + i)).store(y + i);
    if (rest > 0) (V::load(x + whole) * V::load(row + whole)).store(y + whole, rest);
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

// kRows at a time while it can, which is as many streams as the processor follows well.
template <class V, int kRows = 8>
void add_up_multiples(const float* factors, const float* x, Index stride, float* sums, Index rows,
                      Index columns) {
  for (; rows >= kRows; rows -= kRows, factors += kRows, x += kRows * stride) {
    V own[kRows];  // NOLINT(*-avoid-c-arrays)
    CUDACONV_UNROLLED for (int r = 0; r < kRows; ++r) own[r] = V::all(factors[r]);
    for (Index i = 0; i < columns; i += V::kLanes) {
      const Index lanes = std::min(V::kLanes, columns - i);
      V sum = V::all(0);
      CUDACONV_UNROLLED for (int r = 0; r < kRows; ++r) sum =
          V::fused(own[r], V::load(x + r * stride + i), sum);
      (sum + (lanes == V::kLanes ? V::load(sums + i) : V::load(sums + i, lanes))).store(sums + i, lanes);
    }
  }
  if constexpr (kRows > 1) add_up_multiples<V, 1>(factors, x, stride, sums, rows, columns);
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

template <class V, Optimiser kOptimiser, bool kGathers>
void update_by(StepRule rule, PartialSums sums, Learnt own) {
  using Rule = Descent<kOptimiser>;
  for (Index i = 0; i < sums.count; i += V::kLanes) {
    Number<V> sum = take_total<V>(sums, i);
    Number<V> pending = kGathers ? V::load(own.pending + i) : V::all(0);
    Weight<Number<V>> weight{V::load(own.weights + i), V::load(own.increments + i),
                             Rule::keeps_squares ? V::load(own.squares + i) : V::all(0)};
    learn<kOptimiser, kGathers>(rule, sum, pending, weight);
    weight.increment.v.store(own.increments + i);
    (Rule::moves_weights ? weight.value : sum)
        .v.store((Rule::moves_weights ? own.weights : own.direction) + i);
    if constexpr (Rule::keeps_squares) weight.square.v.store(own.squares + i);
    if constexpr (kGathers) pending.v.store(own.pending + i);
  }
}

template <class V>
void update(Optimiser optimiser, const StepRule& rule, const PartialSums& sums, const Learnt& learnt) {
  const auto choose = [&]<Optimiser kOptimiser> {
    return learnt.pending != nullptr ? &update_by<V, kOptimiser, true> : &update_by<V, kOptimiser, false>;
  };
  with_constant(optimiser, choose)(rule, sums, learnt);
}

template <class V>
void collect(const PartialSums& sums, float* total) {
  for (Index i = 0; i < sums.count; i += V::kLanes) {
    take_total<V>(sums, i).store(total + i);
  }
}

}  // namespace cudaconv::cpu::simd
