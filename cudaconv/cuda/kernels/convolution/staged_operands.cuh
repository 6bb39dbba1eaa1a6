// What a tiled convolution's epilogue reads, such as a residual or the input of a norm. Loads straight from
// global memory would leave eight warps waiting and the memory idle by turns, so a producer warp brings these
// tensors ahead of time, through a ring of its own: S::staged_depth buffers of S::staged_planes planes each.
#pragma once

#include "cudaconv/cuda/kernels/common/epilogue.cuh"
#include "cudaconv/cuda/kernels/convolution/footprint.cuh"

namespace cudaconv::kernels {

// Stands in for the tile `From`, whose buffers start at `Offset`.
template <class From, int Offset>
struct Staged : Dims<From::channels, From::height, From::width> {
  using Source = From;
  static constexpr Element type = From::type;

  CUDACONV_INLINE static int offset(int vector) { return Offset + vector * From::vector_bytes; }
  template <int N, class B>
  CUDACONV_INLINE static void load(const B&, const Spot& at, float (&values)[N]) {
    From::read(shared_memory() + offset(at.staged), at.within, values);
  }
  template <class B>
  CUDACONV_INLINE static void prefetch(const B&, const Spot&) {}
};

// S::Sources lists the Staged tiles. A buffer holds a run of S::staged_pixels in each plane: those of a tile,
// or with phases the whole rows that it touches.
template <class S>
struct StagedOperands {
  using Shape = typename S::Shape;
  using Buffers = Ring<S::depth, most(S::staged_depth, 1)>;

  CUDACONV_INLINE static int first_vector(int turn) {
    return Buffers::slot(turn) * S::staged_planes * S::staged_pixels;
  }
  // Bulk copies of Signs move 16 pixels at a time.
  CUDACONV_INLINE static int first_pixel(int first_place) {
    if constexpr (!S::phased) return first_place;
    const Position<typename Places<S>::Shape, false> at(first_place);
    return over(at.item * Shape::pixels + at.y * Places<S>::down * Shape::width, 16) * 16;
  }

  // `turn` counts the buffers that have been filled.
  template <class B>
  CUDACONV_INLINE static void produce(const B& block, int first_plane, int first_place, int& turn) {
    const int start = first_pixel(first_place);
    const int pixels = least(S::staged_pixels, block.arguments.cases * Shape::pixels - start);
#pragma unroll 1
    for (int first = 0; first < S::planes; first += S::staged_planes, ++turn) {
      const int barrier = Buffers::reclaim(turn);
      const int planes =
          most(least(S::staged_planes, least(S::planes, Shape::planes - first_plane) - first), 0);
      int announced = 0;
      S::Sources::visit([&]<class To>(To) {
        using From = typename To::Source;
        const char* from = From::base(block) + From::unit(first_plane + first, start);
        const int bytes = ceil_div(pixels * From::vector_bytes, 16) * 16;
#pragma unroll
        for (int plane = 0; plane < S::staged_planes; ++plane) {
          if (plane < planes)
            copy_bulk(To::offset(first_vector(turn) + plane * S::staged_pixels), from + From::unit(plane, 0),
                      bytes, barrier);
        }
        announced += planes * bytes;
      });
      // Every barrier of the kernel expects as many arrivals as the other ring has producers.
      arrive(barrier, kProducerWarps - 2);
      arrive_announcing(barrier, announced);
    }
  }
};

}  // namespace cudaconv::kernels
