// Softmax and the costs. They reduce over a whole case, which is seldom large, so one warp does it. Where
// that leaves more results than a warp writes at once, every warp reduces for itself and writes a share.
#pragma once

#include "cudaconv/cuda/kernels/common/epilogue.cuh"

namespace cudaconv::kernels {

// Calls visit(a, b) for this lane's share of the elements of two tiles of one shape. It loads up to 32 of
// each before it looks at any, so that 1000 classes wait for memory once.
template <class First, class Second, class B, class F>
CUDACONV_INLINE void for_own_pairs(const B& block, F visit) {
  constexpr int size = First::channels * First::pixels;
  constexpr int together = least(ceil_div(size, 32), 32);
#pragma unroll 1
  for (int start = 0; start < size; start += 32 * together) {
    float a[together];
    float b[together];
#pragma unroll
    for (int k = 0; k < together; ++k) {
      const int i = least(start + 32 * k + lane_index(), size - 1);
      const int channel = First::pixels == 1 ? i : modulo(i, First::channels);
      const int pixel = First::pixels == 1 ? 0 : over(i, First::channels);
      a[k] = First::element(block, block.item, channel, pixel);
      b[k] = Second::element(block, block.item, channel, pixel);
    }
#pragma unroll
    for (int k = 0; k < together; ++k) {
      if (start + 32 * k + lane_index() < size) visit(a[k], b[k]);
    }
  }
}

template <class In, class B, class F>
CUDACONV_INLINE void for_own_elements(const B& block, F visit) {
  for_own_pairs<In, In>(block, [&](float value, float) { visit(value); });
}

template <class In, class B>
CUDACONV_INLINE float largest_element(const B& block) {
  float top = In::element(block, block.item, 0, 0);
  for_own_elements<In>(block, [&](float value) { top = larger(top, value); });
  return max_over_warp(top);
}

// How many threads write the results of S, two channels each.
template <class S, class B>
inline constexpr int kWriters = S::Shape::vectors * 4 <= 32 ? 32 : B::workers;

// The costs' values take the last warp, since their gradient, which runs beside them, keeps the first busy.
template <class S, class B>
CUDACONV_INLINE bool is_among_last() {
  return B::worker() >= B::workers - kWriters<S, B>;
}

// Gives S::Epilogue the value_of(channel, pixel) of every element.
template <class S, class B, class F>
CUDACONV_INLINE void write_elements(const B& block, F value_of) {
  using Shape = typename S::Shape;
#pragma unroll 1
  for (int pair = modulo(B::worker(), kWriters<S, B>); pair < Shape::vectors * 4; pair += kWriters<S, B>) {
    const int vector = over(pair, 4);
    const Spot at[1] = {
        {block.item, over(vector, Shape::pixels), modulo(vector, Shape::pixels), modulo(pair, 4) * 2}};
    float values[1][2] = {
        {value_of(at[0].channel(), at[0].pixel), value_of(at[0].channel() + 1, at[0].pixel)}};
    S::Epilogue::apply(block, at, values);
  }
}

template <class S, class B>
CUDACONV_INLINE void softmax(const B& block) {
  if (B::worker() >= kWriters<S, B>) return;
  using In = typename S::In0;
  float top = 0;
  float total = 0;
  // A few classes are quicker for each lane to go through by itself than to share out.
  if constexpr (In::pixels == 1 && In::channels <= 16) {
    float logits[In::planes][8];
#pragma unroll
    for (int plane = 0; plane < In::planes; ++plane)
      In::load(block, Spot{block.item, plane, 0}, logits[plane]);
    top = logits[0][0];
#pragma unroll
    for (int i = 1; i < In::channels; ++i) top = larger(top, logits[i / 8][i % 8]);
#pragma unroll
    for (int i = 0; i < In::channels; ++i) total += power_of_two((logits[i / 8][i % 8] - top) * 1.44269504F);
  } else {
    top = largest_element<In>(block);
    for_own_elements<In>(block, [&](float logit) { total += exponential(logit - top); });
    total = sum_over_warp(total);
  }
  const float share = quotient(1, total);
  write_elements<S>(block, [&](int channel, int pixel) {
    return exponential(In::element(block, block.item, channel, pixel) - top) * share;
  });
}

template <class S, class B>
CUDACONV_INLINE void softmax_gradient(const B& block) {
  if (B::worker() >= kWriters<S, B>) return;
  using G = typename S::In0;
  using Y = typename S::In1;
  float mean = 0;
  for_own_pairs<G, Y>(block, [&](float g, float y) { mean += g * y; });
  mean = sum_over_warp(mean);
  write_elements<S>(block, [&](int channel, int pixel) {
    return Y::element(block, block.item, channel, pixel) *
           (G::element(block, block.item, channel, pixel) - mean);
  });
}

CUDACONV_INLINE float indicator(bool condition) { return condition ? 1.0F : 0.0F; }
CUDACONV_INLINE float above_zero(float probability) {
  return probability < 0x1p-126F ? 0x1p-126F : probability;
}
CUDACONV_INLINE float bounded_log(float x) { return x <= 0 ? -50.0F : logarithm(x); }
CUDACONV_INLINE float ratio(float numerator, float denominator) {
  return numerator == 0 ? 0.0F : numerator / denominator;
}

template <class S>
using Targets = typename S::In0;
template <class S>
using Predictions = typename S::In1;

// -1 for a label out of range.
template <class S, class B>
CUDACONV_INLINE int label_of(const B& block, int item, int which = 0) {
  const float label = Targets<S>::element(block, item, which, 0);
  return label > -1 && label < static_cast<float>(Predictions<S>::channels) ? static_cast<int>(label) : -1;
}

// The lesser of two mixed labels. One out of range has no share here, and shows in its own case's values.
template <class S>
struct SecondLabel {
  int label = 0;
  float share = 0;

