// A convolution's weight gradient by mma.sync: for each tap, (filters x pixels) times (pixels x channels).
//
// A "stack" is one column of taps for one plane of channels. A warp keeps the sums of S::stacks stacks and
// S::planes planes of filters in registers. It walks 16 columns of a strip of S::rows rows, as `convolve`
// does, so that each input row serves every tap of a stack. S::ways warps share the pixels, and add up at the
// end. With S::biased, a column of ones sums the gradient for the bias as well.
#pragma once

#include "cudaconv/cuda/kernels/common/fragments.cuh"
#include "cudaconv/cuda/kernels/common/partial_sums.cuh"

namespace cudaconv::kernels {

// The plane of S::In where the channels start that a plane of filters sees.
template <class S>
CUDACONV_INLINE int group_plane(int filter_plane) {
  return S::groups == 1 ? 0 : over(filter_plane * 8, S::filters / S::groups) * (S::channels / S::groups / 8);
}

template <class S>
struct FilterSums {
  using In = typename S::In;
  using G = typename S::Gradient;
  using Y = typename S::Y;
  using X = typename S::X;
  static constexpr int channels = S::channels / S::groups;
  static constexpr int all_stacks = (channels + 7) / 8 * X::size;
  using Order = SumsOrder<1LL * Y::size * X::size * channels * S::filters, channels, S::filters>;
  static constexpr int sets = S::planes / 2;
  static constexpr int walked_width = G::width;
  static constexpr int per_set = S::stacks * Y::size + (S::biased ? 1 : 0);

  int first_plane;  // of filters
  int first_stack;
  float sums[sets * per_set][4] = {};

  // Adds 16 columns of the rows from `top`. Both functions map (plane, y, x) to a Row of their tile.
  template <class GradientPlace, class InputPlace, class F, class H>
  CUDACONV_INLINE void add(int first_column, int top, const char* gradient, F gradient_row, const char* input,
                           H input_row) {
    constexpr int span = (S::rows - 1) * Y::stride + Y::size;
    Words<4> g[S::rows][sets];
    Words<4> x[S::stacks];  // two rows
#pragma unroll
    for (int row = 0; row < span; ++row) {
      if (row % Y::stride == 0 && row / Y::stride < S::rows) {
#pragma unroll
        for (int set = 0; set < sets; ++set) {
          Words<4>& loaded = g[row / Y::stride][set];
          loaded = load_fragment<4, true, GradientPlace>(gradient, [&](int m, int r) {
            const int column = first_column + over(m, 2) * 8 + r;
            return gradient_row(first_plane + set * 2 + modulo(m, 2),
                                top + over(column, G::width) * S::rows + row / Y::stride,
                                modulo(column, G::width));
          });
          if constexpr (S::biased) multiply_add(sums[(set + 1) * per_set - 1], loaded, kOnes, kOnes);
        }
      }
#pragma unroll
      for (int s = 0; s < S::stacks; ++s) {
        // With whole planes to a warp, the tap is known at compile time.
        constexpr bool aligned = S::stacks % X::size == 0;
        const int stack =
            all_stacks % S::stacks == 0 ? first_stack + s : least(first_stack + s, all_stacks - 1);
        const int kx = aligned ? s % X::size : modulo(stack, X::size);
        const int plane = aligned && all_stacks % S::stacks == 0 ? over(first_stack, X::size) + s / X::size
                                                                 : over(stack, X::size);
        if (row % 2 == 0 && (row % Y::stride < Y::size || (row + 1) % Y::stride < Y::size)) {
          x[s] = load_fragment<4, true, InputPlace>(input, [&](int m, int r) {
            const int column = first_column + modulo(m, 2) * 8 + r;
            return input_row(group_plane<S>(first_plane) + plane,
                             Y::input(top + over(column, G::width) * S::rows, row + over(m, 2)),
                             X::input(modulo(column, G::width), kx));
          });
        }
#pragma unroll
        for (int r = 0; r < S::rows; ++r) {
          const int ky = row - r * Y::stride;
          if (ky < 0 || ky >= Y::size) continue;
#pragma unroll
          for (int set = 0; set < sets; ++set) {
            multiply_add(sums[set * per_set + s * Y::size + ky], g[r][set], x[s].at[row % 2 * 2],
                         x[s].at[row % 2 * 2 + 1]);
          }
        }
      }
    }
  }

  // Writes partial sum number `split`. The whole block calls it.
  template <class B>
  CUDACONV_INLINE void finish(const B& block, int scratch, bool active, long long split) {
    float* partials = S::Partials::template as<float>(block) + split * Order::size;
    reduce_over_warps<S::ways>(scratch, active, sums, [&](int fragment, const float (&total)[4]) {
      const int plane = first_plane + over(fragment, per_set) * 2;
      const int index = modulo(fragment, per_set);
      if constexpr (S::biased) {
        if (index == per_set - 1) {
          float* to = S::BiasPartials::template as<float>(block) + split * S::filters;
          const int filter = plane * 8 + over(lane_index(), 4);
          if (first_stack != 0 || modulo(lane_index(), 4) != 0) return;
          if (filter < S::filters) to[filter] = total[0];
          if (filter + 8 < S::filters) to[filter + 8] = total[2];
          return;
        }
      }
      const int stack = first_stack + over(index, Y::size);
      const int tap = modulo(index, Y::size) * X::size + modulo(stack, X::size);
      float* to = partials + Order::matrix(tap, over(stack, X::size), plane) +
                  Order::row(modulo(lane_index(), 4) * 2) + over(lane_index(), 4);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if ((all_stacks % S::stacks == 0 || stack < all_stacks) &&
            (Order::filter_planes % S::planes == 0 || plane + i / 2 < Order::filter_planes))
          to[i / 2 * 64 + Order::row(i % 2)] = total[i];
      }
    });
  }
};

// As a stage of a chain, with a partial sum for each case. That pays where the weights are fewer than the
// activations, which then never leave the chip.
template <class S, class B>
CUDACONV_INLINE void weight_gradient_of_case(const B& block) {
  using In = typename S::In;
  using G = typename S::Gradient;
  constexpr int stack_tiles = ceil_div(FilterSums<S>::all_stacks, S::stacks);
  constexpr int column_sets = ceil_div(ceil_div(G::height, S::rows) * G::width, 16);
  const int tile = over(warp_index(), S::ways);
  const bool active = tile < stack_tiles * ceil_div(G::planes, S::planes);
  FilterSums<S> sums{over(tile, stack_tiles) * S::planes, modulo(tile, stack_tiles) * S::stacks};
#pragma unroll 1
  for (int set = modulo(warp_index(), S::ways); active && set < column_sets; set += S::ways) {
    sums.template add<G, In>(
        set * 16, 0, G::of_case(block, block.item),
        [](int plane, int y, int x) {
          constexpr bool whole = column_sets * 16 * S::rows == G::pixels && G::height % S::rows == 0;
          return Row{G::unit(plane, y * G::width + x),
                     (whole || y < G::height) && (G::planes % S::planes == 0 || plane < G::planes)};
        },
        In::of_case(block, block.item),
        [](int plane, int y, int x) {
          return Row{In::unit(plane, y * In::width + x), inside(y, In::height) && inside(x, In::width)};
        });
  }
  sums.finish(block, S::scratch, active, block.item);
}

}  // namespace cudaconv::kernels
