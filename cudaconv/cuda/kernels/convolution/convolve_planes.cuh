// A convolution that keeps each plane to itself: depthwise, or in groups of 2, 4 or 8 channels. A plane's
// weights at one tap are then a block-diagonal 8x8 matrix, and the tensor cores multiply by that.
//
// A block keeps one plane, and takes every S::splits-th tile. A tile is S::units whole images, or a band of
// S::band rows of one. Its operand is held in shared memory among zeros, so each tap is a fixed offset.
//
//         16 columns             A warp takes 16 columns of S::rows results. It loads each row of the operand
//     +----------------+         once for two neighbouring columns of taps, and uses it for every tap that
//     | S::rows rows   | halo    sees it.
//     +----------------+
//
// With S::backward it is the same with the taps reversed, over a gradient spread out by the stride. The same
// tile gives the weight gradient, if S::has_other names the layer's input; S::multiplies may then be off.
// Needs: bf16 operands, which may be Recomputed. Promises: any size, stride, padding and dilation.
#pragma once

#include "cudaconv/cuda/kernels/common/totals.cuh"

namespace cudaconv::kernels {

// Along one axis, result r reads place r * step + first + k * dilation at its k-th tap. Pixel p of the
// operand lies at place p * spread.
template <class A, bool Backward>
struct Stencil {
  static constexpr int size = A::size;
  static constexpr int dilation = A::dilation;
  static constexpr int reach = (size - 1) * dilation;
  static constexpr int step = Backward ? 1 : A::stride;
  static constexpr int spread = Backward ? A::stride : 1;
  static constexpr int first = Backward ? -A::start - reach : A::start;
  static constexpr int first_pixel = -floor_div(-first, spread);

  CUDACONV_INLINE static constexpr int pixels_for(int results) {
    return floor_div((results - 1) * step + first + reach, spread) - first_pixel + 1;
  }
};

template <class S>
struct PlaneTiles {
  using In = typename S::In;
  using Shape = typename S::Result;
  using Y = Stencil<typename S::Y, S::backward>;
  using X = Stencil<typename S::X, S::backward>;
  static constexpr int taps = Y::size * X::size;
  static constexpr int width = S::channels / S::groups;
  static constexpr int bands = ceil_div(Shape::height, S::band);
  static constexpr int strips = S::band / S::rows;
  static constexpr int columns = S::units * strips * Shape::width;
  // Only rows are held without the zeros between them.
  static constexpr int left = least(X::first, 0);
  static constexpr int operand = taps * 128;  // its place in shared memory, after the weights
  // Of a whole image, the rows beyond the edge keep their first zeros.
  static constexpr int held_rows = most(Y::pixels_for(S::band), 1);
  static constexpr int skipped_rows = bands == 1 ? clamped(-Y::first_pixel, held_rows) : 0;
  static constexpr int staged_rows = bands == 1 ? least(held_rows - skipped_rows, In::height) : held_rows;
  static constexpr int staged = S::units * staged_rows * In::width;

  // A vector of the operand, and where it is held.
  struct Staged {
    Spot from;
    int offset;
  };
  CUDACONV_INLINE static Staged staged_at(int cases, int plane, int tile, int vector) {
    const int x = modulo(vector, In::width);
    const int row = skipped_rows + modulo(over(vector, In::width), staged_rows);
    const int unit = over(vector, In::width * staged_rows);
    const int item = over(tile * S::units + unit, bands);
    const int y = modulo(tile, bands) * (S::band * Y::step / Y::spread) + Y::first_pixel + row;
    return {{least(item, cases - 1), plane, clamped(y, In::height) * In::width + x, 0,
             item < cases && inside(y, In::height)},
            operand + (unit * S::unit_vectors + row * S::pitch + x * X::spread - left) * 16};
  }

  struct Column {
    int unit;
    int strip;
    int x;

    CUDACONV_INLINE explicit Column(int number)
        : unit(over(least(number, columns - 1), strips * Shape::width)),
          strip(modulo(over(least(number, columns - 1), Shape::width), strips)),
          x(modulo(least(number, columns - 1), Shape::width)) {}

    [[nodiscard]] CUDACONV_INLINE int offset() const {
      const int row = strip * (S::rows * Y::step / Y::spread);
      return operand + (unit * S::unit_vectors + row * S::pitch + x * X::step + X::first - left) * 16;
    }
  };

  // The result of a strip that sees its row `row` of the operand at tap `ky`, or a negative number.
  CUDACONV_INLINE static constexpr int result_row(int row, int ky) {
    const int place = (row + Y::first_pixel) * Y::spread - Y::first - ky * Y::dilation;
    return place >= 0 && place % Y::step == 0 && place / Y::step < S::rows ? place / Y::step : -1;
  }

