// What passes between an image and one value for each of its channels: global pooling, the gates of
// squeeze-and-excite, and their gradients.
#pragma once

#include "cudaconv/cuda/kernels/common/epilogue.cuh"

namespace cudaconv::kernels {

// Each pixel of the result is S::factor times the sum over an equal run of S::In's pixels, or with
// S::has_other of their products with S::Other's. S::ways neighbouring lanes share a run.
template <class S, class B>
CUDACONV_INLINE void sum_pixels(const B& block) {
  using In = typename S::In;
  using Shape = typename S::Shape;
  constexpr int run = ceil_div(In::pixels, Shape::pixels);
  constexpr int together = ceil_div(ceil_div(run, S::ways), ceil_div(run, S::ways * (S::has_other ? 4 : 8)));
  const Tasks<B, Shape::planes, Shape::pixels * S::ways, false> tasks(block);
#pragma unroll 1
  for (int task = tasks.first; task - lane_index() < tasks.end; task += tasks.step) {
    const Spot own = tasks.spot(least(task, tasks.end - 1));
    const int way = modulo(own.pixel, S::ways);
    const int part = over(own.pixel, S::ways);
    const int end = least((part + 1) * run, In::pixels);
    float sums[1][8] = {};
#pragma unroll 1
    for (int first = part * run + way; first < end; first += together * S::ways) {
#pragma unroll
      for (int m = 0; m < together; ++m) {
        const int pixel = first + m * S::ways;
        const Spot from{own.item, own.plane, least(pixel, end - 1)};
        float values[8];
        float others[8] = {};
        In::load(block, from, values);
        if constexpr (S::has_other) S::Other::load(block, from, others);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float term = S::has_other ? values[i] * others[i] : values[i];
          sums[0][i] += pixel < end ? term : 0.0F;
        }
      }
    }
#pragma unroll
    for (float& sum : sums[0]) {
#pragma unroll
      for (int mask = 1; mask < S::ways; mask *= 2) sum += from_lane_xor(sum, mask);
      sum *= S::factor;
    }
    const Spot at[1] = {{own.item, own.plane, part, 0, task < tasks.end && way == 0}};
    S::Epilogue::apply(block, at, sums);
  }
}

// Gives every pixel S::factor times the one that S::In has.
template <class S, class B>
CUDACONV_INLINE void broadcast(const B& block) {
  for_each_vector<S>(block, [&](const Spot& at, int, int, float (&values)[8]) {
    S::In::load(block, Spot{at.item, at.plane, 0}, values);
#pragma unroll
    for (float& value : values) value *= S::factor;
  });
}

template <class S>
struct TimesGate : EpilogueOp<TimesGate<S>> {
  template <int N, class B>
  CUDACONV_INLINE static void map(const B& block, const Spot& at, float (&values)[N]) {
    float gates[N];
    S::Other::load(block, Spot{at.item, at.plane, 0, at.within}, gates);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] *= gates[i];
  }
};

}  // namespace cudaconv::kernels
