// Sums over the minibatch for each channel, taken while a stage's results are in registers: batch norm's
// statistics, and the gradients of biases. Each block leaves S::totals (1 or 2) rows: both in S::Totals, or
// else the first in S::BiasPartials and the second in S::ScalePartials, if the stage has those.
// Also the grid-stride kernel, in which a block takes one plane of many cases.
#pragma once

#include "cudaconv/cuda/kernels/common/epilogue.cuh"

namespace cudaconv::kernels {

// Of `count` pieces of the minibatch, the one that a kernel takes as its `turn`-th.
template <class S, class B>
CUDACONV_INLINE int in_order(const B& block, int turn, int count) {
  return S::Reversed::number(block) != 0 ? count - 1 - turn : turn;
}

// A block whose epilogue may add to totals. The spots of one call lie in `Planes` planes, one after the
// other.
template <class B, int Planes, int N>
struct Totalling : B {
  mutable float totals[Planes][2][N] = {};
};

// An op that Self defines by `factors(block, spot, values, factors)`. The first total is of the values,
// rounded as they will be stored; the second, of their products with the factors.
template <class Self, class S>
struct Adding : EpilogueOp<Self> {
  template <int M, int N, class B, int Planes>
  CUDACONV_INLINE static void apply(const Totalling<B, Planes, N>& block, const Spot (&at)[M],
                                    float (&values)[M][N]) {
#pragma unroll
    for (int m = 0; m < M; ++m) {
      float first[N];
      float factors[N];
#pragma unroll
      for (int i = 0; i < N; i += 2) {
        float pair[2] = {values[m][i], values[m][i + 1]};
        if constexpr (S::rounding != Element::fp32)
          unpack<S::rounding>(Words<1>{{Pair<S::rounding>::pack(pair[0], pair[1])}}, pair);
        first[i] = pair[0];
        first[i + 1] = pair[1];
      }
      Self::factors(block, at[m], first, factors);
      auto& totals = block.totals[m / (M / Planes)];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (!at[m].valid) continue;
        totals[0][i] += first[i];
        totals[1][i] += first[i] * factors[i];
      }
    }
  }
};

// The second total is of their squares.
template <class S>
struct AddUp : Adding<AddUp<S>, S> {
  template <int N, class B>
  CUDACONV_INLINE static void factors(const B&, const Spot&, const float (&values)[N], float (&factors)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) factors[i] = values[i];
  }
};

// Of a plane's totals as the tensor cores leave them, all but the last step of the sum over the rows. Lane
// bits 4 and 3 then choose among the two totals of a lane's two channels.
CUDACONV_INLINE float halve_over_rows(const float (&totals)[2][2]) {
  const auto halve = [](float low, float high, int bit) {
    const bool upper = (lane_index() & bit) != 0;
    return (upper ? high : low) + from_lane_xor(upper ? low : high, bit);
  };
  return halve(halve(totals[0][0], totals[1][0], 16), halve(totals[0][1], totals[1][1], 16), 8);
}

// Sums each of 16 values over the warp, and leaves sum i with lanes 2i and 2i + 1.
CUDACONV_INLINE float scatter_sums(float (&values)[16]) {
#pragma unroll
  for (int half = 8; half > 0; half /= 2) {
    const bool upper = (lane_index() & 2 * half) != 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i < half)
        values[i] = (upper ? values[i + half] : values[i]) +
                    from_lane_xor(upper ? values[i] : values[i + half], 2 * half);
    }
  }
  return values[0] + from_lane_xor(values[0], 1);
}

// Adds up `parts`, which is [warp][2][Channels] in shared memory, for `count` channels.
template <class S, int Channels, class B>
CUDACONV_INLINE void store_totals(const B& block, const float* parts, int split, int first_channel,
                                  int count) {
  sync_block();
#pragma unroll 1
  for (int i = thread_index(); i < S::totals * Channels; i += B::threads) {
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < B::warps; ++warp) total += parts[warp * 2 * Channels + i];
    const int channel = first_channel + modulo(i, Channels);
    if (modulo(i, Channels) >= count || channel >= S::Shape::channels) continue;
    const int index = split * S::Shape::channels + channel;
    if constexpr (requires { typename S::Totals; })
      S::Totals::template as<float>(block)[index + (split + over(i, Channels)) * S::Shape::channels] = total;
    if constexpr (requires { typename S::BiasPartials; }) {
      if (i < Channels) S::BiasPartials::template as<float>(block)[index] = total;
    }
    if constexpr (requires { typename S::ScalePartials; }) {
      if (i >= Channels) S::ScalePartials::template as<float>(block)[index] = total;
    }
  }
}

// S::splits blocks share each plane, each with a run of its pixels. Neighbouring blocks take neighbouring
// planes, which norms read too.
template <class S, class B>
struct GridStriding : B {
  static constexpr bool grid_stride = true;
  static constexpr int splits = S::splits;

  [[nodiscard]] CUDACONV_INLINE int plane() const { return modulo(this->item, S::Shape::planes); }
  [[nodiscard]] CUDACONV_INLINE int split() const {
    return in_order<S>(*this, over(this->item, S::Shape::planes), splits);
  }
};

template <class S, class B>
CUDACONV_INLINE Totalling<GridStriding<S, B>, 1, 8> begin_grid_stride(const B& block) {
  return {{block}};
}

template <class S, class B>
CUDACONV_INLINE void end_grid_stride(const B& block) {
  if constexpr (S::totals > 0) {
    float* parts = reinterpret_cast<float*>(shared_memory());
    float sums[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) sums[i] = block.totals[0][i / 8][i % 8];
    const float total = scatter_sums(sums);
    if (modulo(lane_index(), 2) == 0) parts[warp_index() * 16 + over(lane_index(), 2)] = total;
    store_totals<S, 8>(block, parts, block.split(), block.plane() * 8, 8);
  }
}

}  // namespace cudaconv::kernels
