// What follows a product or a norm without another trip through memory: a scale, a shift, a sum and a neuron.
#pragma once

#include "cudaconv/cpu/simd/number.h"
#include "cudaconv/cpu/simd/prelude.h"
#include "cudaconv/ir/neurons.cuh"

namespace cudaconv::cpu::simd {

template <class V, Function kFunction>
CUDACONV_INLINED V neuron_value(const Neuron& op, V x) {
  return Formula<kFunction, Number<V>>::value(x, op.a, op.b).v;
}

template <class V, Function kFunction>
void apply_neuron(Neuron op, float* y, Index count) {
  Index i = 0;
  for (; i + V::kLanes <= count; i += V::kLanes) neuron_value<V, kFunction>(op, V::load(y + i)).store(y + i);
  if (i < count) neuron_value<V, kFunction>(op, V::load(y + i, count - i)).store(y + i, count - i);
}

// The function that applies a neuron to so many floats, and touches no others.
template <class V>
auto neuron_in_place(Function function) {
  return with_constant(function, []<Function kFunction> { return &apply_neuron<V, kFunction>; });
}

template <class V, Function kFunction>
void finish_rows_by(Neuron op, Centred x, Finish finish, float* y, Index rows, Index columns) {
  for (Index at = 0; at < rows * columns; at += columns) {
    for (Index i = 0; i < columns; i += V::kLanes) {
      V value = V::fused(V::load(x.rows + at + i) - V::load(x.centre + i), V::load(finish.factors + i),
                         V::load(finish.shifts + i));
      if (finish.addend != nullptr) value = value + V::load(finish.addend + at + i);
      if (finish.clamps) value = V::clamped(value, V::all(0), V::all(finish.ceiling));
      if constexpr (kFunction != Function::relu) value = neuron_value<V, kFunction>(op, value);
      value.store(y + at + i, std::min(V::kLanes, columns - i));
    }
  }
}

// A Finish clamps in place of a ReLU, so that function can stand for none.
template <class V>
void finish_rows(Centred x, const Finish& finish, float* y, Index rows, Index columns) {
  const Neuron op = finish.neuron != nullptr ? *finish.neuron : Neuron{Function::relu};
  with_constant(op.function, []<Function kFunction> { return &finish_rows_by<V, kFunction>; })(
      op, x, finish, y, rows, columns);
}

}  // namespace cudaconv::cpu::simd
