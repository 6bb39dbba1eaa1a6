// The main loop that the tiled kernels share. Operands pass through S::depth buffers in shared memory, a turn
// at a time. With S::warpgroups, producer warps fill those by bulk copies and wgmma multiplies; otherwise all
// warps copy, and multiply by mma.sync.
//
// `Loads` has `turns`, and for_each_piece<Step>(turn, first, copy), which calls copy(to, from, bytes) for
// every Step-th piece of a turn. It also has what CopiedTurns asks for.
#pragma once

#include "cudaconv/cuda/kernels/common/fetch.cuh"
#include "cudaconv/cuda/kernels/common/fragments.cuh"

namespace cudaconv::kernels {

// Pieces of one size at even distances, which cost a producer only a few instructions each.
struct Pieces {
  int count;
  int to;
  int to_stride;
  const char* from;
  long long from_stride;
  int bytes;

  template <int Step, class Copy>
  CUDACONV_INLINE void copy_share(int first, Copy copy) const {
    int own_to = to + first * to_stride;
    const char* own_from = from + first * from_stride;
#pragma unroll 1
    for (int piece = first; piece < count; piece += Step) {
      copy(own_to, own_from, bytes);
      own_to += Step * to_stride;
      own_from += Step * from_stride;
    }
  }
};

CUDACONV_INLINE int producer_index() { return uniform(warp_index()) - kThreads / 32; }

template <class S, class Loads>
struct Pipeline {
  using Buffers = Ring<0, S::depth>;

  const Loads& loads;
  CopiedTurns<Loads, S::depth> copies = {};

  // As the `producer`-th of `Producers` warps.
  template <int Producers>
  CUDACONV_INLINE void produce(int producer) const {
    if (!is_elected()) return;
#pragma unroll 1
    for (int turn = 0; turn < loads.turns; ++turn) {
      const int barrier = Buffers::reclaim(turn);
      int announced = 0;
      loads.template for_each_piece<Producers>(turn, producer, [&](int to, const char* from, int bytes) {
        copy_bulk(to, from, bytes, barrier);
        announced += bytes;
      });
      arrive_announcing(barrier, announced);
    }
  }

  CUDACONV_INLINE void open() {
    if constexpr (S::warpgroups) {
      Buffers::open();
      // In step, the warpgroups would both leave the tensor cores idle at the same moments.
      if (S::stagger > 0 && loads.turns > 0 && uniform(warp_index()) >= 4) {
        Buffers::acquire(0);
        pause(S::stagger);
      }
    } else {
      copies.open(loads);
    }
  }

  CUDACONV_INLINE void acquire(int turn) {
    if constexpr (S::warpgroups) {
      Buffers::acquire(turn);
    } else {
      copies.acquire(loads, turn);
    }
  }

  CUDACONV_INLINE void release(int turn) const {
    if constexpr (S::warpgroups) {
      finish_products();
      Buffers::release(turn);
    }
  }

  // Adds the products of each of a warp's S::strips operands, at `rows`, with S::planes planes at `buffer`.
  // A warpgroup returns while its last products still run, so the next step's loads run beside them.
  template <bool TransposedRows, bool Transposed>
  CUDACONV_INLINE static void multiply(float (*sums)[4], const int (&rows)[S::strips], int buffer, int offset,
                                       int k_stride, int n_stride) {
    Words<4> a[S::strips];
    if constexpr (S::warpgroups) {
      const SharedOperand b = SharedOperand{buffer, k_stride, n_stride}.moved_by(offset);
      // Starting them one by one keeps fewer operands in registers.
      constexpr int together = S::singly ? 1 : S::strips;
#pragma unroll
      for (int first = 0; first < S::strips; first += together) {
#pragma unroll
        for (int strip = first; strip < first + together; ++strip)
          a[strip] = load_matrices<4, TransposedRows>(rows[strip]);
        begin_products();
#pragma unroll
        for (int strip = first; strip < first + together; ++strip)
          start_products<S::planes, Transposed, 16>(sums + strip * S::planes, a[strip], b, n_stride);
        commit_products();
        finish_products<S::singly ? most(S::strips - 1, 1) : 1>();
      }
    } else {
#pragma unroll
      for (int strip = 0; strip < S::strips; ++strip)
        a[strip] = load_matrices<4, TransposedRows>(rows[strip]);
      const int row =
          buffer + offset + modulo(over(lane_index(), 8), 2) * k_stride + modulo(lane_index(), 8) * 16;
#pragma unroll
      for (int n = 0; n < S::planes; n += 2) {
        const int plane = n + 1 < S::planes ? n + over(lane_index(), 16) : n;
        const Words<4> b = load_matrices<4, Transposed>(row + plane * n_stride);
#pragma unroll
        for (int strip = 0; strip < S::strips; ++strip) {
          multiply_add(sums[strip * S::planes + n], a[strip], b.at[0], b.at[1]);
          if (n + 1 < S::planes) multiply_add(sums[strip * S::planes + n + 1], a[strip], b.at[2], b.at[3]);
        }
      }
    }
  }
};

}  // namespace cudaconv::kernels