  // Calls visit(pixels, result row, ky) for the taps in columns kx and kx + 1. Transposed, the pixels are
  // what a product reduces.
  template <bool Transposed, class F>
  CUDACONV_INLINE static void for_each_row(int offset, int kx, F visit) {
#pragma unroll
    for (int row = 0; row < Y::pixels_for(S::rows); ++row) {
      bool seen = false;
#pragma unroll
      for (int ky = 0; ky < Y::size; ++ky) seen = seen || result_row(row, ky) >= 0;
      if (!seen) continue;
      const int own = offset + (row * S::pitch + kx * X::dilation) * 16;
      Words<4> m{};
      if (kx + 1 < X::size) {
        m = load_matrices<4, Transposed>(own + over(lane_index(), 16) * X::dilation * 16);
      } else {
        const Words<2> last = load_matrices<2, Transposed>(own);
        m = {{last.at[0], last.at[1], 0, 0}};
      }
      const Words<4> pixels = Transposed ? Words<4>{{m.at[0], m.at[2], m.at[1], m.at[3]}} : m;
#pragma unroll
      for (int ky = 0; ky < Y::size; ++ky) {
        if (result_row(row, ky) >= 0) visit(pixels, result_row(row, ky), ky);
      }
    }
  }

  // Of a plane's weight between these two of its channels, at the tap that the stencil takes k-th.
  CUDACONV_INLINE static int weight_index(int plane, int k, int channel, int filter) {
    const bool exists = over(channel, width) == over(filter, width) && plane * 8 + filter < S::filters;
    const int tap = S::backward ? taps - 1 - k : k;
    return exists ? (tap * width + modulo(channel, width)) * S::filters + plane * 8 + filter : -1;
  }

  // As second operands of products, in the order of the lanes.
  template <class B>
  CUDACONV_INLINE static void stage_weights(const B& block, int plane) {
    const float* weights = S::Weights::template as<float>(block);
#pragma unroll
    for (int done = 0; done < taps; done += B::warps) {
      const int k = least(done + warp_index(), taps - 1);
      const int result = over(lane_index(), 4);
      float pair[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int term = modulo(lane_index(), 4) * 2 + i;
        const int index = weight_index(plane, k, S::backward ? result : term, S::backward ? term : result);
        const float weight = weights[most(index, 0)];
        pair[i] = index >= 0 ? weight : 0.0F;
      }
      if (done + warp_index() < taps) store_packed<kHalf>(shared_memory() + k * 128 + lane_index() * 4, pair);
    }
  }

  template <class B>
  CUDACONV_INLINE static void stage_operand(const B& block, int plane, int tile) {
    constexpr int in_flight = 4;
    constexpr int together = ceil_div(ceil_div(staged, B::threads), ceil_div(staged, B::threads * in_flight));
    // On Blackwell, keeping a thread's places from one tile to the next may spill.
    const int thread = __CUDA_ARCH__ >= 1000 ? afresh(thread_index()) : thread_index();
#pragma unroll 1
    for (int first = thread; first < staged; first += together * B::threads) {
      Words<4> vectors[together];
      int offsets[together];
#pragma unroll
      for (int m = 0; m < together; ++m) {
        const Staged own =
            staged_at(block.arguments.cases, plane, tile, least(first + m * B::threads, staged - 1));
        const Words<4> vector = In::words(block, own.from);
        vectors[m] = own.from.valid ? vector : Words<4>{};
        offsets[m] = own.offset;
      }
#pragma unroll
      for (int m = 0; m < together; ++m) {
        if (first + m * B::threads < staged)
          *reinterpret_cast<Words<4>*>(shared_memory() + offsets[m]) = vectors[m];
      }
    }
  }

  template <class B>
  CUDACONV_INLINE static void prefetch_operand(const B& block, int plane, int tile) {
#pragma unroll 1
    for (int vector = thread_index() * kPrefetchedVectors; vector < staged;
         vector += B::threads * kPrefetchedVectors) {
      const Spot from = staged_at(block.arguments.cases, plane, tile, vector).from;
      if (from.valid) In::prefetch(block, from);
    }
  }

