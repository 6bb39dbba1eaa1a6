// Softmax and the costs. They reduce over a whole case, which is seldom large, so one warp does it.
#pragma once

#include "cudaconv/cuda/kernels/then.cuh"

namespace cudaconv::kernels {

// Calls visit(channel, pixel) for this lane's share of the elements.
template <class Shape, class F>
CUDACONV_INLINE void for_own_elements(F visit) {
#pragma unroll 2
  for (int i = lane_index(); i < Shape::channels * Shape::pixels; i += 32) {
    visit(modulo(i, Shape::channels), over(i, Shape::channels));
  }
}

// Gives S::Next the value_of(channel, pixel) of every element, two channels a lane.
template <class S, class B, class F>
CUDACONV_INLINE void finish_in_warp(const B& block, F value_of) {
  using Shape = typename S::Shape;
#pragma unroll 1
  for (int pair = lane_index(); pair < Shape::cells * 4; pair += 32) {
    const int cell = over(pair, 4);
    const Spot at[1] = {
        {block.item, over(cell, Shape::pixels), modulo(cell, Shape::pixels), modulo(pair, 4) * 2}};
    float values[1][2] = {
        {value_of(at[0].channel(), at[0].pixel), value_of(at[0].channel() + 1, at[0].pixel)}};
    S::Next::apply(block, at, values);
  }
}

template <class S, class B>
CUDACONV_INLINE void softmax(const B& block) {
  if (B::worker() >= 32) return;
  const auto logit = [&](int channel, int pixel) {
    return S::In::element(block, block.item, channel, pixel);
  };
  using Shape = typename S::Shape;
  // A few classes are quicker for each lane to go through by itself than to share out.
  if constexpr (Shape::pixels == 1 && Shape::channels <= 16) {
    float logits[Shape::planes][8];
#pragma unroll
    for (int plane = 0; plane < Shape::planes; ++plane)
      S::In::load(block, Spot{block.item, plane, 0}, logits[plane]);
    float top = logits[0][0];
    float total = 0;
#pragma unroll
    for (int i = 1; i < Shape::channels; ++i) top = larger(top, logits[i / 8][i % 8]);
#pragma unroll
    for (int i = 0; i < Shape::channels; ++i) total += exponential(logits[i / 8][i % 8] - top);
    const float share = quotient(1, total);
    finish_in_warp<S>(block, [&](int channel, int) { return exponential(logit(channel, 0) - top) * share; });
  } else {
    float top = logit(0, 0);
    for_own_elements<Shape>([&](int channel, int pixel) { top = larger(top, logit(channel, pixel)); });
    top = max_over_warp(top);
    float total = 0;
    for_own_elements<Shape>(
        [&](int channel, int pixel) { total += exponential(logit(channel, pixel) - top); });
    const float share = quotient(1, sum_over_warp(total));
    finish_in_warp<S>(
        block, [&](int channel, int pixel) { return exponential(logit(channel, pixel) - top) * share; });
  }
}

template <class S, class B>
CUDACONV_INLINE void softmax_gradient(const B& block) {
  if (B::worker() >= 32) return;
  const auto g = [&](int channel, int pixel) { return S::In::element(block, block.item, channel, pixel); };
  const auto y = [&](int channel, int pixel) {
    return S::Probabilities::element(block, block.item, channel, pixel);
  };
  float mean = 0;
  for_own_elements<typename S::Shape>(
      [&](int channel, int pixel) { mean += g(channel, pixel) * y(channel, pixel); });
  mean = sum_over_warp(mean);
  finish_in_warp<S>(block,
                    [&](int channel, int pixel) { return y(channel, pixel) * (g(channel, pixel) - mean); });
}

// -1 for a label out of range.
template <class S, class B>
CUDACONV_INLINE int label_of(const B& block) {
  const float label = S::Labels::element(block, block.item, 0, 0);
  return label > -1 && label < static_cast<float>(S::In::channels) ? static_cast<int>(label) : -1;
}

// The last warp takes it, since the gradient, which runs beside it, keeps the first one busy.
template <class S, class B>
CUDACONV_INLINE void logistic_cost(const B& block) {
  if (B::worker() < B::workers - 32) return;
  const auto probability = [&](int channel) { return S::In::element(block, block.item, channel, 0); };
  const int label = label_of<S>(block);
  const float right = label >= 0 ? probability(label) : as_float(0x7FC00000U);
  float top = right;
  float ties = 0;
  for_own_elements<typename S::In>([&](int channel, int) {
    top = larger(top, probability(channel));
    ties += probability(channel) == right ? 1.0F : 0.0F;
  });
  top = max_over_warp(top);
  ties = sum_over_warp(ties);
  const float error = label < 0 ? right : right == top ? 1 - 1 / ties : 1.0F;
  finish_in_warp<S>(block, [&](int channel, int) { return channel == 0 ? -logarithm(right) : error; });
}

template <class S, class B>
CUDACONV_INLINE void logistic_gradient(const B& block) {
  const int label = label_of<S>(block);
  for_each_cell<S>(block, [&](const Spot& at, int, int, float (&values)[8]) {
    S::In::load(block, at, values);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const bool right = at.channel() + i == label;
      if constexpr (S::through_softmax) {
        values[i] = label >= 0 ? S::coefficient * ((right ? 1.0F : 0.0F) - values[i]) : 0.0F;
      } else {
        values[i] = right ? S::coefficient / values[i] : 0.0F;
      }
    }
  });
}

template <class S, class B>
CUDACONV_INLINE void square_cost(const B& block) {
  using In = typename S::In;
  if (B::worker() >= 32) return;
  float total = 0;
  for (int cell = lane_index(); cell < In::cells; cell += 32) {
    float values[8];
    In::load(block, Spot{block.item, over(cell, In::pixels), modulo(cell, In::pixels)}, values);
#pragma unroll
    for (const float value : values) total += value * value;
  }
  total = sum_over_warp(total);
  finish_in_warp<S>(block, [&](int, int) { return total; });
}

}  // namespace cudaconv::kernels
