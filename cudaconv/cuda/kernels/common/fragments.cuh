// Loading tensor-core operands from either memory.
//
// Packed weights are bf16 matrices of 8 channels (rows) by 8 filters, laid out as
// [position][tap][channel plane][filter plane], with both counts of planes made even by zeros. A spatial
// convolution takes a column of taps at a time, so it has [column][channel plane][filter plane][row].
// One copy can serve both directions: the forward pass loads it transposed. Weights that are streamed have a
// second copy for the backward pass, with the filter planes before the channel planes.
#pragma once

#include "cudaconv/cuda/kernels/common/tile.cuh"

namespace cudaconv::kernels {

// One row of an 8x8 matrix: 16 bytes at `offset`, or zeros.
struct Row {
  int offset;
  bool valid = true;
};

// The zeros are read from the banks that the row would have used, which no other row uses.
CUDACONV_INLINE int or_zeros(int offset, bool valid) { return valid ? offset : offset & (kZeroBytes - 16); }

// Loads N matrices, as load_matrices does, with row r of matrix m at row_of(m, r). `base` is where the
// offsets start in global memory; in shared memory they start at Place::offset.
template <int N, bool Transposed, class Place, class F>
CUDACONV_INLINE Words<N> load_fragment(const char* base, F row_of) {
  const int lane = lane_index();
  if constexpr (Place::shared) {
    const Row row = row_of(modulo(over(lane, 8), N), modulo(lane, 8));
    return load_matrices<N, Transposed>(or_zeros(Place::offset + row.offset, row.valid));
  } else {
    Words<N> matrices;
#pragma unroll
    for (int m = 0; m < N; ++m) {
      const Row row = row_of(m, over(lane, 4));
      matrices.at[m] =
          row.valid ? *reinterpret_cast<const Word*>(base + row.offset + modulo(lane, 4) * 4) : 0U;
    }
    if constexpr (Transposed) {
#pragma unroll
      for (Word& matrix : matrices.at) matrix = transpose_matrix(matrix);
    }
    return matrices;
  }
}

template <int Channels, int Filters, int Rows, bool ByFilters>
struct Packing {
  static constexpr int channel_planes = (Channels + 15) / 16 * 2;
  static constexpr int filter_planes = (Filters + 15) / 16 * 2;
  static constexpr int tap_bytes = channel_planes * filter_planes * Rows * 128;  // or a column's

  CUDACONV_INLINE static int matrix(int channel_plane, int filter_plane) {
    return (ByFilters ? filter_plane * channel_planes + channel_plane
                      : channel_plane * filter_planes + filter_plane) *
           Rows * 128;
  }
};

// Where a filter's own channels start among the `Channels` of its merged group.
template <class S, int Channels>
CUDACONV_INLINE int first_own_channel(int filter) {
  return modulo(over(filter, S::own_filters), Channels / S::own_channels) * S::own_channels;
}

// A convolution as a product: it reduces `pairs` pairs of planes of S::In for each plane of S::Shape.
// Forward those are channels and filters; with S::backward, the other way round.
template <class S, int Rows = 1>
struct Product {
  using Packed = Packing<S::channels / S::groups, S::filters, Rows, S::by_filters>;
  using Weights = typename S::Weights;
  static constexpr int taps = S::Y::size * S::X::size;
  static constexpr int pairs = ((S::backward ? S::filters : S::channels) / S::groups + 15) / 16;
  static constexpr int planes_per_group = ((S::backward ? S::channels : S::filters) / S::groups + 7) / 8;

  CUDACONV_INLINE static int group_of(int plane) {
    return S::groups == 1 ? 0 : over(plane, planes_per_group);
  }

  // The plane of S::In that is half `half` of pair `pair`.
  CUDACONV_INLINE static int input_plane(int group, int pair, int half) {
    return (group * pairs + pair) * 2 + half;
  }

  CUDACONV_INLINE static bool exists(int input_plane) {
    return S::In::planes % 2 == 0 || input_plane < S::In::planes;
  }

