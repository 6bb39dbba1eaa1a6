// Sums and maxima over clipped windows, and their gradients: pooling, and the heart of the norms.
#pragma once

#include "cudaconv/cuda/kernels/layers/batch_norm.cuh"

namespace cudaconv::kernels {

// Larger windows stay loops.
inline constexpr int kMostUnrolledTaps = 5;

template <class A>
CUDACONV_INLINE int clipped_size(int output, int inputs) {
  return least(A::input(output, A::size), inputs) - most(A::input(output, 0), 0);
}

// Calls visit(spot, tap, is_inside) over the window. A tap outside the image repeats the nearest one inside.
template <class S, class F>
CUDACONV_INLINE void for_each_tap(const Spot& at, int y, int x, F visit) {
  using In = typename S::In;
  using Y = typename S::Y;
  using X = typename S::X;
#pragma unroll(Y::size <= kMostUnrolledTaps ? Y::size : 1)
  for (int ky = 0; ky < Y::size; ++ky) {
#pragma unroll(X::size <= kMostUnrolledTaps * (Y::size == 1 ? 2 : 1) ? X::size : 1)
    for (int kx = 0; kx < X::size; ++kx) {
      const int row = Y::input(y, ky);
      const int column = X::input(x, kx);
      // Most taps can be seen at compile time never to leave the image.
      const bool row_safe = Y::start + ky >= 0 && Y::input(S::Shape::height - 1, ky) < In::height;
      const bool column_safe = X::start + kx >= 0 && X::input(S::Shape::width - 1, kx) < In::width;
      const int pixel = (row_safe ? row : clamped(row, In::height)) * In::width +
                        (column_safe ? column : clamped(column, In::width));
      visit(Spot{at.item, at.plane, pixel}, ky * X::size + kx,
            (row_safe || inside(row, In::height)) && (column_safe || inside(column, In::width)));
    }
  }
}

template <class S, class B>
CUDACONV_INLINE void sum_windows(const B& block) {
  using In = typename S::In;
  for_each_vector<S, S::X::stride == 2>(block, [&](const Spot& at, int y, int x, float (&sums)[8]) {
#pragma unroll
    for (float& sum : sums) sum = 0;
    for_each_tap<S>(at, y, x, [&](const Spot& from, int, bool is_inside) {
      float values[8];
      In::load(block, from, values, is_inside);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] += S::squares ? values[i] * values[i] : values[i];
    });
    if constexpr (S::average) {
      const int count =
          clipped_size<typename S::Y>(y, In::height) * clipped_size<typename S::X>(x, In::width);
      const float share = quotient(1, static_cast<float>(count));
#pragma unroll
      for (float& sum : sums) sum *= share;
    }
  });
}

// Also gives S::Winners the number of the tap that won, in the bits of each element. In float32 there may be
// none, and otherwise the first of equals wins. With S::has_norm the winner is the value that will be largest
// once it is normalised.
template <class S, class B>
CUDACONV_INLINE void max_windows(const B& block) {
  using In = typename S::In;
  for_each_vector<S, S::X::stride == 2>(block, [&](const Spot& at, int y, int x, float (&maxima)[8]) {
    if constexpr (In::wide) {
      const Spot spots[1] = {at};
      float winners[1][8] = {};
      bool first = true;
      for_each_tap<S>(at, y, x, [&](const Spot& from, int tap, bool is_inside) {
        float values[8];
        In::load(block, from, values);
        if (!is_inside) return;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          if (first || values[i] > maxima[i]) winners[0][i] = as_float(tap);
          maxima[i] = first ? values[i] : larger(maxima[i], values[i]);
        }
        first = false;
      });
      if constexpr (requires { typename S::Winners; }) S::Winners::apply(block, spots, winners);
    } else {
      Words<4> flips{};
      if constexpr (S::has_norm) {
        const CoefficientsAt<S, 8> factor(block, Coefficient::factor, at);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          flips.at[i] = pack_halves(factor.at[2 * i], factor.at[2 * i + 1]) & 0x80008000U;
      }
      const auto flipped = [&](Words<4> vector) {
#pragma unroll
        for (int i = 0; i < 4; ++i) vector.at[i] ^= flips.at[i];
        return vector;
      };
      Words<4> best{};
      for_each_tap<S>(at, y, x, [&](const Spot& from, int tap, bool) {
        const Words<4> vector = flipped(In::words(block, from));
#pragma unroll
        for (int i = 0; i < 4; ++i)
          best.at[i] = tap == 0 ? vector.at[i] : larger_halves(best.at[i], vector.at[i]);
      });
      Words<4> winners{};
      for_each_tap<S>(at, y, x, [&](const Spot& from, int tap, bool is_inside) {
        const Words<4> vector = flipped(In::words(block, from));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const Word won = equal_halves(vector.at[i], best.at[i]);
          // Tap 0 is the default, and if it lies outside, the tap that it repeats wins after it.
          if (tap > 0 && is_inside) winners.at[i] = pick_bits(won, tap * 0x10001U, winners.at[i]);
        }
      });
      S::Winners::words(block, at, winners);
      unpack<In::type>(flipped(best), maxima);
    }
  });
}

