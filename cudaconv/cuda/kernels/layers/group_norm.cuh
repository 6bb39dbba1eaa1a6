// Group norm and layer norm. One stage leaves two moments for each group, as neighbouring channels of a small
// float32 tensor, and an epilogue op applies them. The gradient goes the same way.
#pragma once

#include "cudaconv/cuda/kernels/common/epilogue.cuh"

namespace cudaconv::kernels {

// The pair of `Moments` that belongs to channel i of a spot in an image of shape `Image`.
template <class Moments, class Image>
struct MomentsAt {
  float at[2];

  template <class B>
  CUDACONV_INLINE MomentsAt(const B& block, const Spot& spot, int i) {
    constexpr int width = Image::channels / (Moments::channels / 2);
    const int channel = width % 8 == 0 ? spot.plane * 8 : least(spot.channel() + i, Image::channels - 1);
    const int group = Moments::channels == 2 ? 0 : over(channel, width);
    Moments::load(block,
                  Spot{spot.item, over(group, 4), Moments::pixels > 1 ? spot.pixel : 0, modulo(group, 4) * 2},
                  at);
  }
};

template <class T, int N, class B>
CUDACONV_INLINE void load_channels(const B& block, int channel, int pixel, float (&values)[N]) {
  if constexpr (N == 8) {
    T::load(block, Spot{block.item, over(channel, 8), pixel}, values);
  } else {
    values[0] = T::element(block, block.item, channel, pixel);
  }
}

// A lane takes a group at one pixel, or a warp takes it at all of them.
template <class S>
struct Groups {
  static constexpr int count = S::Shape::channels / 2;
  static constexpr int width = S::In::channels / count;
  static constexpr int pixels = S::In::pixels / S::Shape::pixels;
  static constexpr int ways = pixels > 1 ? 32 : 1;

  // With d = x - pivot, and e the gradient or else d again, the means of e and of e d.
  template <class B>
  CUDACONV_INLINE static void take_means(const B& block, int group, int first_pixel, float pivot,
                                         float (&means)[2]) {
    constexpr int run = width % 8 == 0 ? 8 : 1;
    float sums[2] = {};
#pragma unroll 1
    for (int pixel = first_pixel; pixel < (ways == 1 ? first_pixel + 1 : pixels); pixel += ways) {
#pragma unroll 6
      for (int channel = 0; channel < width; channel += run) {
        float x[run];
        float g[run] = {};
        load_channels<typename S::In>(block, group * width + channel, pixel, x);
        if constexpr (S::has_gradient)
          load_channels<typename S::Gradient>(block, group * width + channel, pixel, g);
#pragma unroll
        for (int i = 0; i < run; ++i) {
          const float e = S::has_gradient ? g[i] : x[i] - pivot;
          sums[0] += e;
          sums[1] += e * (x[i] - pivot);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i)
      means[i] = (ways == 1 ? sums[i] : sum_over_warp(sums[i])) * (1 / (static_cast<float>(width) * pixels));
  }
};

// The mean of S::In and its inverse deviation. With S::has_gradient, the means of that, and of its product
// with the norm's output.
template <class S, class B>
CUDACONV_INLINE void group_moments(const B& block) {
  using G = Groups<S>;
  constexpr int lanes = S::Shape::pixels * G::ways;  // of a group
  for (int task = B::worker(); task < G::count * lanes; task += B::workers) {
    const int group = over(task, lanes);
    const int own = modulo(task, lanes);
    const Spot at[1] = {
        {block.item, over(group, 4), over(own, G::ways), modulo(group, 4) * 2, modulo(own, G::ways) == 0}};
    float means[1][2];
    if constexpr (S::has_gradient) {
      float moments[2];
      S::Moments::load(block, at[0], moments);
      G::take_means(block, group, own, moments[0], means[0]);
      means[0][1] *= moments[1];
    } else {
      // Around one of a few values, the mean square less the squared mean keeps the digits of bf16.
      float pivot = S::In::element(block, block.item, group * G::width, at[0].pixel);
      if constexpr (S::In::wide || G::ways > 1) {
        G::take_means(block, group, own, pivot, means[0]);
        pivot += means[0][0];
      }
      G::take_means(block, group, own, pivot, means[0]);
      means[0][1] = inverse_root(positive_part(means[0][1] - means[0][0] * means[0][0]) + S::epsilon);
      means[0][0] += pivot;
    }
    S::Epilogue::apply(block, at, means);
  }
}

template <class S>
struct Standardise : EpilogueOp<Standardise<S>> {
  template <int N, class B>
  CUDACONV_INLINE static void map(const B& block, const Spot& at, float (&values)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const MomentsAt<typename S::Moments, typename S::Shape> moments(block, at, i);
      values[i] = (values[i] - moments.at[0]) * moments.at[1];
    }
  }
};

// S::Other is the norm's input, and S::Means what group_moments makes of the gradient.
template <class S>
struct ThroughMoments : EpilogueOp<ThroughMoments<S>> {
  template <int N, class B>
  CUDACONV_INLINE static void map(const B& block, const Spot& at, float (&values)[N]) {
    float outputs[N];
    S::Other::load(block, at, outputs);
    Standardise<S>::map(block, at, outputs);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const MomentsAt<typename S::Moments, typename S::Shape> moments(block, at, i);
      const MomentsAt<typename S::Means, typename S::Shape> means(block, at, i);
      values[i] = moments.at[1] * (values[i] - means.at[0] - outputs[i] * means.at[1]);
    }
  }

  template <class B>
  CUDACONV_INLINE static void prefetch(const B& block, const Spot& at) {
    S::Other::prefetch(block, at);
  }
};

}  // namespace cudaconv::kernels
