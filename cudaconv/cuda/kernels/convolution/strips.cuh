// How a warp walks the image of a convolution, forward or (S::backward) for the gradient at its input.
//
// The output is cut into strips of S::rows rows, and the strips' columns are numbered on end to end. A warp
// takes 16 columns and S::planes planes, so no width wastes more than a last, partial set of columns.
//
//          16 columns                 A step is one column of taps and 16 channels. The warp loads each
//     +------------------+            input row once and uses it for every tap that sees it: with 4 rows,
//     |  S::rows output  |  halo      5 taps and 2 planes, 8 loads of pixels feed 40 products.
//     |  rows            |  of taps
//     +------------------+
//
// The gradient is the same convolution with the taps reversed, over an input spread out by the stride.
// A block makes S::band rows of the output. If it shares the case with others, it first fetches the
// S::input_rows rows that it needs to S::scratch.
#pragma once

#include "cudaconv/cuda/kernels/common/copies.cuh"
#include "cudaconv/cuda/kernels/common/fragments.cuh"
#include "cudaconv/cuda/kernels/common/totals.cuh"

namespace cudaconv::kernels {

// One axis as the stage walks it: output o reads place o * stride + k for k below size.
template <class A, bool Backward>
struct Walk {
  static constexpr int size = A::size;
  static constexpr int stride = Backward ? 1 : A::stride;

  CUDACONV_INLINE static int tap(int k) { return Backward ? size - 1 - k : k; }
  CUDACONV_INLINE static int input(int place) {
    return Backward ? A::output(place, size - 1) : place + A::start;
  }
  CUDACONV_INLINE static int first_input(int output) {
    return Backward ? floor_div(output - A::start - size + A::stride, A::stride) : A::input(output, 0);
  }
};

template <class S>
struct Strips {
  using Shape = typename S::Shape;
  using Y = Walk<typename S::Y, S::backward>;
  using X = Walk<typename S::X, S::backward>;
  using P = Product<S, Y::size>;
  static constexpr bool banded = S::input_rows > 0;
  using Band = Tile<Dims<S::In::channels, S::input_rows, S::In::width>, S::In::type, InShared<S::scratch>, 0,
                    (S::input_rows * S::In::width | 1) * 16, 16>;
  using In = typename Choice<banded, Band, typename S::In>::Type;

  static constexpr int columns = ceil_div(S::band, S::rows) * Shape::width;
  static constexpr int plane_tiles = ceil_div(Shape::planes, S::planes);
  static constexpr int steps = P::pairs * X::size;
  // The rows of the input that a strip spans. A large stride skips some.
  static constexpr int span = (S::rows - 1) * Y::stride + Y::size;

  CUDACONV_INLINE static constexpr bool reads(int row) { return row % Y::stride < Y::size; }
  CUDACONV_INLINE static int pair_of(int step) { return over(step, X::size); }
  CUDACONV_INLINE static int tap_column(int step) { return X::tap(modulo(step, X::size)); }

  CUDACONV_INLINE static int top() { return S::band < Shape::height ? block_y() * S::band : 0; }
  CUDACONV_INLINE static int input_top() {
    return banded ? clamped(Y::first_input(top()), S::In::height - S::input_rows + 1) : 0;
  }

  template <class B>
  CUDACONV_INLINE static Words<4> load_row(const B& block, int first_column, int group, int step, int row) {
    return load_fragment<4, false, In>(In::of_case(block, block.item), [&](int m, int r) {
      const int column = first_column + modulo(m, 2) * 8 + r;
      const int plane = P::input_plane(group, pair_of(step), over(m, 2));
      const int y = Y::input((top() + over(column, Shape::width) * S::rows) * Y::stride + row) - input_top();
      const int x = X::input(modulo(column, Shape::width) * X::stride + modulo(step, X::size));
      return Row{In::unit(plane, y * In::width + x),
                 inside(y, In::height) && inside(x, In::width) && P::exists(plane)};
    });
  }

