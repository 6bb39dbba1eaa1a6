// Convolution of one image by mma.sync, each warp on its own; strips.cuh has the picture.
// Needs:    bf16 input; with groups, multiples of 16 channels and filters in each.
// Promises: any size, stride and padding; no im2col and no padded copy; the same bits on every run.
#pragma once

#include "cudaconv/cuda/kernels/convolution/strips.cuh"

namespace cudaconv::kernels {

// Weights that find no room in shared memory pass through S::depth buffers at S::ring, S::ring_steps steps at
// a turn. Each round of tasks has all of them again. A step there is [half][plane][row of taps].
template <class S, class B>
struct StreamedWeights {
  using T = Strips<S>;
  using P = typename T::P;
  static constexpr int plane_bytes = T::Y::size * 128;
  static constexpr int half_bytes = ceil_div(S::Shape::planes, 2) * 2 * plane_bytes;
  static constexpr int steps = most(S::ring_steps, 1);
  static constexpr int turns = ceil_div(T::steps, steps);  // of a round
  static constexpr int tasks = ceil_div(T::columns, 16) * T::plane_tiles;
  using StepRuns = Runs<2 * steps, half_bytes / 16>;
  static constexpr int rounds = StepRuns::rounds;

  const B& block;

  CUDACONV_INLINE static int buffer(int turn) {
    return S::ring + modulo(turn, S::depth) * 2 * steps * half_bytes;
  }
  CUDACONV_INLINE static bool has_turn(int turn) { return turn < turns * ceil_div(tasks, B::warps); }

  template <class Copy>
  CUDACONV_INLINE void for_each_vector(int turn, Copy copy) const {
    const auto weight = [&](int run, int index) {
      const int step = modulo(turn, turns) * steps + over(run, 2);
      const int from = T::tap_column(step) * P::Packed::tap_bytes + modulo(index * 16, plane_bytes) +
                       P::matrix(0, over(index * 16, plane_bytes), T::pair_of(step), modulo(run, 2));
      return Copied{buffer(turn) + run * half_bytes + index * 16, S::Weights::base(block) + from,
                    T::steps % steps == 0 || step < T::steps};
    };
    StepRuns::visit(0, weight, copy);
  }
};

// The loop over the steps stays rolled, since a chain that outgrows the instruction cache is slow.
template <class S, class B>
CUDACONV_INLINE void convolve(const B& block) {
  using T = Strips<S>;
  using P = typename T::P;
  using Y = typename T::Y;
  using W = StreamedWeights<S, B>;
  constexpr int planes = S::planes;
  constexpr bool streamed = S::depth > 0;
  constexpr bool shared = streamed || S::Weights::shared;
  using Place = typename Choice<streamed, InShared<0>, typename S::Weights>::Type;
  T::begin_totals();
  const W weights{block};
  CopiedTurns<W, S::depth> ring;
  if constexpr (streamed) ring.open(weights);

  // A warp without a task still copies its share.
  constexpr int end = streamed ? ceil_div(W::tasks, B::warps) * B::warps : W::tasks;
#pragma unroll 1
  for (int task = warp_index(); task < end; task += B::warps) {
    const bool active = end == W::tasks || task < W::tasks;
    const int first_column = over(task, T::plane_tiles) * 16;
    const int tile = modulo(task, T::plane_tiles);
    const int group = P::group_of(T::first_plane(tile));
    const auto turn_of = [&](int step) { return over(task, B::warps) * W::turns + over(step, W::steps); };
    float sums[S::rows * planes][4] = {};
    Word loaded[Y::size][planes][2];
    const auto load_taps = [&](int step) {
#pragma unroll
      for (int ky = 0; ky < Y::size; ++ky) {
        P::template load<Place>(S::Weights::base(block), loaded[ky], [&](int n, int half) {
          const int plane = T::first_plane(tile) + n;
          if constexpr (streamed) {
            return W::buffer(turn_of(step)) + (modulo(step, W::steps) * 2 + half) * W::half_bytes +
                   plane * W::plane_bytes + Y::tap(ky) * 128;
          } else {
            return T::tap_column(step) * P::Packed::tap_bytes + Y::tap(ky) * 128 +
                   P::matrix(group, plane, T::pair_of(step), half);
          }
        });
      }
    };
    // Global memory is far away, so its weights are asked for a step early.
    if constexpr (!shared) load_taps(0);

#pragma unroll 1
    for (int step = 0; step < T::steps; ++step) {
      if constexpr (streamed) {
        if (modulo(step, W::steps) == 0) ring.acquire(weights, turn_of(step));
      }
      if (!active) continue;
      if constexpr (shared) load_taps(step);
      Word taps[Y::size][planes][2];
#pragma unroll
      for (int i = 0; i < Y::size * planes * 2; ++i) {
        taps[i / 2 / planes][i / 2 % planes][i % 2] =
            P::template ready<Place>(loaded[i / 2 / planes][i / 2 % planes][i % 2]);
      }
      if (!shared && step + 1 < T::steps) load_taps(step + 1);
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
    }
    if (active) T::finish(block, first_column, tile, sums);
  }
  T::end_totals(block);
}

}  // namespace cudaconv::kernels