  template <class B>
  CUDACONV_INLINE SecondLabel(const B& block, int item) {
    if constexpr (S::mixed) {
      const int found = label_of<S>(block, item, 1);
      label = most(found, 0);
      share = found >= 0 ? Targets<S>::element(block, item, 2, 0) : 0.0F;
    }
  }
};

template <class S, class B>
CUDACONV_INLINE float class_weight(const B& block, int channel) {
  if constexpr (S::has_table) {
    return S::Values::template as<float>(block)[clamped(channel, S::length)];
  } else {
    return 1;
  }
}

template <class S, class B>
CUDACONV_INLINE void logistic_cost(const B& block) {
  if (!is_among_last<S, B>()) return;
  using In = Predictions<S>;
  const int label = label_of<S>(block, block.item);
  const float right = label >= 0 ? In::element(block, block.item, label, 0) : as_float(0x7FC00000U);
  float likelier = 0;
  float ties = 0;
  float logs = 0;
  for_own_elements<In>(block, [&](float probability) {
    likelier += indicator(probability > right);
    ties += indicator(probability == right);
    if constexpr (S::smoothing > 0) logs += logarithm(above_zero(probability));
  });
  likelier = sum_over_warp(likelier);
  ties = sum_over_warp(ties);
  float loss = -logarithm(S::top_k > 0 ? above_zero(right) : right);
  if (const SecondLabel<S> second(block, block.item); second.share > 0) {
    const float other = In::element(block, block.item, second.label, 0);
    loss = (1 - second.share) * loss - second.share * logarithm(S::top_k > 0 ? above_zero(other) : other);
  }
  if constexpr (S::smoothing > 0) {
    loss = (1 - S::smoothing) * loss - S::smoothing / In::channels * sum_over_warp(logs);
  }
  write_elements<S>(block, [&](int channel, int) {
    const float places = (channel == 1 ? 1.0F : static_cast<float>(S::top_k)) - likelier;
    const float error = ties == 0 || places <= 0 ? 1.0F : places >= ties ? 0.0F : 1 - quotient(places, ties);
    return channel == 0 || label < 0 ? loss : error;
  });
}

template <class S, class B>
CUDACONV_INLINE void logistic_cost_gradient(const B& block) {
  constexpr float even = S::smoothing / Predictions<S>::channels;
  for_each_vector<S>(block, [&](const Spot& at, int, int, float (&values)[8]) {
    const int label = label_of<S>(block, at.item);
    const SecondLabel<S> second(block, at.item);
    const float first_weight = (1 - second.share) * class_weight<S>(block, label);
    const float second_weight = second.share * class_weight<S>(block, second.label);
    Predictions<S>::load(block, at, values);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      // For one label.
      const auto gradient = [&](bool right) {
        if constexpr (S::fused)
          return S::coefficient * ((right ? 1 - S::smoothing + even : even) - values[i]);
        const float g = right ? ratio(S::coefficient * (1 - S::smoothing), values[i]) : 0.0F;
        return even > 0 ? g + S::coefficient * even / above_zero(values[i]) : g;
      };
      float g = gradient(at.channel() + i == label);
      if constexpr (S::mixed || S::has_table) g *= first_weight;
      if (second.share > 0) g += second_weight * gradient(at.channel() + i == second.label);
      values[i] = label >= 0 ? g : 0.0F;
    }
  });
}

