// Applies a parameter's Limits. A block takes 8 neighbouring columns of S::rows, so it reads whole sectors.
#pragma once

#include "cudaconv/cuda/kernels/update/own_weights.cuh"

namespace cudaconv::kernels {

// Over the threads of one column. Each call needs a `slot` of its own, with a float for every warp and
// column.
template <class B>
CUDACONV_INLINE float sum_over_column(float value, int slot) {
  value += from_lane_xor(value, 8);
  value += from_lane_xor(value, 16);
  float* sums = reinterpret_cast<float*>(shared_memory()) + slot * B::warps * 8 + modulo(lane_index(), 8);
  if (lane_index() < 8) sums[warp_index() * 8] = value;
  sync_block();
  float total = 0;
#pragma unroll
  for (int warp = 0; warp < B::warps; ++warp) total += sums[warp * 8];
  return total;
}

template <class S, class B>
CUDACONV_INLINE void limit(const B& block, int own_block) {
  constexpr int per_set = ceil_div(S::filters, 8);
  const StepRule rule = *rule_of<S>(block);
  const int filter = modulo(own_block, per_set) * 8 + modulo(thread_index(), 8);
  const auto for_each = [&](auto visit) {
#pragma unroll 4
    for (int row = over(thread_index(), 8); row < (filter < S::filters ? S::rows : 0);
         row += B::threads / 8) {
      const int index = (over(own_block, per_set) * S::rows + row) * S::filters + filter;
      visit(index, *own<S>(block, block.arguments.weights, index));
    }
  };

  float sum = 0;
  for_each([&](int, float weight) { sum += weight; });
  const float mean = sum_over_column<B>(sum, 0) / S::rows;
  float deviations = 0;  // squared and summed
  for_each([&](int, float weight) { deviations += (weight - mean) * (weight - mean); });
  deviations = sum_over_column<B>(deviations, 1);
  const float factor =
      limiting_factor({S::least_spread, S::most_spread, S::ball, S::by_position},
                      square_root(deviations) / S::rows, square_root(deviations + S::rows * mean * mean));
  for_each([&](int index, float& weight) {
    if (rule.turn == Turn::move) weight *= factor;
    float limited[1] = {weight};
    publish<S>(block, rule, index, limited);
    weight = limited[0];
  });
}

}  // namespace cudaconv::kernels