  // A last, partial tile of planes overlaps the one before, and so stays within the weights.
  CUDACONV_INLINE static int first_plane(int tile) {
    return Shape::planes % S::planes == 0 ? tile * S::planes
                                          : least(tile * S::planes, Shape::planes - S::planes);
  }

  // With S::totals, each warp adds up its own in S::scratch, and the block leaves those of its case.
  CUDACONV_INLINE static float* own_totals() {
    return reinterpret_cast<float*>(shared_memory() + S::scratch) + warp_index() * 16 * Shape::planes;
  }
  CUDACONV_INLINE static void begin_totals() {
    if constexpr (S::totals > 0) {
#pragma unroll
      for (int i = lane_index(); i < 16 * Shape::planes; i += 32) own_totals()[i] = 0;
      sync_warp();
    }
  }
  template <class B>
  CUDACONV_INLINE static void end_totals(const B& block) {
    if constexpr (S::totals > 0)
      store_totals<S, Shape::planes * 8>(block, reinterpret_cast<float*>(shared_memory() + S::scratch),
                                         block.item, 0, Shape::planes * 8);
  }

  // `sums` is [row][plane], for the tile's planes from `skipped`. Several planes go at once, so that the
  // epilogue's loads are in flight together.
  template <int First = 0, int N, class B>
  CUDACONV_INLINE static void finish(const B& block, int first_column, int tile, float (&sums)[N][4],
                                     int skipped = 0) {
    constexpr int planes = N / S::rows;
    constexpr int together = least(most(12 / S::rows, 1), planes - First);
    constexpr bool whole =
        columns % (16 * S::product_warps) == 0 && S::band % S::rows == 0 && Shape::height % S::band == 0;
    Spot at[together * S::rows * 2];
    float values[together * S::rows * 2][2];
#pragma unroll
    for (int m = 0; m < together * S::rows * 2; ++m) {
      const int n = First + m / 2 / S::rows;
      const int row = m / 2 % S::rows;
      const int column = first_column + m % 2 * 8 + over(lane_index(), 4);
      const int y = top() + over(column, Shape::width) * S::rows + row;
      const int plane = first_plane(tile) + skipped + n;
      const bool in_band = whole || y < least(top() + S::band, Shape::height);
      const bool is_own = Shape::planes % S::planes == 0 || plane >= tile * S::planes;
      // Clamped, as the compiler would branch round the divisions for a choice.
      const int pixel =
          (whole ? y : least(y, Shape::height - 1)) * Shape::width + modulo(column, Shape::width);
      at[m] = Spot{block.item, plane, pixel, modulo(lane_index(), 4) * 2, in_band && is_own};
      values[m][0] = sums[row * planes + n][m % 2 * 2];
      values[m][1] = sums[row * planes + n][m % 2 * 2 + 1];
    }
    const Totalling<B, together, 2> totalling{block};
    S::Epilogue::apply(totalling, at, values);
    if constexpr (S::totals > 0) {
#pragma unroll
      for (int n = 0; n < together; ++n) {
        float total = halve_over_rows(totalling.totals[n]);
        total += from_lane_xor(total, 4);
        const int channel = (first_plane(tile) + skipped + First + n) * 8 + modulo(lane_index(), 4) * 2 +
                            modulo(over(lane_index(), 8), 2);
        if ((lane_index() & 4) == 0)
          own_totals()[over(lane_index(), 16) * Shape::planes * 8 + channel] += total;
      }
    }
    if constexpr (First + together < planes)
      finish<First + together>(block, first_column, tile, sums, skipped);
  }
};

// A barrier must follow.
template <class S, class B>
CUDACONV_INLINE void fetch_band(const B& block) {
  using Band = typename Strips<S>::Band;
  const char* from = S::In::of_case(block, block.item) + S::In::unit(0, Strips<S>::input_top() * Band::width);
  start_copies<Band::vectors>([&](int vector) {
    const int plane = over(vector, Band::pixels);
    const int pixel = modulo(vector, Band::pixels);
    return Copied{S::scratch + Band::unit(plane, pixel), from + S::In::unit(plane, pixel)};
  });
  wait_for_copies<0>();
}

}  // namespace cudaconv::kernels
