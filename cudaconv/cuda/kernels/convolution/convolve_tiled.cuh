// A convolution, or (S::backward) the gradient at its input, as one product over the whole minibatch.
// A block keeps S::planes planes of the result, and takes every S::splits-th tile of pixels.
//
//                       16 channels at one tap       S::planes planes          S::planes planes
//                      +----------------------+    +------------------+      +------------------+
//   8 S::strips x 16   | pixels, by ldmatrix  |  x | weights, read in | adds | sums, registers  |
//   pixels             +----------------------+    | shared memory    |  to  +------------------+
//                                                  +------------------+
//
// A turn brings the weights of S::pairs pairs of planes and S::columns columns of taps. The first turn of
// those pairs also brings their pixels; see footprint.cuh. With S::phased, a strided gradient keeps sums for
// each phase of the stride, so that no product is with zeros. S::resident weights come with the first tile,
// and stay. Needs: S::In laid out by plane, and planes that
// lie within one group.
#pragma once

#include "cudaconv/cuda/kernels/common/fragments.cuh"
#include "cudaconv/cuda/kernels/common/pipeline.cuh"
#include "cudaconv/cuda/kernels/convolution/footprint.cuh"
#include "cudaconv/cuda/kernels/convolution/tile_results.cuh"

namespace cudaconv::kernels {

template <class S, class B>
struct TileLoads {
  using Shape = typename Places<S>::Shape;
  using F = Footprint<S, Shape, S::pooled, S::phased>;
  using P = Product<S, S::Y::size>;
  static constexpr int tile_pixels = B::warps * S::strips * 16;
  static constexpr int plane_tiles = ceil_div(Shape::planes, S::planes);
  static constexpr int parts = S::X::size / S::columns;  // the turns of a chunk
  static constexpr int chunks = P::pairs / S::pairs;
  static constexpr int halves = 2 * S::pairs;
  static constexpr int half_bytes = S::planes * S::Y::size * 128;
  static constexpr int weight_bytes = S::columns * halves * half_bytes;
  // A fully connected layer's gradient makes do with the forward copy, where a plane's halves lie together.
  static constexpr bool by_planes = S::backward && !S::by_filters;
  static constexpr int half_stride = by_planes ? 128 : half_bytes;
  static constexpr int plane_stride = (by_planes ? halves : S::Y::size) * 128;
  static constexpr int input_buffers = ceil_div(S::depth - 1, parts) + 1;

  static constexpr int weight_buffers = S::resident ? chunks * parts : S::depth;

  const B& block;
  int first_plane;
  int split;
  int tiles;
  int turns;

  CUDACONV_INLINE explicit TileLoads(const B& given)
      : block(given),
        first_plane(modulo(given.item, plane_tiles) * S::planes),
        split(over(given.item, plane_tiles)),
        tiles(ceil_div(given.arguments.cases * Shape::pixels, tile_pixels)),
        turns(ceil_div(tiles - split, S::splits) * chunks * parts) {}

  [[nodiscard]] CUDACONV_INLINE int first_pixel(int turn) const {
    return in_order<S>(block, split + over(turn, chunks * parts) * S::splits, tiles) * tile_pixels;
  }
  CUDACONV_INLINE static int weights(int turn) {
    return kFirstBuffer + modulo(turn, weight_buffers) * weight_bytes;
  }
  CUDACONV_INLINE static int inputs(int turn) {
    return kFirstBuffer + weight_buffers * weight_bytes +
           modulo(over(turn, parts), input_buffers) * halves * F::plane_bytes;
  }

  using InputRuns = Runs<halves, F::vectors>;
  static constexpr int run_bytes = by_planes ? plane_stride : half_bytes;
  using WeightRuns = Runs<weight_bytes / run_bytes, run_bytes / 16>;
  static constexpr int rounds = InputRuns::rounds + WeightRuns::rounds;

  [[nodiscard]] CUDACONV_INLINE bool has_turn(int turn) const { return turn < turns; }