  // What is read at the results' own places.
  template <class B>
  CUDACONV_INLINE static void prefetch_others(const B& block, int plane, int tile) {
    constexpr int pixels = least(S::band, Shape::height) * Shape::width;
#pragma unroll 1
    for (int vector = thread_index() * kPrefetchedVectors; vector < S::units * pixels;
         vector += B::threads * kPrefetchedVectors) {
      const Spot at{over(tile * S::units, bands) + over(vector, pixels), plane,
                    modulo(tile, bands) * pixels + modulo(vector, pixels)};
      if (at.item >= block.arguments.cases || at.pixel >= Shape::pixels) continue;
      if constexpr (S::has_other) S::Other::prefetch(block, at);
      if constexpr (S::multiplies) S::Epilogue::prefetch(block, at);
    }
  }
};

// A lane's share of a plane's weight gradient. A product gives it filter lane / 4 for two channels, of which
// a depthwise layer has at most one.
//
// Only the lanes on the diagonal get anything of use. So for a wide filter, whose sums would not fit in their
// registers, each pair of columns of taps permutes the channels, which moves its diagonal to other lanes.
template <class S>
struct PlaneGradient {
  using T = PlaneTiles<S>;
  static constexpr int kept = T::width == 1 ? 1 : 2;
  static constexpr int diagonals = T::X::size > 4 ? 8 / most(T::width, 2) : 1;
  static constexpr int span = 8 / diagonals;  // diagonal d swaps the channels c and c ^ d * span
  static constexpr int columns = 2 * ceil_div(T::X::size, 2 * diagonals);

  float sums[S::has_other ? T::Y::size : 1][columns][kept] = {};

  CUDACONV_INLINE static int own_diagonal() {
    return over(modulo(lane_index(), 4) * 2 ^ over(lane_index(), 4), span);
  }

  // `inputs` has the layer's input at each row of the strip, in two halves.
  CUDACONV_INLINE void add(int offset, Word (&inputs)[2 * S::rows]) {
#pragma unroll
    for (Word& input : inputs) input = transpose_matrix(input);
    const bool odd = modulo(over(lane_index(), 4), 2) == 1;
#pragma unroll
    for (int kx = 0; kx < T::X::size; kx += 2) {
      const int diagonal = kx / 2 % diagonals;
      if (diagonals > 1 && kx > 0) {
        const int mask = (diagonal ^ (kx / 2 - 1) % diagonals) * span * 4;
#pragma unroll
        for (Word& input : inputs) input = as_word(from_lane_xor(as_float(input), mask));
      }
      float products[T::Y::size][4] = {};
      T::template for_each_row<true>(offset, kx, [&](const Words<4>& pixels, int row, int ky) {
        multiply_add(products[ky], pixels, inputs[2 * row], inputs[2 * row + 1]);
      });
      const bool is_own = diagonals == 1 || diagonal == own_diagonal();
#pragma unroll
      for (int i = 0; i < 2 * T::Y::size; ++i) {
        if (kx + i % 2 >= T::X::size || !is_own) continue;
        const float* pair = products[i / 2] + i % 2 * 2;
        float (&own)[kept] = sums[i / 2][kx / 2 / diagonals * 2 + i % 2];
        own[0] += kept == 1 && odd ? pair[1] : pair[0];
        if constexpr (kept == 2) own[1] += pair[1];
      }
    }
  }