template <class S, class B>
CUDACONV_INLINE void maxabs_windows(const B& block) {
  for_each_vector<S, S::X::stride == 2>(block, [&](const Spot& at, int y, int x, float (&best)[8]) {
#pragma unroll
    for (float& value : best) value = 0;
    for_each_tap<S>(at, y, x, [&](const Spot& from, int, bool is_inside) {
      float values[8];
      S::In::load(block, from, values);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const bool wins = magnitude(values[i]) >= magnitude(best[i]) || values[i] != values[i];
        if (is_inside && wins) best[i] = values[i];
      }
    });
  });
}

template <class S>
inline constexpr bool packs_winners = requires { requires !S::Winners::wide; };

// The gradient of pooling, as a gather: S::In is the gradient at the windows. With a stride of 2 a thread
// takes 2 x 2 pixels, which share their windows and whose taps are known at compile time; or 2 x 1, so that
// a warp's stores to global memory leave no gaps.
template <class S, class B>
CUDACONV_INLINE void spread_windows(const B& block) {
  using In = typename S::In;
  using Shape = typename S::Shape;
  using Y = typename S::Y;
  using X = typename S::X;
  constexpr bool in_halves = packs_winners<S>;
  constexpr int tall = Y::stride == 2 ? 2 : 1;
  constexpr int wide = X::stride == 2 && !S::Epilogue::stores_globally ? 2 : 1;
  constexpr int top = tall == 1 ? 0 : Y::start + floor_div(-Y::start, 2) * 2;
  constexpr int left = wide == 1 ? 0 : X::start + floor_div(-X::start, 2) * 2;
  constexpr int across = ceil_div(Shape::width - left, wide);
  constexpr int patches = ceil_div(Shape::height - top, tall) * across;
  constexpr int windows_y = ceil_div(Y::size, Y::stride);
  constexpr int windows_x = ceil_div(X::size, X::stride);
  // Whole strides, added so that the divisions below see no negative number.
  constexpr int lift_y = ceil_div(most(Y::start - top, 0), Y::stride);
  constexpr int lift_x = ceil_div(most(X::start - left, 0), X::stride);

  const Tasks<B, Shape::planes, patches, wide == 2> tasks(block);
#pragma unroll(In::shared ? 1 : 2)
  for (int task = tasks.first; task < tasks.end; task += tasks.step) {
    const Spot own = tasks.spot(task);
    const int patch = own.pixel;
    const int y = top + over(patch, across) * tall;
    const int x = left + modulo(patch, across) * wide;
    const int lifted_y = y - Y::start + lift_y * Y::stride;
    const int lifted_x = x - X::start + lift_x * X::stride;

    Spot at[tall * wide];
    float sums[tall * wide][8] = {};
    Words<4> pairs[tall * wide] = {};
#pragma unroll
    for (int m = 0; m < tall * wide; ++m) {
      const bool row_valid = (top == 0 && Shape::height % tall == 0) || inside(y + m / wide, Shape::height);
      const bool column_valid = (left == 0 && Shape::width % wide == 0) || inside(x + m % wide, Shape::width);
      const bool valid = row_valid && column_valid;
      at[m] = Spot{own.item, own.plane, valid ? (y + m / wide) * Shape::width + x + m % wide : 0, 0, valid};
    }

#pragma unroll(windows_y <= 3 ? windows_y : 1)
    for (int j = 0; j < windows_y; ++j) {
#pragma unroll(windows_x <= 3 ? windows_x : 1)
      for (int k = 0; k < windows_x; ++k) {
        const int row = over(lifted_y, Y::stride) - lift_y - j;
        const int column = over(lifted_x, X::stride) - lift_x - k;
        const bool reaches = wide == 2 || modulo(lifted_x, X::stride) + k * X::stride < X::size;
        const bool exists = reaches && inside(row, In::height) && inside(column, In::width);
        const Spot window{own.item, own.plane, exists ? row * In::width + column : 0};

        float g[8] = {};
        float weight = 1;
        float maxima[8] = {};
        Words<4> packed{};
        Words<4> winners{};
        if constexpr (in_halves) {
          packed = In::words_if(block, window, exists);
          winners = S::Winners::words(block, window);
        } else {
          In::load(block, window, g, exists);
        }
        if constexpr (S::spread == Spread::to_ties) S::Maxima::load(block, window, maxima);
        if constexpr (S::spread == Spread::to_winner && !in_halves) S::Winners::load(block, window, maxima);
        if constexpr (S::spread == Spread::evenly) {
          const int count = clipped_size<Y>(row, Shape::height) * clipped_size<X>(column, Shape::width);
          weight = quotient(1, static_cast<float>(exists ? count : 1));
        }

#pragma unroll
        for (int m = 0; m < tall * wide; ++m) {
          const int ky = (tall == 2 ? m / wide : modulo(lifted_y, Y::stride)) + j * Y::stride;
          const int kx = (wide == 2 ? m % wide : modulo(lifted_x, X::stride)) + k * X::stride;
          if (ky >= Y::size || (wide == 2 && kx >= X::size)) continue;
          if constexpr (in_halves) {
#pragma unroll
            for (int i = 0; i < 4; ++i) {
              const Word share = packed.at[i] & equal_halves(winners.at[i], (ky * X::size + kx) * 0x10001U);
              pairs[m].at[i] = j + k == 0 ? share : add_halves(pairs[m].at[i], share);
            }
          } else if constexpr (S::spread == Spread::to_winner) {
#pragma unroll
            for (int i = 0; i < 8; ++i)
              sums[m][i] += as_word(maxima[i]) == static_cast<Word>(ky * X::size + kx) ? g[i] : 0.0F;
          } else {
            float values[8] = {};
            if constexpr (S::spread == Spread::to_ties) S::Pooled::load(block, at[m], values);
#pragma unroll
            for (int i = 0; i < 8; ++i) sums[m][i] += values[i] == maxima[i] ? weight * g[i] : 0.0F;
          }
        }
      }
    }

    if constexpr (in_halves && S::Epilogue::only_stores_halves) {
#pragma unroll
      for (int m = 0; m < tall * wide; ++m) S::Epilogue::words(block, at[m], pairs[m]);
    } else {
      if constexpr (in_halves) {
#pragma unroll
        for (int m = 0; m < tall * wide; ++m) unpack<In::type>(pairs[m], sums[m]);
      }
      S::Epilogue::apply(block, at, sums);
    }
  }
}

