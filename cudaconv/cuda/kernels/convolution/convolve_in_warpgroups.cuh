// Convolution of one image by wgmma; strips.cuh has the picture. A warpgroup takes 64 columns. The
// pixels go through registers, which makes padding and strides free, and the tensor cores read the weights
// from shared memory. A step's pixels are loaded between the products of the step before.
// One warpgroup alone cannot keep the tensor cores busy, so with S::ways = 2 both take the same columns, and
// every other step. Needs: one group, and weights in shared memory: whole, or streamed a step at a time
// through S::depth buffers.
#pragma once

#include "cudaconv/cuda/kernels/common/fetch.cuh"
#include "cudaconv/cuda/kernels/convolution/strips.cuh"

namespace cudaconv::kernels {

inline constexpr int kStagger = 150;  // cycles

template <class S, class B>
struct WarpgroupWeights {
  using T = Strips<S>;
  using Packed = typename T::P::Packed;
  using Buffers = Ring<S::first_barrier, most(S::depth, 1)>;
  static constexpr bool streamed = S::depth > 0;
  static constexpr int warpgroups = B::warps / 4 / S::ways;  // with tasks of their own
  static constexpr int tasks = ceil_div(T::columns, 64) * T::plane_tiles;
  static constexpr int turns = ceil_div(tasks, warpgroups) * T::steps;

  CUDACONV_INLINE static int plane_stride() { return T::P::matrix(0, 1, 0, 0); }
  CUDACONV_INLINE static int half_stride() { return T::P::matrix(0, 0, 0, 1); }
  CUDACONV_INLINE static int in_packed(int step) {
    return T::tap_column(step) * Packed::tap_bytes + T::P::matrix(0, 0, T::pair_of(step), 0);
  }
  CUDACONV_INLINE static int buffer(int turn) { return S::ring + Buffers::slot(turn) * 2 * half_stride(); }

  CUDACONV_INLINE static SharedOperand operand(int turn, int step, int first_plane) {
    int start = buffer(turn);
    if constexpr (!streamed) start = S::Weights::offset + in_packed(step);
    return SharedOperand{start + first_plane * plane_stride(), half_stride(), plane_stride()};
  }
};

// May come before the stage itself.
template <class S, class B>
CUDACONV_INLINE void open_ring(const B&) {
  WarpgroupWeights<S, B>::Buffers::open();
}

// A producer warp's part.
template <class S, class B>
CUDACONV_INLINE void produce_weights(const B& block) {
  using W = WarpgroupWeights<S, B>;
  if (thread_index() != B::threads) return;
#pragma unroll 1
  for (int turn = 0; turn < W::turns; ++turn) {
    const char* from = S::Weights::base(block) + W::in_packed(modulo(turn, W::T::steps));
    const int barrier = W::Buffers::reclaim(turn);
    if (turn < S::depth) fence_bulk_copies();
    arrive_announcing(barrier, 2 * W::half_stride());
    copy_bulk(W::buffer(turn), from, 2 * W::half_stride(), barrier);
  }
}

// Each warpgroup hands half its planes to the other through S::exchange, and finishes the rest.
template <class S, class B>
CUDACONV_INLINE void finish_halves(const B& block, int way, int first_column, int tile,
                                   float (&sums)[S::rows * S::planes][4]) {
  constexpr int half = S::planes / 2;
  const auto place = [](int thread, int n) {
    return shared_memory() + S::exchange + (n * B::threads + thread) * 16;
  };
  float kept[S::rows * half][4];
#pragma unroll
  for (int n = 0; n < S::rows * half; ++n) {
    const int low = n / half * S::planes + n % half;
    float given[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      kept[n][i] = way == 0 ? sums[low][i] : sums[low + half][i];
      given[i] = way == 0 ? sums[low + half][i] : sums[low][i];
    }
    store_floats<4>(place(thread_index() ^ 128, n), given);
  }
  sync_block();
#pragma unroll
  for (int n = 0; n < S::rows * half; ++n) {
    float taken[4];
    load_floats<4>(place(thread_index(), n), taken);
#pragma unroll
    for (int i = 0; i < 4; ++i) kept[n][i] += taken[i];
  }
  if constexpr (WarpgroupWeights<S, B>::tasks > 1) sync_block();
  Strips<S>::finish(block, first_column, tile, kept, way * half);
}

template <class S, class B>
CUDACONV_INLINE void convolve_in_warpgroups(const B& block) {
  using T = Strips<S>;
  using W = WarpgroupWeights<S, B>;
  using Y = typename T::Y;
  constexpr int own_steps = T::steps / S::ways;
  const int warp = uniform(warp_index());
  const int way = modulo(over(warp, 4), S::ways);
  T::begin_totals();

#pragma unroll 1
  for (int round = 0; round < ceil_div(W::tasks, W::warpgroups); ++round) {
    const int task = round * W::warpgroups + over(warp, 4 * S::ways);
    const int first_turn = round * T::steps;
    if (W::tasks % W::warpgroups != 0 && task >= W::tasks) {
#pragma unroll 1
      for (int turn = first_turn; W::streamed && turn < W::turns; ++turn) {
        W::Buffers::acquire(turn);
        W::Buffers::release(turn);
      }
      break;
    }

    const int first_column = over(task, T::plane_tiles) * 64 + modulo(warp, 4) * 16;
    const int tile = modulo(task, T::plane_tiles);
    float sums[S::rows * S::planes][4] = {};
    Words<4> even[T::span];
    Words<4> odd[T::span];
    const auto take_step = [&](int index, const Words<4>(&pixels)[T::span], Words<4>(&next)[T::span],
                               bool last) {
      const int step = index * S::ways + way;
      const SharedOperand weights = W::operand(first_turn + step, step, T::first_plane(tile));
      if constexpr (W::streamed) W::Buffers::acquire(first_turn + step);
      constexpr int products = Y::size * S::rows;
      constexpr int loads = ceil_div(T::span, products);  // after each product
      begin_products();
#pragma unroll
      for (int i = 0; i < products; ++i) {
        const int ky = i / S::rows;
        start_products<S::planes, !S::backward>(sums + i % S::rows * S::planes,
                                                pixels[i % S::rows * Y::stride + ky],
                                                weights.moved_by(Y::tap(ky) * 128), W::plane_stride());
#pragma unroll
        for (int row = i * loads; row < least((i + 1) * loads, T::span); ++row) {
          if (!last && T::reads(row))
            next[row] = T::load_row(block, first_column, 0, least(step + S::ways, T::steps - 1), row);
        }
      }
      commit_products();
      finish_products();
      if constexpr (W::streamed) W::Buffers::template release<S::ways>(first_turn + step);
    };

#pragma unroll
    for (int row = 0; row < T::span; ++row) {
      if (T::reads(row)) even[row] = T::load_row(block, first_column, 0, way, row);
    }
    pin(sums);
    // In step, the warpgroups would both leave the tensor cores idle at the same moments.
    if (own_steps > 2 && round == 0 && warp >= 4) pause(kStagger);
#pragma unroll 1
    for (int index = 0; index + 1 < own_steps; index += 2) {
      take_step(index, even, odd, false);
      take_step(index + 1, odd, even, false);
    }
    if constexpr (own_steps % 2 == 1) take_step(own_steps - 1, even, odd, true);
    pin(sums);
    if constexpr (S::ways == 1) {
      T::finish(block, first_column, tile, sums);
    } else {
      finish_halves<S>(block, way, first_column, tile, sums);
    }
  }
  T::end_totals(block);
}

}  // namespace cudaconv::kernels
