// A convolution's weight gradient on tensor cores: for each tap, (filters x pixels) times (pixels x channels).
//
// A "stack" is one column of taps for one plane of channels. A warp keeps the sums of S::stacks stacks and
// 16 S::filter_sets filters in registers. It walks 16 columns of a strip of S::rows rows, as `convolve` does,
// so that each input row serves every tap of a stack. S::ways warps share the pixels, and add up at the end.
// With S::biased, a column of ones sums the gradient for the bias as well.
#pragma once

#include "cudaconv/cuda/kernels/fragments.cuh"

namespace cudaconv::kernels {

template <class S>
struct FilterSums {
  using In = typename S::In;
  using G = typename S::Gradient;
  using Y = typename S::Y;
  using X = typename S::X;
  static constexpr int channels = S::channels / S::groups;
  static constexpr int all_stacks = (channels + 7) / 8 * X::size;
  static constexpr int per_set = S::stacks * Y::size + (S::biased ? 1 : 0);

  int first_plane;  // of filters
  int first_stack;
  float sums[S::filter_sets * per_set][4] = {};

  // The plane of S::In where this warp's group of channels starts.
  [[nodiscard]] CUDACONV_INLINE int group_plane() const {
    return S::groups == 1 ? 0 : over(first_plane * 8, S::filters / S::groups) * (channels / 8);
  }

  // Adds 16 columns of the rows from `top`. Both functions map (plane, y, x) to a Row of their tile.
  template <class GradientPlace, class InputPlace, class F, class H>
  CUDACONV_INLINE void add(int first_column, int top, const char* gradient, F gradient_row, const char* input,
                           H input_row) {
    Words<4> g[S::rows][S::filter_sets];
#pragma unroll
    for (int row = 0; row < (S::rows - 1) * Y::stride + Y::size; ++row) {
      if (row % Y::stride == 0 && row / Y::stride < S::rows) {
#pragma unroll
        for (int set = 0; set < S::filter_sets; ++set) {
          Words<4>& loaded = g[row / Y::stride][set];
          loaded = load_fragment<4, true, GradientPlace>(gradient, [&](int m, int r) {
            const int column = first_column + over(m, 2) * 8 + r;
            return gradient_row(first_plane + set * 2 + modulo(m, 2),
                                top + over(column, G::width) * S::rows + row / Y::stride, modulo(column, G::width));
          });
          if constexpr (S::biased) multiply_add(sums[(set + 1) * per_set - 1], loaded, kOnes, kOnes);
        }
      }
      if (row % Y::stride >= Y::size) continue;
#pragma unroll
      for (int s = 0; s < S::stacks; ++s) {
        // With whole planes to a warp, the tap is known at compile time.
        constexpr bool aligned = S::stacks % X::size == 0;
        const int stack = all_stacks % S::stacks == 0 ? first_stack + s : least(first_stack + s, all_stacks - 1);
        const int kx = aligned ? s % X::size : modulo(stack, X::size);
        const int plane = aligned && all_stacks % S::stacks == 0 ? over(first_stack, X::size) + s / X::size
                                                                 : over(stack, X::size);
        const Words<2> x = load_fragment<2, true, InputPlace>(input, [&](int m, int r) {
          const int column = first_column + m * 8 + r;
          return input_row(group_plane() + plane, Y::input(top + over(column, G::width) * S::rows, row),
                           X::input(modulo(column, G::width), kx));
        });
#pragma unroll
        for (int r = 0; r < S::rows; ++r) {
          const int ky = row - r * Y::stride;
          if (ky < 0 || ky >= Y::size) continue;
#pragma unroll
          for (int set = 0; set < S::filter_sets; ++set) {
            multiply_add(sums[set * per_set + s * Y::size + ky], g[r][set], x.at[0], x.at[1]);
          }
        }
      }
    }
  }