  template <class Copy>
  CUDACONV_INLINE void for_each_vector(int turn, Copy copy) const {
    const int first_pair = modulo(over(turn, parts), chunks) * S::pairs;
    const int group = P::group_of(first_plane);
    if (modulo(turn, parts) == 0) {
      const int start = F::start(first_pixel(turn));
      const auto input = [&](int half, int index) {
        return F::vector_of(block, start, P::input_plane(group, first_pair, 0) + half,
                            inputs(turn) + half * F::plane_bytes, index);
      };
      InputRuns::visit(0, input, copy);
    }
    if (S::resident && turn >= weight_buffers) return;
    const char* from = S::Weights::base(block) + P::matrix(group, first_plane, first_pair, 0) +
                       modulo(turn, parts) * S::columns * P::Packed::tap_bytes;
    const auto weight = [&](int run, int index) {
      const int offset =
          by_planes ? run * P::matrix(0, 1, 0, 0)
                    : over(run, halves) * P::Packed::tap_bytes + modulo(run, halves) * P::matrix(0, 0, 0, 1);
      const int plane = by_planes ? run : over(index, S::Y::size * 8);
      return Copied{weights(turn) + run * run_bytes + index * 16, from + (offset + index * 16),
                    Shape::planes % S::planes == 0 || first_plane + plane < Shape::planes};
    };
    WeightRuns::visit(InputRuns::rounds, weight, copy);
  }