  // Needs the block's shared memory to itself.
  template <class B>
  CUDACONV_INLINE void write(const B& block, int plane, int split) const {
    constexpr int size = T::taps * T::width * 8;
    float* parts = reinterpret_cast<float*>(shared_memory());
    const int filter = over(lane_index(), 4);
#pragma unroll
    for (int i = 0; i < kept; ++i) {
      const int channel =
          (modulo(lane_index(), 4) * 2 ^ own_diagonal() * span) + (kept == 1 ? modulo(filter, 2) : i);
      if (over(channel, T::width) != over(filter, T::width)) continue;
#pragma unroll
      for (int k = 0; k < T::Y::size * columns; ++k) {
        const int kx = (k % columns / 2 * diagonals + own_diagonal()) * 2 + k % 2;
        const int tap = k / columns * T::X::size + kx;
        if (kx < T::X::size) {
          parts[warp_index() * size + (tap * T::width + modulo(channel, T::width)) * 8 + filter] =
              sums[k / columns][k % columns][i];
        }
      }
    }
    sync_block();
    float* partials = S::Partials::template as<float>(block) + split * (T::taps * T::width * S::filters);
#pragma unroll 1
    for (int i = thread_index(); i < size; i += B::threads) {
      float total = 0;
#pragma unroll
      for (int warp = 0; warp < B::warps; ++warp) total += parts[warp * size + i];
      const int own = modulo(i, 8);
      const int channel = own - modulo(own, T::width) + modulo(over(i, 8), T::width);
      const int index = T::weight_index(plane, over(i, 8 * T::width), channel, own);
      if (index >= 0) partials[index] = total;
    }
    sync_block();
  }
};

// This warp is one of `Warps` that make the results, sum the weight gradient, or both.
template <class S, bool Multiplies, bool Sums, int Warps, class B>
CUDACONV_INLINE void walk_plane(const B& given) {
  using T = PlaneTiles<S>;
  using Shape = typename T::Shape;
  const Totalling<B, 1, 2> block{given};
  const int plane = modulo(block.item, Shape::planes);
  const int split = over(block.item, Shape::planes);
  const int cases = block.arguments.cases;
  PlaneGradient<S> gradient;

  const int tiles = ceil_div(cases * T::bands, S::units);
  if (split < tiles) T::prefetch_operand(block, plane, in_order<S>(block, split, tiles));
  for (int vector = thread_index(); vector < S::units * S::unit_vectors; vector += B::threads)
    *reinterpret_cast<Words<4>*>(shared_memory() + T::operand + vector * 16) = {};
  if constexpr (S::multiplies) T::stage_weights(block, plane);
  sync_block();

#pragma unroll 1
  for (int turn = split; turn < tiles; turn += S::splits) {
    const int tile = in_order<S>(block, turn, tiles);
    T::prefetch_others(block, plane, tile);
    T::stage_operand(block, plane, tile);
    if (turn + S::splits < tiles)
      T::prefetch_operand(block, plane, in_order<S>(block, turn + S::splits, tiles));
    sync_block();
    // A wide filter's taps leave no registers to keep a lane's places from one tile to the next.
    const int warp = T::X::size > 4 && !S::has_other ? afresh(warp_index()) : warp_index();
#pragma unroll 1
    for (int first = modulo(warp, Warps) * 16; first < T::columns; first += Warps * 16) {
      Spot at[2 * S::rows];
#pragma unroll
      for (int m = 0; m < 2 * S::rows; ++m) {
        const int number = first + m % 2 * 8 + over(lane_index(), 4);
        const typename T::Column column(number);
        const int item = over(tile * S::units + column.unit, T::bands);
        const int y = modulo(tile, T::bands) * S::band + column.strip * S::rows + m / 2;
        constexpr bool whole = Shape::height % S::band == 0;
        at[m] = {least(item, cases - 1), plane,
                 (whole ? y : least(y, Shape::height - 1)) * Shape::width + column.x,
                 modulo(lane_index(), 4) * 2,
                 number < T::columns && item < cases && (whole || y < Shape::height)};
      }
      Word inputs[2 * S::rows];
      if constexpr (Sums) {
#pragma unroll
        for (int m = 0; m < 2 * S::rows; ++m) {
          const Word pair = S::Other::template words<1>(block, at[m]).at[0];
          inputs[m] = at[m].valid ? pair : 0U;
        }
      }
      const int offset = typename T::Column(first + modulo(lane_index(), 16)).offset();
      if constexpr (Multiplies) {
        float sums[S::rows][4] = {};
        const Word* weights = reinterpret_cast<const Word*>(shared_memory()) + lane_index();
#pragma unroll
        for (int kx = 0; kx < T::X::size; kx += 2) {
          Word taps[T::Y::size][2] = {};
#pragma unroll
          for (int i = 0; i < 2 * T::Y::size; ++i) {
            if (kx + i % 2 < T::X::size) taps[i / 2][i % 2] = weights[(i / 2 * T::X::size + kx + i % 2) * 32];
          }
          T::template for_each_row<false>(offset, kx, [&](const Words<4>& pixels, int row, int ky) {
            multiply_add(sums[row], pixels, taps[ky][0], taps[ky][1]);
          });
        }
        float values[2 * S::rows][2];
#pragma unroll
        for (int i = 0; i < 4 * S::rows; ++i) values[i / 2][i % 2] = sums[i / 4][i % 4];
        S::Epilogue::apply(block, at, values);
      }
      if constexpr (Sums) gradient.add(offset, inputs);
    }
    sync_block();
  }

  if constexpr (S::has_other) gradient.write(block, plane, split);
  if constexpr (S::multiplies) {
    if constexpr (S::totals > 0) {
      float* parts = reinterpret_cast<float*>(shared_memory());
#pragma unroll
      for (int i = 0; i < S::totals * 2; ++i) {
        float total = block.totals[0][i / 2][i % 2];
#pragma unroll
        for (int mask = 4; mask < 32; mask *= 2) total += from_lane_xor(total, mask);
        if (lane_index() < 4) parts[warp_index() * 16 + i / 2 * 8 + lane_index() * 2 + i % 2] = total;
      }
      store_totals<S, 8>(block, parts, split, plane * 8, 8);
    }
  }
}

// With S::parted, half the warps take each gradient, since large filters would leave no registers for both.
template <class S, class B>
CUDACONV_INLINE void convolve_planes(const B& block) {
  if constexpr (!S::parted || !S::multiplies) {
    walk_plane<S, S::multiplies, S::has_other, B::warps>(block);
  } else if (uniform(warp_index()) < B::warps / 2) {
    walk_plane<S, true, false, B::warps / 2>(block);
  } else {
    walk_plane<S, false, true, B::warps / 2>(block);
  }
}

}  // namespace cudaconv::kernels
