// Resample, Erase and Mix, as ops.h defines them. The op's table has S::length floats at S::Values.
#pragma once

#include "cudaconv/cuda/kernels/common/epilogue.cuh"
#include "cudaconv/ir/augmentation.cuh"

namespace cudaconv::kernels {

template <class S, class B>
CUDACONV_INLINE nvmatrix::RandomSequence draws_of_case(const B& block) {
  return {block.pass.seed, block.step(), S::stream, static_cast<unsigned>(block.draw_item(block.item))};
}

// A thread filters all the taps of its own pixel. Its neighbours' taps overlap those, so the first-level
// cache serves nearly all loads, and a pass for each axis would save less than its trip through memory costs.
template <class S, class B>
CUDACONV_INLINE void resample(const B& block) {
  using In = typename S::In0;
  using Shape = typename S::Shape;
  constexpr int channels = least(Shape::channels, 8);
  // The columns whose loads are in flight together. Enlarging has four in all.
  constexpr int most_taps = most(ceil_div(4 * In::width, Shape::width), 4);
  constexpr int together = ceil_div(most_taps, ceil_div(most_taps, 6));

  Box box = central_box(In::height, In::width, S::test_height, S::test_width);
  if constexpr (S::has_table) {
    box = random_box(In::height, In::width, S::Values::template as<float>(block), S::length,
                     draws_of_case<S>(block));
  }
  for_each_vector<S>(block, [&](const Spot& at, int y, int x, float (&values)[8]) {
    const CubicTaps rows(box.y, In::height, Shape::height, y);
    const CubicTaps columns(box.x, In::width, Shape::width, x);
    float total = 0;
#pragma unroll
    for (float& value : values) value = 0;
#pragma unroll 1
    for (int first = columns.first; first < columns.end; first += together) {
      float weights[together];
      float line_total = 0;
#pragma unroll
      for (int k = 0; k < together; ++k) {
        weights[k] = first + k < columns.end ? columns.weight(first + k) : 0.0F;
        line_total += weights[k];
      }
#pragma unroll 1
      for (int row = rows.first; row < rows.end; ++row) {
        float taps[together][8];
#pragma unroll
        for (int k = 0; k < together; ++k)
          In::load(block, Spot{at.item, at.plane, row * In::width + least(first + k, In::width - 1)},
                   taps[k]);
        const float weight = rows.weight(row);
        total += weight * line_total;
#pragma unroll
        for (int i = 0; i < channels; ++i) {
          float line = 0;
#pragma unroll
          for (int k = 0; k < together; ++k) line += weights[k] * taps[k][i];
          values[i] += weight * line;
        }
      }
    }
    const float factor = 1 / total;
#pragma unroll
    for (int i = 0; i < channels; ++i) values[i] *= factor;
  });
}

template <class S, class B>
CUDACONV_INLINE void erase(const B& block) {
  const Patch patch = erased_patch(S::Shape::height, S::Shape::width, S::Values::template as<float>(block),
                                   S::length, S::probability, S::overhangs, draws_of_case<S>(block));
  for_each_vector<S>(block, [&](const Spot& at, int y, int x, float (&values)[8]) {
    S::In0::load(block, at, values);
#pragma unroll
    for (float& value : values) value = patch.holds(y, x) ? 0.0F : value;
  });
}

template <class S, class B>
CUDACONV_INLINE void mix(const B& block) {
  const Mixture mixture(S::Image::height, S::Image::width, S::Values::template as<float>(block), S::length,
                        draws_of_case<S>(block));
  for_each_vector<S>(block, [&](const Spot& at, int y, int x, float (&values)[8]) {
    float partners[8];
    S::In0::load(block, at, values);
    S::In1::load(block, at, partners);
    if constexpr (S::of == Mixed::labels) {
      mixture.list_labels(values[0], partners[0], values);
    } else {
      const float share = S::of == Mixed::images ? mixture.share_at(y, x) : mixture.whole_share;
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = (1 - share) * values[i] + share * partners[i];
    }
  });
}

}  // namespace cudaconv::kernels