  // Writes partial sum number `split`. The whole block calls it.
  template <class B>
  CUDACONV_INLINE void finish(const B& block, int scratch, bool active, long long split) {
    constexpr int size = Y::size * X::size * channels * S::filters;
    reduce_over_warps<S::ways>(scratch, active, sums, [&](int fragment, const float(&total)[4]) {
      const int filter = (first_plane + over(fragment, per_set) * 2) * 8 + over(lane_index(), 4);
      const int index = modulo(fragment, per_set);
      if constexpr (S::biased) {
        if (index == per_set - 1) {
          float* to = S::BiasPartials::template as<float>(block) + split * S::filters;
          if (first_stack != 0 || modulo(lane_index(), 4) != 0) return;
          if (filter < S::filters) to[filter] = total[0];
          if (filter + 8 < S::filters) to[filter + 8] = total[2];
          return;
        }
      }
      const int stack = first_stack + over(index, Y::size);
      const int tap = modulo(index, Y::size) * X::size + modulo(stack, X::size);
      const int channel = over(stack, X::size) * 8 + modulo(lane_index(), 4) * 2;
      float* to = S::Partials::template as<float>(block) + split * size + (tap * channels + channel) * S::filters + filter;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (channel + i % 2 < channels && filter + i / 2 * 8 < S::filters) to[i % 2 * S::filters + i / 2 * 8] = total[i];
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
  const bool active = tile < stack_tiles * ceil_div(G::planes, 2 * S::filter_sets);
  FilterSums<S> sums{over(tile, stack_tiles) * 2 * S::filter_sets, modulo(tile, stack_tiles) * S::stacks};
#pragma unroll 1
  for (int set = modulo(warp_index(), S::ways); active && set < column_sets; set += S::ways) {
    sums.template add<G, In>(
        set * 16, 0, G::of_case(block, block.item),
        [](int plane, int y, int x) { return Row{G::unit(plane, y * G::width + x), y < G::height && plane < G::planes}; },
        In::of_case(block, block.item),
        [](int plane, int y, int x) {
          return Row{In::unit(plane, y * In::width + x), inside(y, In::height) && inside(x, In::width)};
        });
  }
  sums.finish(block, S::scratch, active, block.item);
}

// As a job over the minibatch. A block takes S::filter_tiles x S::stack_tiles warps' worth of the weights and
// one of S::splits shares of the bands, where a band is S::band rows of one image. It streams just the planes
// that it needs through S::depth buffers of S::bands_per_round bands.
template <class S, class B>
CUDACONV_INLINE void weight_gradient(const B& block, int job_block) {
  using In = typename S::In;
  using G = typename S::Gradient;
  using Y = typename S::Y;
  using Shared = Array<Memory::shared, 0>;
  constexpr int block_stacks = S::stack_tiles * S::stacks;
  constexpr int gradient_planes = S::filter_tiles * S::filter_sets * 2;
  constexpr int stack_blocks = ceil_div(FilterSums<S>::all_stacks, block_stacks);
  constexpr int weight_blocks = stack_blocks * ceil_div(G::planes, gradient_planes);
  constexpr int bands_per_case = ceil_div(G::height, S::band);
  constexpr int input_rows = S::input_rows;
  constexpr int gradient_cells = gradient_planes * S::band * G::width;
  constexpr int input_cells = S::input_planes * input_rows * In::width;
  constexpr int band_bytes = (gradient_cells + input_cells) * 16;
  constexpr int column_sets = ceil_div(ceil_div(S::band, S::rows) * G::width, 16);

  const int split = over(job_block, weight_blocks);
  const int first_stack = modulo(job_block, stack_blocks) * block_stacks;
  const int first_plane = over(modulo(job_block, weight_blocks), stack_blocks) * gradient_planes;
  const int tile = over(warp_index(), S::ways);
  FilterSums<S> sums{first_plane + over(tile, S::stack_tiles) * 2 * S::filter_sets,
                     first_stack + modulo(tile, S::stack_tiles) * S::stacks};
  const bool active = tile < S::filter_tiles * S::stack_tiles && sums.first_plane < G::planes &&
                      sums.first_stack < FilterSums<S>::all_stacks;
  const FilterSums<S> corner{first_plane, first_stack};
  const int first_input_plane = corner.group_plane() + over(first_stack, S::X::size);

  const long long all_bands = static_cast<long long>(block.arguments.cases) * bands_per_case;
  const int begin = static_cast<int>(all_bands * split / S::splits);
  const int end = static_cast<int>(all_bands * (split + 1) / S::splits);
  const auto top_of = [](int band) { return modulo(band, bands_per_case) * S::band; };
  const auto input_top_of = [&](int band) { return clamped(Y::input(top_of(band), 0), In::height - input_rows + 1); };
  const auto buffer_of = [&](int band) {
    return kZeroBytes + modulo(band - begin, S::depth * S::bands_per_round) * band_bytes;
  };

  const auto start_round = [&](int first) {
#pragma unroll 1
    for (int band = first; band < least(first + S::bands_per_round, end); ++band) {
      const int item = over(band, bands_per_case);
#pragma unroll 4
      for (int cell = thread_index(); cell < gradient_cells; cell += B::threads) {
        const int plane = first_plane + over(cell, S::band * G::width);
        const int pixel = top_of(band) * G::width + modulo(cell, S::band * G::width);
        const bool valid = plane < G::planes && pixel < G::pixels;
        copy_async(buffer_of(band) + cell * 16, G::of_case(block, item) + (valid ? G::unit(plane, pixel) : 0), valid);
      }
#pragma unroll 4
      for (int cell = thread_index(); cell < input_cells; cell += B::threads) {
        const int plane = least(first_input_plane + over(cell, input_rows * In::width), In::planes - 1);
        const int pixel = input_top_of(band) * In::width + modulo(cell, input_rows * In::width);
        copy_async(buffer_of(band) + (gradient_cells + cell) * 16, In::of_case(block, item) + In::unit(plane, pixel), true);
      }
    }
    commit_copies();
  };

#pragma unroll 1
  for (int round = 0; round < S::depth - 1; ++round) start_round(begin + round * S::bands_per_round);
#pragma unroll 1
  for (int first = begin; first < end; first += S::bands_per_round) {
    wait_for_copies<S::depth - 2>();
    sync_block();
    start_round(first + (S::depth - 1) * S::bands_per_round);
    const int tasks = least(S::bands_per_round, end - first) * column_sets;
#pragma unroll 1
    for (int task = modulo(warp_index(), S::ways); active && task < tasks; task += S::ways) {
      const int band = first + over(task, column_sets);
      const int top = top_of(band);
      const int input_top = input_top_of(band);
      const int buffer = buffer_of(band);
      sums.template add<Shared, Shared>(
          modulo(task, column_sets) * 16, top, nullptr,
          [&](int plane, int y, int x) {
            constexpr bool whole = column_sets * 16 * S::rows == S::band * G::width;
            return Row{buffer + (((plane - first_plane) * S::band + y - top) * G::width + x) * 16,
                       whole || y - top < S::band};
          },
          nullptr,
          [&](int plane, int y, int x) {
            const int cell = ((plane - first_input_plane) * input_rows + y - input_top) * In::width + x;
            return Row{buffer + (gradient_cells + cell) * 16, inside(y - input_top, input_rows) && inside(x, In::width)};
          });
    }
  }
  sync_block();
  sums.finish(block, kZeroBytes, active, split);
}

}  // namespace cudaconv::kernels
