// The pixels that a run of a convolution's results depends on, and their copy in shared memory.
//
// The tiled kernels number the minibatch's pixels straight through, case after case, so small images waste no
// rows of a product. In a tensor laid out by plane, the inputs of a run are then a run too, a little longer:
//
//   one plane of S::In    ......[ S::lead | the run's own inputs | two more rows for a 3x3 filter ]......
//
// It is copied once for all taps, each of which is a shifted view. Where rows are longer than the run, each
// row of taps gets a segment of its own instead.
#pragma once

#include "cudaconv/cuda/kernels/common/pipeline.cuh"

namespace cudaconv::kernels {

// Along one axis, the result at `place` reads the operand at first(place) + shift(tap), if it reaches that.
// A strided gradient reaches it at few taps. If `Phased`, a place is instead a run of A::stride results, and
// each tap belongs to one of those.
template <class A, int Extent, bool Backward, bool Phased>
struct Taps {
  static constexpr int reach = (A::size - 1) * A::dilation;
  static constexpr int last = floor_div(A::start + reach, A::stride);
  static constexpr int span =
      Phased ? last - floor_div(A::start, A::stride) + 1 : reach / (Backward ? A::stride : 1) + 1;
  // Whole strides, added so that the divisions see no negative number.
  static constexpr int lift = ceil_div(most(A::start, 0), A::stride);

  CUDACONV_INLINE static int lifted(int place) { return place - A::start + lift * A::stride; }
  CUDACONV_INLINE static int first(int place) {
    if constexpr (Phased) return place - last;
    return Backward ? over(lifted(place), A::stride) - lift - (span - 1) : A::input(place, 0);
  }
  CUDACONV_INLINE static int shift(int tap) {
    if constexpr (Phased) return last - floor_div(A::input(0, tap), A::stride);
    return Backward ? span - 1 - over(tap * A::dilation, A::stride) : tap * A::dilation;
  }
  CUDACONV_INLINE static constexpr int phase(int tap) {
    const int place = A::start + tap * A::dilation;
    return Phased ? place - floor_div(place, A::stride) * A::stride : 0;
  }
  CUDACONV_INLINE static constexpr bool has_taps(int wanted) {
    bool found = false;
#pragma unroll
    for (int tap = 0; tap < A::size; ++tap) found = found || phase(tap) == wanted;
    return found;
  }
  CUDACONV_INLINE static bool reaches(int place, int tap) {
    return inside(first(place) + shift(tap), Extent) &&
           (!Backward || Phased || modulo(lifted(place), A::stride) == modulo(tap * A::dilation, A::stride));
  }
};

// The places of a tiled convolution's results, each of which has `down` by `across` phases.
template <class S>
struct Places {
  static constexpr int down = S::phased ? S::Y::stride : 1;
  static constexpr int across = S::phased ? S::X::stride : 1;
  static constexpr int phases = down * across;
  using Shape =
      Dims<S::Result::channels, ceil_div(S::Result::height, down), ceil_div(S::Result::width, across)>;
};

// The pixel with this number. If `Pooled`, 16 numbers are four 2x2 windows: their tops, then their bottoms.
template <class Shape, bool Pooled>
struct Position {
  int item;
  int y;
  int x;

  CUDACONV_INLINE explicit Position(int number) {
    constexpr int side = Pooled ? 2 : 1;
    const int unit = Pooled ? over(number, 16) * 4 + over(modulo(number, 8), 2) : number;
    const int within = modulo(unit, Shape::pixels / side / side);
    item = over(unit, Shape::pixels / side / side);
    y = over(within, Shape::width / side) * side + modulo(over(number, 8), side);
    x = modulo(within, Shape::width / side) * side + modulo(number, side);
  }
};

template <class S, class Shape, bool Pooled, bool Phased = false>
struct Footprint {
  using In = typename S::In;
  using Y = Taps<typename S::Y, In::height, S::backward, Phased>;
  using X = Taps<typename S::X, In::width, S::backward, Phased>;
  using At = Position<Shape, Pooled>;
  static constexpr int segments = S::length < In::width ? Y::span : 1;
  static constexpr int pitch = least(S::length, In::width);
  static constexpr int vectors = (Y::span - 1) * pitch + S::length;
  static constexpr int plane_bytes = ceil_div(vectors, 8) * 128;

  // Of the input that is first in the window.
  CUDACONV_INLINE static int number(const At& at) {
    return at.item * In::pixels + Y::first(at.y) * In::width + X::first(at.x);
  }
  CUDACONV_INLINE static int start(int first_result) { return number(At(first_result)) - S::lead; }
  CUDACONV_INLINE static int tap_bytes(int ky, int kx) { return (Y::shift(ky) * pitch + X::shift(kx)) * 16; }

  // Vector `index` of the copy of `plane`, which starts at `to`.
  template <class B>
  CUDACONV_INLINE static Copied vector_of(const B& block, int start, int plane, int to, int index) {
    const int pixel = start + (segments == 1 ? index : over(index, pitch) * In::width + modulo(index, pitch));
    return {to + index * 16, In::base(block) + In::unit(plane, pixel),
            plane < In::planes && inside(pixel, block.arguments.cases * In::pixels)};
  }

  // Copies a share of `count` planes, as far as the tensor and the minibatch have them.
  template <int Step, class B, class F>
  CUDACONV_INLINE static void copy_planes(const B& block, int start, int first_plane, int count, int to,
                                          int first, F copy) {
#pragma unroll 1
    for (int segment = 0; segment < segments; ++segment) {
      const int wanted = start + segment * In::width;
      const int begin = most(wanted, 0);
      const int end = least(wanted + (segments == 1 ? vectors : pitch), block.arguments.cases * In::pixels);
      if (begin >= end) continue;
      const Pieces planes{least(count, In::planes - first_plane),
                          to + (segment * pitch + begin - wanted) * 16,
                          plane_bytes,
                          In::base(block) + In::unit(first_plane, begin),
                          In::unit_stride,
                          (end - begin) * 16};
      planes.copy_share<Step>(segments == 1 ? first : modulo(first + segment * count, Step), copy);
    }
  }
};

}  // namespace cudaconv::kernels
