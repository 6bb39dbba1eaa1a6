// Convolution of one image on tensor cores, forward or (S::backward) for the gradient at its input.
// Needs:    bf16 input; with groups, multiples of 16 channels and filters in each.
// Promises: any size, stride and padding; no im2col and no padded copy; the same bits on every run.
//
// The output is cut into strips of S::rows rows, and the strips' columns are numbered on end to end. A warp
// takes 16 columns and S::planes planes, so no width wastes more than a last, partial set of columns.
//
//          16 columns                 For one column of taps and 16 channels, the warp loads each input
//     +------------------+            row once and uses it for every tap that sees it: with 4 rows, 5 taps
//     |  S::rows output  |  halo      and 2 planes, 13 loads feed 40 products.
//     |  rows            |  of taps
//     +------------------+
//
// The gradient is the same convolution with the taps reversed, over an input spread out by the stride.
#pragma once

#include "cudaconv/cuda/kernels/fragments.cuh"
#include "cudaconv/cuda/kernels/then.cuh"

namespace cudaconv::kernels {

// One axis as the stage walks it: output o reads place o * stride + k for k below size.
template <class A, bool Backward>
struct Walk {
  static constexpr int size = A::size;
  static constexpr int stride = Backward ? 1 : A::stride;

  CUDACONV_INLINE static int tap(int k) { return Backward ? size - 1 - k : k; }
  CUDACONV_INLINE static int input(int place) { return Backward ? A::output(place, size - 1) : place + A::start; }
};

template <class S, class B>
CUDACONV_INLINE void convolve(const B& block) {
  using In = typename S::In;
  using Shape = typename S::Shape;
  using P = Product<S>;
  using Y = Walk<typename S::Y, S::backward>;
  using X = Walk<typename S::X, S::backward>;
  constexpr int rows = S::rows;
  constexpr int planes = S::planes;
  constexpr int columns = ceil_div(Shape::height, rows) * Shape::width;
  constexpr int column_sets = ceil_div(columns, 16);
  const char* image = In::of_case(block, block.item);
  const char* weights = S::Weights::base(block);

#pragma unroll 1
  for (int task = warp_index(); task < column_sets * ceil_div(Shape::planes, planes); task += B::warps) {
    const int first_column = modulo(task, column_sets) * 16;
    const int first_plane = over(task, column_sets) * planes;
    const int group = P::group_of(first_plane);
    float sums[rows][planes][4] = {};

    Word loaded[Y::size][planes][2];
    const auto load_taps = [&](int pair, int kx) {
#pragma unroll
      for (int ky = 0; ky < Y::size; ++ky) {
        P::load(weights, loaded[ky], [&](int n, int half) {
          return (Y::tap(ky) * X::size + X::tap(kx)) * P::Packed::tap_bytes +
                 P::matrix(group, P::template plane_at<planes>(first_plane, n), pair, half);
        });
      }
    };
    // Global memory is far away, so its weights are asked for one column of taps early.
    constexpr bool ahead = !S::Weights::shared;
    if constexpr (ahead) load_taps(0, 0);

#pragma unroll(P::pairs * X::size <= 4 ? P::pairs : 1)
    for (int pair = 0; pair < P::pairs; ++pair) {
#pragma unroll(X::size <= 7 ? X::size : 1)
      for (int kx = 0; kx < X::size; ++kx) {
        if constexpr (!ahead) load_taps(pair, kx);
        Word taps[Y::size][planes][2];
#pragma unroll
        for (int i = 0; i < Y::size * planes * 2; ++i) {
          taps[i / 2 / planes][i / 2 % planes][i % 2] = P::ready(loaded[i / 2 / planes][i / 2 % planes][i % 2]);
        }
        if constexpr (ahead) {
          if (kx + 1 < X::size) {
            load_taps(pair, kx + 1);
          } else if (pair + 1 < P::pairs) {
            load_taps(pair + 1, 0);
          }
        }

#pragma unroll
        for (int row = 0; row < (rows - 1) * Y::stride + Y::size; ++row) {
          if (row % Y::stride >= Y::size) continue;
          const Words<4> pixels = load_fragment<4, false, In>(image, [&](int m, int r) {
            const int column = first_column + modulo(m, 2) * 8 + r;
            const int plane = P::input_plane(group, pair, over(m, 2));
            const int y = Y::input(over(column, Shape::width) * rows * Y::stride + row);
            const int x = X::input(modulo(column, Shape::width) * X::stride + kx);
            return Row{In::unit(plane, y * In::width + x),
                       inside(y, In::height) && inside(x, In::width) && P::exists(plane)};
          });
#pragma unroll
          for (int r = 0; r < rows; ++r) {
            const int ky = row - r * Y::stride;
            if (ky < 0 || ky >= Y::size) continue;
#pragma unroll
            for (int n = 0; n < planes; ++n) multiply_add(sums[r][n], pixels, taps[ky][n][0], taps[ky][n][1]);
          }
        }
      }
    }

#pragma unroll
    for (int n = 0; n < planes; ++n) {
      Spot at[rows * 2];
      float values[rows * 2][2];
#pragma unroll
      for (int m = 0; m < rows * 2; ++m) {
        const int column = first_column + m % 2 * 8 + over(lane_index(), 4);
        const int y = over(column, Shape::width) * rows + m / 2;
        const bool in_image = (columns % 16 == 0 && Shape::height % rows == 0) || y < Shape::height;
        at[m] = Spot{block.item, P::template plane_at<planes>(first_plane, n),
                     in_image ? y * Shape::width + modulo(column, Shape::width) : 0, modulo(lane_index(), 4) * 2,
                     in_image && (Shape::planes % planes == 0 || first_plane + n < Shape::planes)};
        values[m][0] = sums[m / 2][n][m % 2 * 2];
        values[m][1] = sums[m / 2][n][m % 2 * 2 + 1];
      }
      S::Next::apply(block, at, values);
    }
  }
}

}  // namespace cudaconv::kernels