template <class S, class B>
CUDACONV_INLINE void cross_entropy_cost(const B& block) {
  if (!is_among_last<S, B>()) return;
  const float top = largest_element<Predictions<S>>(block);
  float total = 0;
  float ties = 0;
  float right = 0;
  for_own_pairs<Targets<S>, Predictions<S>>(block, [&](float t, float y) {
    total -= t * bounded_log(y);
    ties += indicator(y == top);
    right += indicator(y == top && t > 0);
  });
  total = sum_over_warp(total);
  ties = sum_over_warp(ties);
  const float error = sum_over_warp(right) > 0 ? 1 - 1 / ties : 1.0F;
  write_elements<S>(block, [&](int channel, int) { return channel == 0 ? total : error; });
}

template <class S, class B>
CUDACONV_INLINE void cross_entropy_cost_gradient(const B& block) {
  if (B::worker() >= kWriters<S, B>) return;
  float mass = 0;
  const auto target = [&](int channel, int pixel) {
    const float t = Targets<S>::element(block, block.item, channel, pixel);
    return S::has_table ? t * class_weight<S>(block, channel) : t;
  };
  if constexpr (S::fused && S::has_table) {
    constexpr int channels = Targets<S>::channels;
    for (int i = lane_index(); i < channels * Targets<S>::pixels; i += 32)
      mass += target(modulo(i, channels), over(i, channels));
  } else if constexpr (S::fused) {
    for_own_elements<Targets<S>>(block, [&](float t) { mass += t; });
  }
  if constexpr (S::fused) mass = sum_over_warp(mass);
  write_elements<S>(block, [&](int channel, int pixel) {
    const float t = target(channel, pixel);
    const float y = Predictions<S>::element(block, block.item, channel, pixel);
    return S::coefficient * (S::fused ? t - mass * y : ratio(t, y));
  });
}

template <class S, class B>
CUDACONV_INLINE void binary_cost(const B& block) {
  if (!is_among_last<S, B>()) return;
  using In = Predictions<S>;
  constexpr int size = In::channels * In::pixels;
  const float top = S::counts ? 0.0F : largest_element<In>(block);
  float total = 0;
  float wrong = 0;
  float ties = 0;
  float credit = 0;
  for_own_pairs<Targets<S>, In>(block, [&](float t, float y) {
    total -= S::positive_weight * t * bounded_log(y) + (1 - t) * bounded_log(1 - y);
    wrong += indicator(indicator(y > 0.5F) != (S::mixed ? indicator(t > 0.5F) : t));
    ties += indicator(y == top);
    credit += y == top ? t : 0.0F;
  });
  total = sum_over_warp(total);
  wrong = sum_over_warp(wrong) / size;
  const float top_error = S::counts ? 0.0F : 1 - sum_over_warp(credit) / sum_over_warp(ties);
  write_elements<S>(block, [&](int channel, int) {
    if (channel < 2) return channel == 0 ? total : wrong;
    if (!S::counts) return top_error;
    const int index = least(over(channel - 2, 3), size - 1);
    const int own = over(index, In::pixels);
    const int pixel = modulo(index, In::pixels);
    const float verdict = indicator(In::element(block, block.item, own, pixel) > 0.5F);
    const float t = Targets<S>::element(block, block.item, own, pixel);
    const int count = modulo(channel - 2, 3);
    return count == 0 ? verdict : count == 1 ? t : verdict * t;
  });
}

template <class S, class B>
CUDACONV_INLINE void binary_cost_gradient(const B& block) {
  for_each_vector<S>(block, [&](const Spot& at, int, int, float (&values)[8]) {
    float targets[8];
    Targets<S>::load(block, at, targets);
    Predictions<S>::load(block, at, values);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float y = values[i];
      const float yes = S::positive_weight * class_weight<S>(block, at.channel() + i) * targets[i];
      const float no = 1 - targets[i];
      values[i] = S::coefficient * (S::fused ? yes * (1 - y) - no * y : ratio(yes, y) - ratio(no, 1 - y));
    }
  });
}

template <class S, class B>
CUDACONV_INLINE void square_cost(const B& block) {
  using In = typename S::In0;
  if (B::worker() >= 32) return;
  float total = 0;
  for (int vector = lane_index(); vector < In::vectors; vector += 32) {
    float values[8];
    In::load(block, Spot{block.item, over(vector, In::pixels), modulo(vector, In::pixels)}, values);
#pragma unroll
    for (const float value : values) total += value * value;
  }
  total = sum_over_warp(total);
  write_elements<S>(block, [&](int, int) { return total; });
}

}  // namespace cudaconv::kernels