  // Where, within a tap, the weights between output `plane` and that half of the pair lie.
  CUDACONV_INLINE static int matrix(int group, int plane, int pair, int half) {
    return S::backward ? Packed::matrix(plane - group * planes_per_group, input_plane(group, pair, half))
                       : Packed::matrix(pair * 2 + half, plane);
  }

  // Starts loading the second operands of N products, with half h of operand n at offset_of(n, h).
  // From global memory they arrive untransposed: `ready` finishes them, as late as possible.
  template <int N, class F>
  CUDACONV_INLINE static void load(const char* base, Word (&operands)[N][2], F offset_of, bool valid = true) {
    constexpr bool transposed = !S::backward && Weights::shared;
#pragma unroll
    for (int n = 0; n + 1 < N; n += 2) {
      const Words<4> two = load_fragment<4, transposed, Weights>(
          base, [&](int m, int r) { return Row{offset_of(n + over(m, 2), modulo(m, 2)) + r * 16, valid}; });
#pragma unroll
      for (int m = 0; m < 4; ++m) operands[n + m / 2][m % 2] = two.at[m];
    }
    if constexpr (N % 2 == 1) {
      const Words<2> one = load_fragment<2, transposed, Weights>(
          base, [&](int m, int r) { return Row{offset_of(N - 1, m) + r * 16, valid}; });
      operands[N - 1][0] = one.at[0];
      operands[N - 1][1] = one.at[1];
    }
  }

  CUDACONV_INLINE static Word ready(Word operand) {
    if constexpr (!S::backward && !Weights::shared) return transpose_matrix(operand);
    return operand;
  }

  // Output plane `first + n` of N, or the last if there is none such; its sums are then thrown away.
  template <int N>
  CUDACONV_INLINE static int plane_at(int first, int n) {
    return S::Shape::planes % N == 0 ? first + n : least(first + n, S::Shape::planes - 1);
  }
};

// Starts the products with planes `First` to `Planes`, in as few and as even parts as `Widest` allows.
template <int Planes, bool Transposed, int Widest = 8, int First = 0>
CUDACONV_INLINE void start_products(float (*sums)[4], const Words<4>& a, const SharedOperand& b,
                                    int plane_stride) {
  constexpr int part = ceil_div(Planes - First, ceil_div(Planes - First, Widest));
  start_product<part, Transposed>(sums + First, a, b.moved_by(First * plane_stride));
  if constexpr (First + part < Planes)
    start_products<Planes, Transposed, Widest, First + part>(sums, a, b, plane_stride);
}

// Stores those of `filter`, which is even, and the next that exist.
template <int Filters>
CUDACONV_INLINE void store_filter_pair(float* row, int filter, const float* pair) {
  if constexpr (Filters % 2 == 0) {
    if (filter < Filters) store_floats<2>(row + filter, pair);
  } else {
    if (filter < Filters) row[filter] = pair[0];
    if (filter + 1 < Filters) row[filter + 1] = pair[1];
  }
}

// Takes pair_of(n), a lane's two sums in each of four planes of 8 rows, and regroups them for whole lines of
// memory: eight neighbouring lanes get one row's 32 filters, of an even row in [0] and the next in [1].
struct Lines {
  float at[2][4];