  template <int Step, class Copy>
  CUDACONV_INLINE void for_each_piece(int turn, int first, Copy copy) const {
    const int first_pair = modulo(over(turn, parts), chunks) * S::pairs;
    const int group = P::group_of(first_plane);
    const int plane = P::input_plane(group, first_pair, 0);
    // Where one tile takes the whole minibatch of a vector, a chunk's planes need only one copy.
    if constexpr (S::In::pixels == 1 && Shape::pixels == 1 && P::taps == 1 && S::Y::start == 0 &&
                  S::X::start == 0 && ceil_div(B::minibatch, 8) * 8 == tile_pixels) {
      if (first == 0) {
        copy(inputs(turn), S::In::base(block) + S::In::unit(plane, 0),
             least(halves, S::In::planes - plane) * F::plane_bytes);
      }
    } else if (modulo(turn, parts) == 0) {
      F::template copy_planes<Step>(block, F::start(first_pixel(turn)), plane, halves, inputs(turn), first,
                                    copy);
    }
    if (S::resident && turn >= weight_buffers) return;
    const int planes = least(S::planes, Shape::planes - first_plane);
    const char* from = S::Weights::base(block) + P::matrix(group, first_plane, first_pair, 0);
    if constexpr (by_planes) {
      const Pieces pieces{planes, weights(turn), plane_stride, from, P::matrix(0, 1, 0, 0), plane_stride};
      pieces.copy_share<Step>(Step - 1 - first, copy);
    } else {
#pragma unroll
      for (int column = 0; column < S::columns; ++column) {
        const Pieces pieces{halves,
                            weights(turn) + column * halves * half_bytes,
                            half_bytes,
                            from + (modulo(turn, parts) * S::columns + column) * P::Packed::tap_bytes,
                            P::matrix(0, 0, 0, 1),
                            planes * S::Y::size * 128};
        pieces.copy_share<Step>(modulo(Step - 1 - first + column * (Step - halves % Step), Step), copy);
      }
    }
  }
};

// A producer warp's part.
template <class S, class B>
CUDACONV_INLINE void produce_tiles(const B& block) {
  using L = TileLoads<S, B>;
  constexpr int producers = kProducerWarps - (S::staged_depth > 0 ? 1 : 0);
  const L loads(block);
  const int producer = producer_index();
  if (producer < producers) {
    Pipeline<S, L>{loads}.template produce<producers>(producer);
  } else if constexpr (S::staged_depth > 0) {
    if (!is_elected()) return;
#pragma unroll 1
    for (int turn = 0, staged_turn = 0; turn < loads.turns; turn += L::chunks * L::parts)
      StagedOperands<S>::produce(block, loads.first_plane, loads.first_pixel(turn), staged_turn);
  }
}

template <class S, class B>
CUDACONV_INLINE void convolve_tiled(const B& block) {
  using L = TileLoads<S, B>;
  using F = typename L::F;
  constexpr int rows = S::Y::size;
  const L loads(block);
  Pipeline<S, L> pipeline{loads};
  TileResults<S, B> results{block, loads.first_plane};
  const int half = over(lane_index(), 16);
  if constexpr (S::staged_depth > 0) StagedOperands<S>::Buffers::open();
  pipeline.open();
  // If it saw that this is 1, the compiler would spread the epilogue among all the taps' products, and spill.
  constexpr bool hidden = !S::warpgroups && L::chunks * L::parts == 1 && L::P::taps > 1;
  const int tile_turns = hidden ? least(block.arguments.cases, 1) : L::chunks * L::parts;

#pragma unroll 1
  for (int turn = 0; turn < loads.turns;) {
    const int start = F::start(loads.first_pixel(turn));
    const int first_pixel = loads.first_pixel(turn) + warp_index() * S::strips * 16;
    // For the row that this lane names to ldmatrix: where its window starts, and which taps it reaches.
    int windows[S::strips];
    Word reached[S::strips] = {};
#pragma unroll
    for (int strip = 0; strip < S::strips; ++strip) {
      const typename F::At at(first_pixel + strip * 16 + modulo(lane_index(), 16));
      windows[strip] = (F::number(at) - start) * 16 + half * F::plane_bytes;
#pragma unroll
      for (int ky = 0; ky < rows; ++ky) reached[strip] |= F::Y::reaches(at.y, ky) ? 1U << ky : 0;
#pragma unroll
      for (int kx = 0; kx < S::X::size; ++kx) reached[strip] |= F::X::reaches(at.x, kx) ? 0x10000U << kx : 0;
      if (at.item >= block.arguments.cases) reached[strip] = 0;
    }
    results.prefetch(first_pixel);

    float sums[Places<S>::phases][S::strips * S::planes][4] = {};
    // A phase without taps keeps its zeros, which then need no registers.
    const auto pin_sums = [&] {
#pragma unroll
      for (int phase = 0; phase < Places<S>::phases; ++phase) {
        if (S::warpgroups && F::Y::has_taps(phase / Places<S>::across) &&
            F::X::has_taps(phase % Places<S>::across))
          pin(sums[phase]);
      }
    };
    pin_sums();
#pragma unroll 1
    for (int own = 0; own < tile_turns; ++own, ++turn) {
      pipeline.acquire(turn);
      // Otherwise each strip would keep a register for each tap.
      Word missed[S::strips];
#pragma unroll
      for (int strip = 0; strip < S::strips; ++strip)
        missed[strip] = static_cast<Word>(afresh(static_cast<int>(~reached[strip])));
#pragma unroll
      for (int step = 0; step < S::columns * S::pairs * rows; ++step) {
        const int ky = step % rows;
        const int pair = step / rows % S::pairs;
        const int kx = modulo(own, L::parts) * S::columns + step / rows / S::pairs;
        const Word tap = 1U << ky | 0x10000U << kx;
        const bool exists = L::P::exists((over(own, L::parts) * S::pairs + pair) * 2 + half);
        const int shift = L::inputs(turn) + pair * 2 * F::plane_bytes + F::tap_bytes(ky, kx);
        int offsets[S::strips];
#pragma unroll
        for (int strip = 0; strip < S::strips; ++strip)
          offsets[strip] = or_zeros(windows[strip] + shift, exists && (missed[strip] & tap) == 0);
        const int phase = F::Y::phase(ky) * Places<S>::across + F::X::phase(step / rows / S::pairs);
        pipeline.template multiply<false, !S::backward>(sums[phase], offsets, L::weights(turn),
                                                        step / rows * 2 * L::half_stride + ky * 128,
                                                        L::half_stride, L::plane_stride);
      }
      pipeline.release(turn);
    }
    pin_sums();
    results.finish(first_pixel, sums);
  }
  results.write_totals(loads.split);
}

}  // namespace cudaconv::kernels
