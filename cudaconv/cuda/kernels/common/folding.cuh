// A strided convolution of a thin image is one of stride 1 on blocks of pixels, folded into the channels.
// That wastes few of the 16 channels that tensor cores reduce, and stores no pixel twice.
//
//   folded[y][x][(dy * X::stride + dx) * channels + c] = image[Y::input(y, dy)][X::input(x, dx)][c]
//
// The filter is folded likewise, and padded with zeros to whole blocks.
#pragma once

#include "cudaconv/cuda/kernels/common/tile.cuh"

namespace cudaconv::kernels {

// S has the layer's own axes and channels.
template <class S>
struct Folding {
  using Y = typename S::Y;
  using X = typename S::X;
  static constexpr int channels = S::channels * Y::stride * X::stride;
  static constexpr long long own_rows = Y::size * X::size * S::channels;
  static constexpr int columns = ceil_div(X::size, X::stride);

  // A row of weights is numbered tap * channels + channel, in either form.
  CUDACONV_INLINE static int folded_row(int row) {
    const int ky = over(row, S::channels * X::size);
    const int kx = modulo(over(row, S::channels), X::size);
    const int tap = over(ky, Y::stride) * columns + over(kx, X::stride);
    return tap * channels + (modulo(ky, Y::stride) * X::stride + modulo(kx, X::stride)) * S::channels +
           modulo(row, S::channels);
  }
  // Negative for the padding.
  CUDACONV_INLINE static int own_row(int tap, int channel) {
    const int ky = over(tap, columns) * Y::stride + over(channel, S::channels * X::stride);
    const int kx = modulo(tap, columns) * X::stride + modulo(over(channel, S::channels), X::stride);
    const bool exists = channel < channels && ky < Y::size && kx < X::size;
    return exists ? (ky * X::size + kx) * S::channels + modulo(channel, S::channels) : -1;
  }

  // Makes the stage's result from pixel_at(y, x, values), over an image of one plane.
  template <class Stage, class Image, class B, class F>
  CUDACONV_INLINE static void fold(const B& block, F pixel_at) {
    using Shape = typename Stage::Shape;
#pragma unroll 1
    for (int pixel = B::worker(); pixel < Shape::pixels; pixel += B::workers) {
      float folded[Shape::planes][8] = {};
#pragma unroll
      for (int tap = 0; tap < Y::stride * X::stride; ++tap) {
        const int y = Y::input(over(pixel, Shape::width), tap / X::stride);
        const int x = X::input(modulo(pixel, Shape::width), tap % X::stride);
        float values[8];
        pixel_at(clamped(y, Image::height), clamped(x, Image::width), values);
#pragma unroll
        for (int c = 0; c < S::channels; ++c) {
          const int channel = tap * S::channels + c;
          folded[channel / 8][channel % 8] =
              inside(y, Image::height) && inside(x, Image::width) ? values[c] : 0.0F;
        }
      }
      Spot at[Shape::planes];
#pragma unroll
      for (int plane = 0; plane < Shape::planes; ++plane) at[plane] = {block.item, plane, pixel};
      Stage::Epilogue::apply(block, at, folded);
    }
  }
};

template <class S, class B>
CUDACONV_INLINE void fold(const B& block) {
  using In = typename S::In;
  S::Folded::template fold<S, In>(block, [&](int y, int x, float (&values)[8]) {
    In::load(block, Spot{block.item, 0, y * In::width + x}, values);
  });
}

}  // namespace cudaconv::kernels
