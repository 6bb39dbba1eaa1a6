// What the kernels of an update share: a parameter's arrays, its rule, and what follows any change to it.
#pragma once

#include "cudaconv/cuda/kernels/common/fragments.cuh"

namespace cudaconv::kernels {

template <class S, class B>
CUDACONV_INLINE const StepRule* rule_of(const B& block) {
  return block.arguments.rules + block.arguments.minibatch * block.arguments.params +
         static_cast<int>(S::Param::number(block));
}

template <class S, class B>
CUDACONV_INLINE float* own(const B& block, char* part, int index) {
  return reinterpret_cast<float*>(part + S::Offset::number(block)) + index;
}

// Brings the average and the bf16 copies up to date. Lookahead may change the weights first.
template <class S, int N, class B>
CUDACONV_INLINE void publish(const B& block, const StepRule& rule, int index, float (&weights)[N]) {
  if (S::averaged && rule.average_share > 0) {
    float average[N];
    load_floats<N>(own<S>(block, block.arguments.average, index), average);
#pragma unroll
    for (int i = 0; i < N; ++i) average[i] += rule.average_share * (weights[i] - average[i]);
    store_floats<N>(own<S>(block, block.arguments.average, index), average);
    if (rule.looks_ahead) {
#pragma unroll
      for (int i = 0; i < N; ++i) weights[i] = average[i];
      store_floats<N>(own<S>(block, block.arguments.weights, index), weights);
    }
  }
  S::Copies::visit([&](auto copy) { copy.template write<S::filters>(block, index, weights); });
}

}  // namespace cudaconv::kernels
