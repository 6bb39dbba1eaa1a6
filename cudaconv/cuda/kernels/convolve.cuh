// Convolution of one image by mma.sync, each warp on its own; strips.cuh has the picture.
// Needs:    bf16 input; with groups, multiples of 16 channels and filters in each.
// Promises: any size, stride and padding; no im2col and no padded copy; the same bits on every run.
#pragma once

#include "cudaconv/cuda/kernels/strips.cuh"

namespace cudaconv::kernels {

// The loop over the steps stays rolled, since a chain that outgrows the instruction cache is slow. To hide the
// loads all the same, each register is reloaded for the next step as soon as this one is done with it.
template <class S, class B>
CUDACONV_INLINE void convolve(const B& block) {
  using T = Strips<S>;
  using P = typename T::P;
  using Y = typename T::Y;
  constexpr int planes = S::planes;
  // Global memory is further away, so its weights are asked for a whole step early.
  constexpr bool far = !S::Weights::shared;

#pragma unroll 1
  for (int task = warp_index(); task < ceil_div(T::columns, 16) * T::plane_tiles; task += B::warps) {
    const int first_column = over(task, T::plane_tiles) * 16;
    const int tile = modulo(task, T::plane_tiles);
    const int group = P::group_of(T::first_plane(tile));
    float sums[S::rows * planes][4] = {};
    Words<4> pixels[T::span];
    Word loaded[Y::size][planes][2];
    const auto load_tap = [&](int step, int ky) {
      P::load(S::Weights::base(block), loaded[ky], [&](int n, int half) {
        return T::tap_column(step) * P::Packed::tap_bytes + Y::tap(ky) * 128 +
               P::matrix(group, T::first_plane(tile) + n, T::pair_of(step), half);
      });
    };
#pragma unroll
    for (int row = 0; row < T::span; ++row) {
      if (row < Y::size) load_tap(0, row);
      if (T::reads(row)) pixels[row] = T::load_row(block, first_column, group, 0, row);
    }

#pragma unroll 1
    for (int step = 0; step < T::steps; ++step) {
      const int next = least(step + 1, T::steps - 1);
      Word taps[Y::size][planes][2];
#pragma unroll
      for (int ky = 0; ky < Y::size; ++ky) {
#pragma unroll
        for (int i = 0; i < planes * 2; ++i) taps[ky][i / 2][i % 2] = P::ready(loaded[ky][i / 2][i % 2]);
        if constexpr (far && T::steps > 1) load_tap(next, ky);
      }
#pragma unroll
      for (int row = 0; row < T::span; ++row) {
        if (!T::reads(row)) continue;
#pragma unroll
        for (int r = 0; r < S::rows; ++r) {
          const int ky = row - r * Y::stride;
          if (ky < 0 || ky >= Y::size) continue;
#pragma unroll
          for (int n = 0; n < planes; ++n) multiply_add(sums[r * planes + n], pixels[row], taps[ky][n][0], taps[ky][n][1]);
          if (!far && T::steps > 1 && r == S::rows - 1) load_tap(next, ky);
        }
        if constexpr (T::steps > 1) pixels[row] = T::load_row(block, first_column, group, next, row);
      }
    }
    T::finish(block, first_column, tile, sums);
  }
}

}  // namespace cudaconv::kernels
