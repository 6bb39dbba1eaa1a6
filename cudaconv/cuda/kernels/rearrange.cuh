// Stages that move elements about: reshaping, fixed linear maps, and unfolding a thin image.
#pragma once

#include "cudaconv/cuda/kernels/then.cuh"

namespace cudaconv::kernels {

template <class S, class B>
CUDACONV_INLINE void reshape(const B& block) {
  using In = typename S::In;
  using Shape = typename S::Shape;
  for_each_cell<S>(block, [&](const Spot& at, int, int, float (&values)[8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int index = least(at.channel() + i, Shape::channels - 1) * Shape::pixels + at.pixel;
      values[i] = In::element(block, at.item, over(index, In::pixels), modulo(index, In::pixels));
    }
  });
}

// Calls visit(input, weight) along one row of a sparse matrix. The table holds `first` for each of `Outputs`
// and one more, then an (input, weight) pair for each entry.
template <class Table, int Outputs, class B, class F>
CUDACONV_INLINE void for_each_entry(const B& block, int output, F visit) {
  const int* table = Table::template as<int>(block);
  for (int k = table[output]; k < table[output + 1]; ++k) {
    visit(table[Outputs + 1 + 2 * k], as_float(table[Outputs + 2 + 2 * k]));
  }
}

template <class S, class B>
CUDACONV_INLINE void remap(const B& block) {
  using In = typename S::In;
  using Shape = typename S::Shape;
  for_each_cell<S>(block, [&](const Spot& at, int y, int x, float (&values)[8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i] = 0;
      if (i >= Shape::channels || at.channel() + i >= Shape::channels) continue;
      for_each_entry<typename S::Channels, Shape::channels>(
          block, at.channel() + i, [&](int channel, float a) {
            for_each_entry<typename S::Rows, Shape::height>(block, y, [&](int row, float b) {
              for_each_entry<typename S::Columns, Shape::width>(block, x, [&](int column, float c) {
                values[i] += a * b * c * In::element(block, at.item, channel, row * In::width + column);
              });
            });
          });
    }
  });
}

// Tensor cores reduce 16 channels at a time, so an RGB image would waste 13 of them. This lays a whole row of
// taps along the channels, out[y][o][tap * C + c] = in[y][X::input(o, tap)][c]; the filter becomes one
// column.
template <class S, class B>
CUDACONV_INLINE void unfold(const B& block) {
  using In = typename S::In;
  using Shape = typename S::Shape;
  using X = typename S::X;
#pragma unroll 2
  for (int pixel = B::worker(); pixel < Shape::pixels; pixel += B::workers) {
    const int row = over(pixel, Shape::width) * In::width;
    Words<4> cells[X::size][In::planes];
#pragma unroll
    for (int tap = 0; tap < X::size; ++tap) {
      const int x = X::input(modulo(pixel, Shape::width), tap);
#pragma unroll
      for (int plane = 0; plane < In::planes; ++plane) {
        cells[tap][plane] = Words<4>{};
        if (inside(x, In::width)) cells[tap][plane] = In::words(block, Spot{block.item, plane, row + x});
      }
    }
    const auto word_with = [&](int index) {
      const int channel = index % In::channels;
      return index < Shape::channels ? cells[index / In::channels][channel / 8].at[channel % 8 / 2] : 0U;
    };
#pragma unroll
    for (int plane = 0; plane < Shape::planes; ++plane) {
      Words<4> cell;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int low = plane * 8 + 2 * i;
        const Word halves = (low % In::channels % 2 == 0 ? 0x10U : 0x32U) |
                            ((low + 1) % In::channels % 2 == 0 ? 0x5400U : 0x7600U);
        cell.at[i] = pick_bytes(word_with(low), word_with(low + 1), halves);
      }
      S::Next::words(block, Spot{block.item, plane, pixel}, cell);
    }
  }
}

}  // namespace cudaconv::kernels
