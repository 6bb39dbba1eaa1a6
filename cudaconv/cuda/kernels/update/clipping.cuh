// The norm of the whole gradient, from Arguments::gradient, in two kernels whose sums have a fixed order.
//
// It serves clipping, and in fp16 the loss scale, by which the costs' gradients are multiplied so that those
// of the activations keep their digits. It is divided out again as the gradient is stored. An overflow on the
// way leaves a norm that is not finite: the step then takes the gradient for zeros, and the scale is halved.
#pragma once

#include "cudaconv/cuda/kernels/common/epilogue.cuh"

namespace cudaconv::kernels {

inline constexpr int kStepsToDoubleLossScale = 1000;
inline constexpr float kLeastLossScale = 0x1p-14F;
inline constexpr float kMostLossScale = 0x1p24F;

CUDACONV_INLINE bool is_finite(float value) { return magnitude(value) <= 0x1.fffffeP127F; }

template <class S>
struct TimesLossScale : EpilogueOp<TimesLossScale<S>> {
  template <int N, class B>
  CUDACONV_INLINE static void map(const B& block, const Spot&, float (&values)[N]) {
#pragma unroll
    for (float& value : values) value *= *S::LossScale::template as<float>(block);
  }
};

// Only thread 0 gets the sum.
template <class B>
CUDACONV_INLINE float sum_over_block(float value) {
  auto* of_warps = reinterpret_cast<float*>(shared_memory());
  value = sum_over_warp(value);
  if (lane_index() == 0) of_warps[warp_index()] = value;
  sync_block();
  for (int warp = 1; thread_index() == 0 && warp < B::warps; ++warp) value += of_warps[warp];
  return value;
}

// A block takes one of S::Chunks, and leaves the sum of its squares in S::Sums.
template <class S, class B>
CUDACONV_INLINE void add_up_squares(const B& block, int own_block) {
  const GradientChunk chunk = S::Chunks::template as<GradientChunk>(block)[own_block];
  const StepRule& rule =
      block.arguments.rules[block.arguments.minibatch * block.arguments.params + chunk.param];
  const float* gradient = reinterpret_cast<const float*>(block.arguments.gradient) + chunk.offset;
  const int count = rule.turn == Turn::rest ? 0 : chunk.count;
  float sum = 0;
  // Every parameter is padded to 64 floats, so a last, partial vector may be read whole.
#pragma unroll 4
  for (int first = 4 * thread_index(); first < count; first += 4 * B::threads) {
    float values[4];
    load_floats<4>(gradient + first, values);
#pragma unroll
    for (int i = 0; i < 4; ++i) sum += first + i < count ? values[i] * values[i] : 0.0F;
  }
  sum = sum_over_block<B>(sum);
  if (thread_index() == 0) S::Sums::template as<float>(block)[own_block] = sum;
}

template <class S, class B>
CUDACONV_INLINE void gradient_norm(const B& block, int own_block) {
  const auto count = static_cast<int>(S::Count::number(block));
  float sum = 0;
  for (int i = thread_index(); i < count; i += B::threads) sum += S::Sums::template as<float>(block)[i];
  sum = sum_over_block<B>(sum);
  if (thread_index() != 0) return;
  if constexpr (S::has_loss_scale) {
    float& scale = *S::LossScale::template as<float>(block);
    const bool overflowed = !is_finite(sum);
    // No scale would help, so the weights get the NaN, which ends the run.
    if (overflowed && scale <= kLeastLossScale) sum = 0;
    const bool grows = (block.step() + 1) % kStepsToDoubleLossScale == 0 && scale < kMostLossScale;
    if (block.arguments.profiling == 0)
      scale = overflowed ? larger(scale / 2, kLeastLossScale) : grows ? 2 * scale : scale;
  }
  S::Norm::template as<float>(block)[own_block] = square_root(sum);
}

}  // namespace cudaconv::kernels
