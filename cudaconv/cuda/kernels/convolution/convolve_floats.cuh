// Convolution and its two gradients in float32, as matrix products that span the minibatch (float_sums.cuh).
//
//   forward          (case, pixel) x (tap, channel)  times  (tap, channel) x filter
//   backward         (case, pixel) x (tap, filter)   times  (tap, filter) x channel
//   weight gradient  (tap, channel) x (case, pixel)  times  (case, pixel) x filter
//
// Channels and filters are padded to whole quads within a tap. Several groups must each be whole vectors.
// Weights are the masters, [position][tap][channel][filter].
#pragma once

#include "cudaconv/cuda/kernels/common/epilogue.cuh"
#include "cudaconv/cuda/kernels/convolution/float_sums.cuh"

namespace cudaconv::kernels {

// Channels 4 * `quad` and the next three of a float32 tile, or zeros.
template <class T, class B>
CUDACONV_INLINE Quad quad_of_tile(const B& block, int item, int quad, int pixel, bool present) {
  static_assert(T::wide && !T::shared);
  return T::template words_at<4>(T::of_case(block, item) + T::unit(quad, pixel), present);
}

// Filters `first` and the next three of one group in one row of the weights, or zeros.
template <class S, class B>
CUDACONV_INLINE Quad quad_of_weights(const B& block, int row, int group, int first, bool present) {
  constexpr int filters = S::filters / S::groups;
  const Word* weights = S::Weights::template as<Word>(block);
  const int index = present ? row * S::filters + group * filters + first : 0;
  Quad quad{};
  if constexpr (filters % 4 == 0) {
    if (present && first < filters) quad = *reinterpret_cast<const Quad*>(weights + index);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (present && first + i < filters) quad.at[i] = weights[index + i];
    }
  }
  return quad;
}

// Along one axis, the results that use the same weights form a phase, and a block stays within one. Backward,
// a stride leaves each phase only some of the taps. A local layer has a phase for every result.
template <class S, class A, int Results>
struct Phases {
  static constexpr int period = S::local ? Results : S::backward ? least(A::stride, Results) : 1;
  static constexpr int results = ceil_div(Results, period);
  static constexpr int taps = S::backward ? ceil_div(A::size, A::stride) : A::size;

  int phase;
  // What the phase's first result reads at its first tap.
  int origin = S::backward ? floor_div(phase - A::start, A::stride) : A::input(phase, 0);

  [[nodiscard]] CUDACONV_INLINE int result(int index) const { return index * period + phase; }
  [[nodiscard]] CUDACONV_INLINE int source(int index, int step) const {
    return S::backward ? origin + index - step : origin + index * A::stride + step;
  }
  // Backward, the last step may lie beyond the filter.
  [[nodiscard]] CUDACONV_INLINE int tap(int step) const {
    return S::backward ? phase - A::start + (step - origin) * A::stride : step;
  }
};

// Blocks are numbered by [phase][tile of rows][group][tile of columns].
template <class S, class B>
CUDACONV_INLINE void convolve_floats(const B& block) {
  using In = typename S::In;
  using Shape = typename S::Shape;
  using Down = Phases<S, typename S::Y, Shape::height>;
  using Across = Phases<S, typename S::X, Shape::width>;
  constexpr int channels = S::channels / S::groups;
  constexpr int columns = Shape::channels / S::groups;
  constexpr int quads = ceil_div(In::channels / S::groups, 4);
  constexpr int terms = Down::taps * Across::taps * quads;
  constexpr int per_case = Down::results * Across::results;
  constexpr int block_rows = S::row_threads * S::own_rows;
  constexpr int row_tiles = ceil_div(B::minibatch * per_case, block_rows);
  constexpr int column_tiles = ceil_div(columns, S::column_threads * 8);

  const int first_column = modulo(block.item, column_tiles) * S::column_threads * 8;
  const int group = modulo(over(block.item, column_tiles), S::groups);
  const int first_row = modulo(over(block.item, column_tiles * S::groups), row_tiles) * block_rows;
  const int phase = over(block.item, column_tiles * S::groups * row_tiles);
  const Down down{modulo(over(phase, Across::period), Down::period)};
  const Across across{modulo(phase, Across::period)};
  const int rows = block.arguments.cases * per_case;
  if (first_row >= rows) return;

  struct Term {
    int step_y;
    int step_x;
    int quad;
    bool exists;
  };
  const auto term_at = [&](int index) {
    const int step_y = over(index, quads * Across::taps);
    const int step_x = modulo(over(index, quads), Across::taps);
    const bool in_filter = !S::backward || (down.tap(step_y) < S::Y::size && across.tap(step_x) < S::X::size);
    return Term{step_y, step_x, modulo(index, quads), index < terms && in_filter};
  };
  const auto quad_of_image = [&](int line, int place) {
    const Term term = term_at(place);
    const int row = first_row + line;
    const int y = down.source(modulo(over(row, Across::results), Down::results), term.step_y);
    const int x = across.source(modulo(row, Across::results), term.step_x);
    const bool present = term.exists && row < rows && inside(y, In::height) && inside(x, In::width);
    return quad_of_tile<In>(block, over(row, per_case), group * quads + term.quad, y * In::width + x,
                            present);
  };

  constexpr Along kWeights = S::backward ? Along::terms : Along::results;
  const auto quad_of_filters = [&](int line, int place) {
    const Term term = term_at(S::backward ? place : over(place, 4));
    const int column = first_column + FloatSums<S>::template column_of<kWeights>(line);
    const int channel = S::backward ? column : 4 * term.quad + modulo(place, 4);
    bool present = term.exists && channel < channels;
    int position = S::local ? phase : 0;
    if constexpr (S::local && S::backward) {
      const int y = down.source(0, term.step_y);
      const int x = across.source(0, term.step_x);
      present = present && inside(y, In::height) && inside(x, In::width);
      position = present ? y * In::width + x : 0;
    }
    const int tap = (position * S::Y::size + down.tap(term.step_y)) * S::X::size + across.tap(term.step_x);
    return quad_of_weights<S>(block, tap * channels + channel, group, S::backward ? 4 * term.quad : column,
                              present);
  };

  using Image = Panel<S, S::row_threads, S::own_rows, Along::terms, Along::results>;
  FloatSums<S> sums;
  sums.template multiply<Image, Panel<S, S::column_threads, 8, kWeights, kWeights>>(
      0, 1, ceil_div(terms, Image::places), quad_of_image, quad_of_filters);

  if (!sums.finishes()) return;
  const int column = first_column + sums.column_thread * 8;
  Spot at[sums.finished];
#pragma unroll
  for (int m = 0; m < sums.finished; ++m) {
    const int row = first_row + sums.row_thread + (sums.way * sums.finished + m) * S::row_threads;
    const int y = down.result(modulo(over(row, Across::results), Down::results));
    const int x = across.result(modulo(row, Across::results));
    const bool valid = row < rows && column < columns && y < Shape::height && x < Shape::width;
    // Clamped, and not chosen: ptxas 13.0 may read an address that it has zeroed before the zero has landed.
    at[m] = {over(least(row, rows - 1), per_case), over(group * columns + least(column, columns - 1), 8),
             least(y, Shape::height - 1) * Shape::width + least(x, Shape::width - 1), 0, valid};
  }
  S::Epilogue::apply(block, at, sums.results);
}

