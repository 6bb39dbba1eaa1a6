// A convolution's weight gradient by wgmma: for each row of taps, (stacks x pixels) times (pixels x filters).
// filter_sums.cuh explains the stacks. A warpgroup of four warps keeps the sums of S::stacks stacks, a
// multiple of eight, and of S::planes planes of filters. The input goes through registers, and the tensor
// cores read the gradient from shared memory, eight neighbouring pixels at a time. Needs: one group; strips
// that fill the band; and finite values in the 7 vectors after each plane of the gradient, as those are
// multiplied by zeros.
#pragma once

#include "cudaconv/cuda/kernels/common/fragments.cuh"
#include "cudaconv/cuda/kernels/common/partial_sums.cuh"

namespace cudaconv::kernels {

template <class S>
struct WarpgroupSums {
  using G = typename S::Gradient;
  using Y = typename S::Y;
  using X = typename S::X;
  static constexpr int all_stacks = (S::channels + 7) / 8 * X::size;
  static constexpr int pairs = S::stacks / 8;  // of stacks, in each warp
  static constexpr int fragments = pairs * Y::size * S::planes;
  // Only in strips of one row do eight pixels run on from one strip to the next.
  static constexpr int walked_width = S::rows == 1 ? G::width : ceil_div(G::width, 8) * 8;
  static constexpr int columns = S::band / S::rows * walked_width;

  int first_plane;  // of filters
  int first_stack;
  float sums[fragments][4] = {};
  float bias[1][4] = {};  // of two planes in each warp, each in two parts

  [[nodiscard]] CUDACONV_INLINE int stack_of(int pair, int half) const {
    return first_stack + (pair * 4 + modulo(warp_index(), 4)) * 2 + half;
  }
  [[nodiscard]] CUDACONV_INLINE bool sums_bias() const {
    return S::biased && first_stack == 0 && modulo(uniform(warp_index()), 4) * 2 < S::planes;
  }

  // As FilterSums::add.
  template <class Shared, class, class F, class H>
  CUDACONV_INLINE void add(int first_column, int top, const char*, F gradient_row, const char*, H input_row) {
    constexpr int span = (S::rows - 1) * Y::stride + Y::size;
    const auto y_of = [&](int column) { return top + over(column, walked_width) * S::rows; };
    const auto x_of = [](int column) { return modulo(column, walked_width); };
    const auto exists = [&](int column) {
      return (columns % 16 == 0 || column < columns) && (walked_width == G::width || x_of(column) < G::width);
    };

    Words<4> x[pairs][span];
#pragma unroll
    for (int i = 0; i < pairs * span; ++i) {
      if (i % span % Y::stride >= Y::size) continue;
      x[i / span][i % span] = load_fragment<4, true, Shared>(nullptr, [&](int m, int r) {
        const int column = first_column + over(m, 2) * 8 + r;
        const int stack = least(stack_of(i / span, modulo(m, 2)), all_stacks - 1);
        const Row row = input_row(over(stack, X::size), Y::input(y_of(column), i % span),
                                  X::input(x_of(column), modulo(stack, X::size)));
        return Row{row.offset, row.valid && exists(column)};
      });
    }

    const auto offset_of = [&](int column) {
      return gradient_row(first_plane, y_of(column), x_of(column)).offset;
    };
    const int second = columns % 16 == 0 || first_column + 8 < columns ? first_column + 8 : first_column;
    const SharedOperand g{offset_of(first_column), offset_of(second) - offset_of(first_column),
                          S::band * G::width * 16};
    pin(sums);
    begin_products();
#pragma unroll
    for (int r = 0; r < S::rows; ++r) {
#pragma unroll
      for (int i = 0; i < pairs * Y::size; ++i) {
        start_product<S::planes, true>(sums + i * S::planes, x[i / Y::size][r * Y::stride + i % Y::size],
                                       g.moved_by(r * G::width * 16));
      }
    }
    commit_products();

    const bool with_bias = sums_bias();
#pragma unroll
    for (int row = 0; with_bias && row < S::rows; ++row) {
      const Words<4> values = load_fragment<4, true, Shared>(nullptr, [&](int m, int r) {
        const int column = first_column + over(m, 2) * 8 + r;
        const int plane = least(modulo(warp_index(), 4) * 2 + modulo(m, 2), S::planes - 1);
        return Row{gradient_row(first_plane + plane, y_of(column) + row, x_of(column)).offset,
                   exists(column)};
      });
#pragma unroll
      for (int m = 0; m < 4; ++m) bias[0][m] += low_half(values.at[m]) + high_half(values.at[m]);
    }
    finish_products();
    pin(sums);
  }

  template <class B>
  CUDACONV_INLINE void finish(const B& block, int scratch, bool active, long long split) {
    using Order = SumsOrder<1LL * Y::size * X::size * S::channels * S::filters, S::channels, S::filters>;
    float* own = S::Partials::template as<float>(block) + split * Order::size +
                 Order::row(over(lane_index(), 4)) + modulo(lane_index(), 4) * 2;
    reduce_over_warps<S::ways, 4>(scratch, active, sums, [&](int fragment, const float (&total)[4]) {
      const int plane = first_plane + modulo(fragment, S::planes);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int stack = stack_of(over(fragment, S::planes * Y::size), half);
        const int tap = modulo(over(fragment, S::planes), Y::size) * X::size + modulo(stack, X::size);
        const bool exists = stack < all_stacks && (G::planes % S::planes == 0 || plane < G::planes);
        store_if(exists, own + Order::matrix(tap, over(stack, X::size), plane),
                 Words<2>{{as_word(total[2 * half]), as_word(total[2 * half + 1])}});
      }
    });
    if constexpr (S::biased) {
      reduce_over_warps<S::ways, 4>(
          scratch + B::warps * fragments * 512, active, bias, [&](int, const float (&total)[4]) {
            float* to = S::BiasPartials::template as<float>(block) + split * S::filters;
#pragma unroll
            for (int half = 0; half < 2; ++half) {
              const int plane = modulo(warp_index(), 4) * 2 + half;
              const int filter = (first_plane + plane) * 8 + over(lane_index(), 4);
              float sum = total[half] + total[half + 2];
              sum += from_lane_xor(sum, 1);
              sum += from_lane_xor(sum, 2);
              if (first_stack == 0 && plane < S::planes && filter < S::filters &&
                  modulo(lane_index(), 4) == 0)
                to[filter] = sum;
            }
          });
    }
  }
};

}  // namespace cudaconv::kernels
