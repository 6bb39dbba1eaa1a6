// Stages that move elements about: reshaping, joining and cutting channels, resampling, and unfolding a thin
// image.
#pragma once

#include "cudaconv/cuda/kernels/common/epilogue.cuh"
#include "cudaconv/ir/zoom.cuh"

namespace cudaconv::kernels {

template <class S, class B>
CUDACONV_INLINE void reshape(const B& block) {
  using In = typename S::In0;
  using Shape = typename S::Shape;
  for_each_vector<S>(block, [&](const Spot& at, int, int, float (&values)[8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int index = least(at.channel() + i, Shape::channels - 1) * Shape::pixels + at.pixel;
      values[i] = In::element(block, at.item, over(index, In::pixels), modulo(index, In::pixels));
    }
  });
}

template <class S, class B>
CUDACONV_INLINE void channel_shuffle(const B& block) {
  using In = typename S::In0;
  for_each_vector<S>(block, [&](const Spot& at, int, int, float (&values)[8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int c = least(at.channel() + i, In::channels - 1);
      const int source = c % S::groups * (In::channels / S::groups) + c / S::groups;
      values[i] = In::element(block, at.item, source, at.pixel);
    }
  });
}

// Gives channel c the value of In's channel c + Shift, or 0 where there is none.
template <class In, int Shift, class B>
CUDACONV_INLINE void load_shifted(const B& block, const Spot& at, float (&values)[8]) {
  constexpr int planes = floor_div(Shift, 8);
  constexpr int within = Shift - 8 * planes;
  float near[2][8];
#pragma unroll
  for (int p = 0; p < (within == 0 ? 1 : 2); ++p) {
    const int plane = at.plane + planes + p;
    const bool present = inside(plane, In::planes);
    In::load(block, Spot{at.item, present ? plane : 0, at.pixel}, near[p], present);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = near[(within + i) / 8][(within + i) % 8];
}

// Cuts channels out, or puts them among zeros. AddShifted then joins further inputs on.
template <class S, class B>
CUDACONV_INLINE void shift_channels(const B& block) {
  for_each_vector<S>(block, [&](const Spot& at, int, int, float (&values)[8]) {
    load_shifted<typename S::In, S::shift>(block, at, values);
  });
}

template <class S>
struct AddShifted : EpilogueOp<AddShifted<S>> {
  template <class B>
  CUDACONV_INLINE static void map(const B& block, const Spot& at, float (&values)[8]) {
    float others[8];
    load_shifted<typename S::Other, S::shift>(block, at, others);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] += others[i];
  }
};

template <class S, class B>
CUDACONV_INLINE void zoom(const B& block) {
  using In = typename S::In0;
  const nvmatrix::RandomSequence draws(block.pass.seed, block.step(), S::stream, 0);
  const Framing framing = S::training ? random_framing(In::width, S::Shape::width, S::max_scale, draws)
                                      : test_framing(In::width, S::Shape::width, S::max_scale);
  for_each_vector<S>(block, [&](const Spot& at, int y, int x, float (&values)[8]) {
    const Blend down = framing.sample(framing.top + y);
    const Blend across = framing.sample(framing.left + x);
    float corners[4][8];
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const int pixel = (k < 2 ? down.low : down.high) * In::width + (k % 2 == 0 ? across.low : across.high);
      In::load(block, Spot{at.item, at.plane, pixel}, corners[k]);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto along = [&](int k) {
        return (1 - across.weight) * corners[k][i] + across.weight * corners[k + 1][i];
      };
      values[i] = (1 - down.weight) * along(0) + down.weight * along(2);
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
  for_each_vector<S>(block, [&](const Spot& at, int y, int x, float (&values)[8]) {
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
#pragma unroll 4
  for (int done = 0; done < Shape::pixels; done += B::workers) {
    const int pixel = done + B::worker();
    if (Shape::pixels % B::workers != 0 && pixel >= Shape::pixels) break;
    const int row = over(pixel, Shape::width) * In::width;
    Words<4> vectors[X::size][In::planes];
#pragma unroll
    for (int tap = 0; tap < X::size; ++tap) {
      const int x = X::input(modulo(pixel, Shape::width), tap);
#pragma unroll
      for (int plane = 0; plane < In::planes; ++plane) {
        vectors[tap][plane] = Words<4>{};
        if (inside(x, In::width)) vectors[tap][plane] = In::words(block, Spot{block.item, plane, row + x});
      }
    }
    const auto word_with = [&](int index) {
      const int channel = index % In::channels;
      return index < Shape::channels ? vectors[index / In::channels][channel / 8].at[channel % 8 / 2] : 0U;
    };
#pragma unroll
    for (int plane = 0; plane < Shape::planes; ++plane) {
      Words<4> vector;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int low = plane * 8 + 2 * i;
        const Word halves = (low % In::channels % 2 == 0 ? 0x10U : 0x32U) |
                            ((low + 1) % In::channels % 2 == 0 ? 0x5400U : 0x7600U);
        vector.at[i] = pick_bytes(word_with(low), word_with(low + 1), halves);
      }
      S::Epilogue::words(block, Spot{block.item, plane, pixel}, vector);
    }
  }
}

}  // namespace cudaconv::kernels