// Writes S::splits partial sums, which take the steps in turn. With S::biased one more row of ones gives the
// biases' gradient. Blocks are numbered by [split][position][tile of rows][group][tile of columns].
template <class S, class B>
CUDACONV_INLINE void weight_gradient_floats(const B& block, int own_block) {
  using In = typename S::In;
  using G = typename S::Gradient;
  using X = typename S::X;
  constexpr int channels = S::channels / S::groups;
  constexpr int filters = S::filters / S::groups;
  constexpr int quads = ceil_div(channels, 4);
  constexpr int taps = S::Y::size * X::size;
  constexpr int positions = S::local ? G::pixels : 1;
  constexpr int per_case = G::pixels / positions;
  using Image = Panel<S, S::row_threads, S::own_rows, Along::results, Along::terms>;
  constexpr int row_tiles = ceil_div(taps * quads + (S::biased ? 1 : 0), Image::lines);
  constexpr int column_tiles = ceil_div(filters, S::column_threads * 8);

  const int first_column = modulo(own_block, column_tiles) * S::column_threads * 8;
  const int group = modulo(over(own_block, column_tiles), S::groups);
  const int first_line = modulo(over(own_block, column_tiles * S::groups), row_tiles) * Image::lines;
  const int slab = over(own_block, column_tiles * S::groups * row_tiles);
  const int position = modulo(slab, positions);
  const int terms = block.arguments.cases * per_case;

  const auto quad_of_image = [&](int line, int term) {
    const int tap = over(first_line + line, quads);
    const int pixel = position + modulo(term, per_case);
    const int y = S::Y::input(over(pixel, G::width), over(tap, X::size));
    const int x = X::input(modulo(pixel, G::width), modulo(tap, X::size));
    const bool present = term < terms && tap < taps && inside(y, In::height) && inside(x, In::width);
    Quad quad =
        quad_of_tile<In>(block, over(term, per_case), group * quads + modulo(first_line + line, quads),
                         y * In::width + x, present);
    if (S::biased && tap == taps) quad.at[0] = as_word(1);
    return quad;
  };
  const auto quad_of_gradient = [&](int line, int term) {
    const int filter = first_column + FloatSums<S>::template column_of<Along::results>(line);
    return quad_of_tile<G>(block, over(term, per_case), over(group * filters + filter, 4),
                           position + modulo(term, per_case), term < terms && filter < filters);
  };
  FloatSums<S> sums;
  sums.template multiply<Image, Panel<S, S::column_threads, 8, Along::results, Along::terms>>(
      over(slab, positions), S::splits, ceil_div(terms, Image::places), quad_of_image, quad_of_gradient);

  const int filter = first_column + sums.column_thread * 8;
  if (!sums.finishes() || filter >= filters) return;
  const auto write = [&](float* array, long long row, const float (&values)[8]) {
    float* to = array + row * S::filters + group * filters + filter;
    if constexpr (filters % 8 == 0) {
      store_floats<8>(to, values);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (filter + i < filters) to[i] = values[i];
      }
    }
  };
#pragma unroll
  for (int m = 0; m < sums.finished; ++m) {
    const int own = sums.way * sums.finished + m;
    const int line = first_line + sums.row_thread + over(own, 4) * S::row_threads;
    const int tap = over(line, quads);
    const int channel = 4 * modulo(line, quads) + modulo(own, 4);
    if (tap < taps && channel < channels) {
      write(S::Partials::template as<float>(block),
            (static_cast<long long>(slab) * taps + tap) * channels + channel, sums.results[m]);
    }
    if constexpr (S::biased) {
      if (tap == taps && channel == 0)
        write(S::BiasPartials::template as<float>(block), slab, sums.results[m]);
    }
  }
}

}  // namespace cudaconv::kernels