  template <class F>
  CUDACONV_INLINE explicit Lines(F pair_of) {
    const auto trade = [](float low, float high, int bit, float& first, float& second) {
      const bool upper = (lane_index() & bit) != 0;
      const float taken = from_lane_xor(upper ? low : high, bit);
      first = upper ? taken : low;
      second = upper ? high : taken;
    };
    float halves[2][4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      trade(pair_of(i / 2 * 2)[i % 2], pair_of(i / 2 * 2 + 1)[i % 2], 1, halves[i / 2][i % 2],
            halves[i / 2][i % 2 + 2]);
#pragma unroll
    for (int i = 0; i < 4; ++i) trade(halves[0][i], halves[1][i], 4, at[0][i], at[1][i]);
  }

  CUDACONV_INLINE static int row(int which) { return over(lane_index(), 8) * 2 + which; }
  CUDACONV_INLINE static int filter() {
    return (lane_index() & 4) * 4 + (lane_index() & 1) * 8 + (lane_index() & 2) * 2;
  }
};

// Stores pair_of(n) for `Planes` planes of filters, in the first `rows` of the 8 rows at `to`.
template <int Filters, int Planes, class F>
CUDACONV_INLINE void store_rows(float* to, int rows, int first_plane, F pair_of) {
  // Narrow rows fill their lines within moments anyway, and the shorter code serves them better.
  constexpr int in_lines = Filters % 4 == 0 && Filters >= 128 ? Planes / 4 * 4 : 0;
#pragma unroll
  for (int n = 0; n < in_lines; n += 4) {
    const Lines lines([&](int plane) { return pair_of(n + plane); });
    const int filter = (first_plane + n) * 8 + Lines::filter();
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      if (Lines::row(which) < rows && filter < Filters)
        store_floats<4>(to + Lines::row(which) * Filters + filter, lines.at[which]);
    }
  }
  const int row = over(lane_index(), 4);
#pragma unroll
  for (int n = in_lines; n < Planes; ++n) {
    if (row < rows)
      store_filter_pair<Filters>(to + row * Filters, (first_plane + n) * 8 + modulo(lane_index(), 4) * 2,
                                 pair_of(n));
  }
}

// Adds up the N fragments of each of `Ways` warps that lie `Spacing` apart, in a fixed order, and calls
// finish(fragment, sums) once for each. The whole block calls it. It needs 512 N bytes a warp at `scratch`.
template <int Ways, int Spacing = 1, int N, class F>
CUDACONV_INLINE void reduce_over_warps(int scratch, bool active, float (&fragments)[N][4], F finish) {
  if constexpr (Ways == 1) {
#pragma unroll
    for (int n = 0; n < N; ++n) {
      if (active) finish(n, fragments[n]);
    }
  } else {
    const auto place = [&](int warp, int n) {
      return shared_memory() + scratch + ((warp * N + n) * 32 + lane_index()) * 16;
    };
#pragma unroll
    for (int n = 0; n < N; ++n) {
      if (active) store_floats<4>(place(warp_index(), n), fragments[n]);
    }
    sync_block();
    if (!active) return;
    const int way = modulo(over(warp_index(), Spacing), Ways);
#pragma unroll 2
    for (int n = way; n < N; n += Ways) {
      float sums[4] = {};
#pragma unroll
      for (int other = 0; other < Ways; ++other) {
        float part[4];
        load_floats<4>(place(warp_index() + (other - way) * Spacing, n), part);
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[i] += part[i];
      }
      finish(n, sums);
    }
  }
}

// The same, but a warp is given its whole share: fragment way + k * Ways, or else the last, in share[k].
template <int Ways, int N>
CUDACONV_INLINE void share_over_warps(bool active, const float (&fragments)[N][4],
                                      float (&share)[ceil_div(N, Ways)][4]) {
  const auto place = [&](int warp, int n) {
    return shared_memory() + ((warp * N + n) * 32 + lane_index()) * 16;
  };
  const int way = modulo(warp_index(), Ways);
  if constexpr (Ways > 1) {
#pragma unroll
    for (int n = 0; n < N; ++n) {
      if (active) store_floats<4>(place(warp_index(), n), fragments[n]);
    }
    sync_block();
  }
  if (!active) return;
#pragma unroll
  for (int k = 0; k < ceil_div(N, Ways); ++k) {
#pragma unroll
    for (int other = 0; other < Ways; ++other) {
      float part[4] = {fragments[k][0], fragments[k][1], fragments[k][2], fragments[k][3]};
      if constexpr (Ways > 1)
        load_floats<4>(
            place(warp_index() - way + other, N % Ways == 0 ? way + k * Ways : least(way + k * Ways, N - 1)),
            part);
#pragma unroll
      for (int i = 0; i < 4; ++i) share[k][i] = other == 0 ? part[i] : share[k][i] + part[i];
    }
  }
}

}  // namespace cudaconv::kernels
