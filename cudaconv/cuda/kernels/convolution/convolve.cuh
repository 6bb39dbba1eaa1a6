// Convolution of one image by mma.sync, each warp on its own; strips.cuh has the picture.
// Needs:    bf16 input; with groups, multiples of 16 channels and filters in each.
// Promises: any size, stride and padding; no im2col and no padded copy; the same bits on every run.
#pragma once

#include "cudaconv/cuda/kernels/convolution/strips.cuh"

namespace cudaconv::kernels {

// The loop over the steps stays rolled, since a chain that outgrows the instruction cache is slow.
template <class S, class B>
CUDACONV_INLINE void convolve(const B& block) {
  using T = Strips<S>;
  using P = typename T::P;
  using Y = typename T::Y;
  constexpr int planes = S::planes;
  // Global memory is far away, so its weights are asked for S::ahead steps early.
  constexpr int ahead = S::Weights::shared ? 0 : S::ahead;
  constexpr int together = most(ahead, 1);
  T::begin_totals();

#pragma unroll 1
  for (int task = warp_index(); task < ceil_div(T::columns, 16) * T::plane_tiles; task += B::warps) {
    const int first_column = over(task, T::plane_tiles) * 16;
    const int tile = modulo(task, T::plane_tiles);
    const int group = P::group_of(T::first_plane(tile));
    float sums[S::rows * planes][4] = {};
    Word loaded[together][Y::size][planes][2];
    const auto load_taps = [&](int step, int slot) {
#pragma unroll
      for (int ky = 0; ky < Y::size; ++ky) {
        P::load(S::Weights::base(block), loaded[slot][ky], [&](int n, int half) {
          return T::tap_column(step) * P::Packed::tap_bytes + Y::tap(ky) * 128 +
                 P::matrix(group, T::first_plane(tile) + n, T::pair_of(step), half);
        });
      }
    };
    const auto multiply = [&](int step, int slot) {
      if constexpr (ahead == 0) load_taps(step, slot);
      Word taps[Y::size][planes][2];
#pragma unroll
      for (int i = 0; i < Y::size * planes * 2; ++i) {
        taps[i / 2 / planes][i / 2 % planes][i % 2] =
            P::ready(loaded[slot][i / 2 / planes][i / 2 % planes][i % 2]);
      }
      if (ahead > 0 && step + ahead < T::steps) load_taps(step + ahead, slot);
#pragma unroll
      for (int row = 0; row < T::span; ++row) {
        if (!T::reads(row)) continue;
        const Words<4> pixels = T::load_row(block, first_column, group, step, row);
#pragma unroll
        for (int r = 0; r < S::rows; ++r) {
          const int ky = row - r * Y::stride;
          if (ky < 0 || ky >= Y::size) continue;
#pragma unroll
          for (int n = 0; n < planes; ++n)
            multiply_add(sums[r * planes + n], pixels, taps[ky][n][0], taps[ky][n][1]);
        }
      }
    };
    static_assert(T::steps % together == 0);
#pragma unroll
    for (int slot = 0; slot < ahead; ++slot) load_taps(slot, slot);
#pragma unroll 1
    for (int step = 0; step < T::steps; step += together) {
#pragma unroll
      for (int slot = 0; slot < together; ++slot) multiply(step + slot, slot);
    }
    T::finish(block, first_column, tile, sums);
  }
  T::end_totals(block);
}

}  // namespace cudaconv::kernels
