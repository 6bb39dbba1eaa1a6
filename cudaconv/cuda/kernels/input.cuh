// Turns a stored case into a data layer's output: crop, mirror, mean and scale.
#pragma once

#include "cudaconv/cuda/kernels/then.cuh"

namespace cudaconv::kernels {

template <class S, class B>
CUDACONV_INLINE void read_input(const B& block) {
  using Shape = typename S::Shape;
  using Stored = typename S::Stored;
  constexpr int slack_y = Stored::height - Shape::height;
  constexpr int slack_x = Stored::width - Shape::width;
  const PassState& pass = *block.arguments.pass;

  long long place = block.first_place + block.item;
  if (pass.shuffle != 0) {
    place = nvmatrix::RandomSequence(pass.seed, pass.first_step, S::shuffle_stream, 0)
                .permuted(static_cast<unsigned>(place), static_cast<unsigned>(pass.cases));
  }
  const auto* stored = static_cast<const typename S::Element*>(block.arguments.sources[S::slot]) +
                       place * (Stored::channels * Stored::pixels);

  // A data batch outgrows the L2 cache, so this asks for the case that the next step reads here.
  constexpr int size = Stored::channels * Stored::pixels;
  const int line = B::worker() * (128 / static_cast<int>(sizeof(*stored)));
  if (pass.shuffle == 0 && place + B::minibatch < pass.cases && line < size)
    prefetch(stored + static_cast<long long>(B::minibatch) * size + line);

  const nvmatrix::RandomSequence draws(block.seed, block.step, S::source, block.item);
  int top = S::random_crop ? static_cast<int>(draws.below(0, slack_y + 1)) : slack_y / 2;
  int left = S::random_crop ? static_cast<int>(draws.below(1, slack_x + 1)) : slack_x / 2;
  bool mirror = S::random_mirror && draws.below(2, 2) == 1;
  if (S::follows_view && pass.has_view != 0) {
    top = pass.view_top;
    left = pass.view_left;
    mirror = pass.view_mirror != 0;
  }

  for_each_cell<S>(block, [&](const Spot& at, int y, int x, float (&values)[8]) {
    const int from = (top + y) * Stored::width + left + (mirror ? Shape::width - 1 - x : x);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i] = 0;
      if (i >= Shape::channels) continue;
      const int channel = Shape::planes == 1 ? i : least(at.channel() + i, Shape::channels - 1);
      values[i] = static_cast<float>(stored[channel * Stored::pixels + from]);
      if constexpr (S::centred)
        values[i] -= S::Mean::template as<float>(block)[channel * Shape::pixels + at.pixel];
      values[i] *= S::scale;
    }
  });
}

}  // namespace cudaconv::kernels
