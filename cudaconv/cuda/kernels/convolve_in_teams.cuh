// Convolution of one image by wgmma; strips.cuh has the picture. A team of four warps takes 64 columns. The
// pixels go through registers, which makes padding and strides free, and the tensor cores read the weights
// from shared memory. While one team loads its pixels, the other's products run.
// Needs: one group, and weights in shared memory: whole, or streamed a step at a time through S::depth buffers.
#pragma once

#include "cudaconv/cuda/kernels/fetch.cuh"
#include "cudaconv/cuda/kernels/strips.cuh"

namespace cudaconv::kernels {

template <class S, class B>
struct TeamWeights {
  using T = Strips<S>;
  using Packed = typename T::P::Packed;
  using Buffers = Ring<S::first_barrier, most(S::depth, 1)>;
  static constexpr bool streamed = S::depth > 0;
  static constexpr int teams = B::warps / 4;
  static constexpr int tasks = ceil_div(T::columns, 64) * T::plane_tiles;
  static constexpr int turns = ceil_div(tasks, teams) * T::steps;

  // A step's weights are one piece forward, and one for each plane backward.
  static constexpr int stack_bytes = T::Y::size * 128;
  static constexpr int pieces = S::backward ? T::Shape::planes : 1;
  static constexpr int piece_bytes = 2 * stack_bytes * (S::backward ? 1 : Packed::filter_planes);
  static constexpr int channel_stride = streamed && S::backward ? piece_bytes : Packed::filter_planes * stack_bytes;
  static constexpr int plane_stride = S::backward ? channel_stride : stack_bytes;

  CUDACONV_INLINE static int in_packed(int step) {
    return T::tap_column(step) * Packed::tap_bytes + T::P::matrix(0, 0, T::pair_of(step), 0);
  }
  CUDACONV_INLINE static int buffer(int turn) { return S::ring + Buffers::slot(turn) * pieces * piece_bytes; }

  CUDACONV_INLINE static void fill(const B& block, int turn) {
    const char* from = S::Weights::base(block) + in_packed(modulo(turn, T::steps));
    Buffers::fill(turn, pieces * piece_bytes, [&](int barrier) {
#pragma unroll 1
      for (int piece = lane_index(); piece < pieces; piece += 32) {
        copy_bulk(buffer(turn) + piece * piece_bytes, from + Packed::matrix(piece, 0), piece_bytes, barrier);
      }
    });
  }

  CUDACONV_INLINE static SharedOperand operand(int turn, int step, int first_plane) {
    const int start = streamed ? buffer(turn) : static_cast<int>(S::Weights::offset) + in_packed(step);
    return SharedOperand{start + first_plane * plane_stride, S::backward ? stack_bytes : channel_stride, plane_stride};
  }
};

// May come before the stage itself.
template <class S, class B>
CUDACONV_INLINE void start_ring(const B& block) {
  using W = TeamWeights<S, B>;
  static_assert(S::depth <= B::warps, "each warp fills one buffer");
  if (warp_index() < least(S::depth, W::turns)) {
    fence_bulk_copies();
    W::fill(block, warp_index());
  }
}

// Starts the products with planes `First` to `Planes`, in as few and as even parts as the instruction allows.
template <int Planes, bool Transposed, int First = 0>
CUDACONV_INLINE void start_products(float (*sums)[4], const Words<4>& a, const SharedOperand& b, int plane_stride) {
  constexpr int part = ceil_div(Planes - First, ceil_div(Planes - First, 8));
  start_product<part, Transposed>(sums + First, a, b.moved_by(First * plane_stride));
  if constexpr (First + part < Planes) start_products<Planes, Transposed, First + part>(sums, a, b, plane_stride);
}

template <class S, class B>
CUDACONV_INLINE void convolve_in_teams(const B& block) {
  using T = Strips<S>;
  using W = TeamWeights<S, B>;
  using Y = typename T::Y;
  const int warp = uniform(warp_index());

#pragma unroll 1
  for (int round = 0; round < ceil_div(W::tasks, W::teams); ++round) {
    const int task = round * W::teams + over(warp, 4);
    const bool active = W::tasks % W::teams == 0 || task < W::tasks;
    const int first_column = over(task, T::plane_tiles) * 64 + modulo(warp, 4) * 16;
    const int tile = modulo(task, T::plane_tiles);
    float sums[S::rows * S::planes][4] = {};
    pin(sums);

#pragma unroll 1
    for (int step = 0; step < T::steps; ++step) {
      const int turn = round * T::steps + step;
      const auto refill = [&] {
        const int wanted = turn - 1 + S::depth;
        if (turn > 0 && wanted < W::turns && modulo(turn, B::warps) == warp) W::fill(block, wanted);
      };
      if (active) {
        Words<4> pixels[T::span];
#pragma unroll
        for (int row = 0; row < T::span; ++row) {
          if (T::reads(row)) pixels[row] = T::load_row(block, first_column, 0, step, row);
        }
        if constexpr (W::streamed) W::Buffers::acquire(turn);
        const SharedOperand weights = W::operand(turn, step, T::first_plane(tile));
        begin_products();
#pragma unroll
        for (int ky = 0; ky < Y::size; ++ky) {
#pragma unroll
          for (int r = 0; r < S::rows; ++r) {
            start_products<S::planes, !S::backward>(sums + r * S::planes, pixels[r * Y::stride + ky],
                                                    weights.moved_by(Y::tap(ky) * 128), W::plane_stride);
          }
        }
        commit_products();
        if constexpr (W::streamed) refill();
        finish_products();
      } else if constexpr (W::streamed) {
        W::Buffers::acquire(turn);
        refill();
      }
      if constexpr (W::streamed) W::Buffers::release(turn);
    }
    pin(sums);
    if (active) T::finish(block, first_column, tile, sums);
  }
}

}  // namespace cudaconv::kernels