// The sum of `Size` values from `first`, cut at a multiple of Size so that overlapping windows share their
// parts.
template <int Size, int N>
CUDACONV_INLINE float sum_of_window(const float (&values)[N], int first) {
  const int cut = (first / Size + 1) * Size;
  float before = values[cut - 1];
#pragma unroll
  for (int k = 2; k <= Size; ++k) {
    if (cut - k >= first) before += values[cut - k];
  }
  if (first % Size == 0) return before;
  float after = values[cut];
#pragma unroll
  for (int k = 1; k < Size; ++k) {
    if (cut + k < first + Size) after += values[cut + k];
  }
  return before + after;
}

// The whole gradient of a norm over at most 9 channels, from S::In at its output and its input S::Normed.
// Working the denominators out again costs less than keeping them in float32.
template <class S, class B>
CUDACONV_INLINE void channel_norm_gradient(const B& block) {
  constexpr int before = S::size / 2;
  constexpr int after = S::size - 1 - before;
  for_each_vector<S>(block, [&](const Spot& at, int, int, float (&values)[8]) {
    float x[3][8];
    float g[3][8];
#pragma unroll
    for (int p = 0; p < 3; ++p) {
      const Spot near{at.item, at.plane + p - 1, at.pixel};
      S::Normed::load(block, near, x[p], p == 1 || inside(near.plane, S::Shape::planes));
      S::In::load(block, near, g[p], p == 1 || inside(near.plane, S::Shape::planes));
    }
    float squares[24];
#pragma unroll
    for (int i = 0; i < 24; ++i) squares[i] = x[i / 8][i % 8] * x[i / 8][i % 8];
    float terms[24] = {};
#pragma unroll
    for (int i = 8 - after; i < 16 + before; ++i) {
      const float denominator = S::offset + S::scale * sum_of_window<S::size>(squares, i - before);
      const float share = g[i / 8][i % 8] * power(denominator, -S::exponent - 1);
      terms[i] = share * x[i / 8][i % 8];
      if (i / 8 == 1) values[i % 8] = share * denominator;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i)
      values[i] -= 2 * S::exponent * S::scale * x[1][i] * sum_of_window<S::size>(terms, 8 + i - after);
  });
}

// For each channel c, the sum over [c + S::start, c + S::start + S::size), or over its block of S::size.
template <class S, class B>
CUDACONV_INLINE void sum_channels(const B& block) {
  using In = typename S::In;
  const auto term = [](float value) { return S::squares ? value * value : value; };
  for_each_vector<S>(block, [&](const Spot& at, int, int, float (&sums)[8]) {
    if constexpr (!S::blocked && S::size <= 17) {
      constexpr int first = floor_div(S::start, 8);
      constexpr int planes = (S::start + S::size + 6) / 8 - first + 1;
      float near[planes][8];
#pragma unroll
      for (int p = 0; p < planes; ++p) {
        const int plane = at.plane + first + p;
        In::load(block, Spot{at.item, plane, at.pixel}, near[p], inside(plane, In::planes));
      }
      float terms[planes * 8];
#pragma unroll
      for (int k = 0; k < planes * 8; ++k) terms[k] = term(near[k / 8][k % 8]);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] = sum_of_window<S::size>(terms, i + S::start - 8 * first);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int channel = at.channel() + i;
        const int begin = S::blocked ? channel - modulo(channel, S::size) : channel + S::start;
        sums[i] = 0;
#pragma unroll 1
        for (int k = most(begin, 0); k < least(begin + S::size, In::channels); ++k) {
          sums[i] += term(In::element(block, at.item, k, at.pixel));
        }
      }
    }
  });
}

}  // namespace cudaconv::kernels
