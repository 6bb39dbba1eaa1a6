// A convolution's weight gradient as one product over the minibatch's pixels, S::run of them a turn.
// A unit is one plane of the input at one tap. A block keeps the sums of 16 S::strips units and S::planes
// planes of filters, over one of S::splits shares of the pixels.
//
//                           16 pixels             S::planes planes
//                      +------------------+    +--------------------+
//   2 units of a warp  | input, shifted   |  x | gradient, read in  |
//                      | and transposed   |    | shared memory      |
//                      +------------------+    +--------------------+
//
// With S::updates the sums are the whole gradient, and go straight into the weights.
// Needs: both tensors laid out by plane, and planes of filters that lie within one group.
#pragma once

#include "cudaconv/cuda/kernels/common/fragments.cuh"
#include "cudaconv/cuda/kernels/common/pipeline.cuh"
#include "cudaconv/cuda/kernels/convolution/footprint.cuh"
#include "cudaconv/cuda/kernels/update/update.cuh"

namespace cudaconv::kernels {

template <class S, class B>
struct RunLoads {
  using G = typename S::Gradient;
  using F = Footprint<S, G, false>;
  static constexpr int taps = S::Y::size * S::X::size;
  static constexpr int channels = S::channels / S::groups;
  static constexpr int units = ceil_div(channels, 8) * taps;
  static constexpr int block_units = 2 * B::warps * S::strips;
  static constexpr int unit_blocks = ceil_div(units, block_units);
  static constexpr int weight_blocks = unit_blocks * ceil_div(G::planes, S::planes);
  static constexpr int gradient_bytes = S::planes * S::run * 16;

  const B& block;
  int split;
  int first_unit;
  int first_plane;
  int turns;

  CUDACONV_INLINE RunLoads(const B& given, int own_block)
      : block(given),
        split(over(own_block, weight_blocks)),
        first_unit(modulo(own_block, unit_blocks) * block_units),
        first_plane(over(modulo(own_block, weight_blocks), unit_blocks) * S::planes),
        turns(ceil_div(ceil_div(given.arguments.cases * G::pixels, S::run) - split, S::splits)) {}

  [[nodiscard]] CUDACONV_INLINE int first_pixel(int turn) const {
    return (split + turn * S::splits) * S::run;
  }
  CUDACONV_INLINE static int buffer(int turn) {
    return kFirstBuffer + modulo(turn, S::depth) * (gradient_bytes + S::input_planes * F::plane_bytes);
  }

  [[nodiscard]] CUDACONV_INLINE int first_input() const {
    const int group = S::groups == 1 ? 0 : over(first_plane * 8, S::filters / S::groups);
    return group * (channels / 8) + over(first_unit, taps);
  }

  using GradientRuns = Runs<S::planes, S::run>;
  using InputRuns = Runs<S::input_planes, F::vectors>;
  static constexpr int rounds = GradientRuns::rounds + InputRuns::rounds;

  [[nodiscard]] CUDACONV_INLINE bool has_turn(int turn) const { return turn < turns; }

  template <class Copy>
  CUDACONV_INLINE void for_each_vector(int turn, Copy copy) const {
    const int pixel = first_pixel(turn);
    const int start = F::start(pixel);
    const auto gradient = [&](int plane, int index) {
      const bool is_own = pixel + index < block.arguments.cases * G::pixels;
      return Copied{
          buffer(turn) + (plane * S::run + index) * 16,
          is_own ? G::base(block) + G::unit(first_plane + plane, pixel + index) : S::Zeros::base(block),
          G::planes % S::planes == 0 || first_plane + plane < G::planes};
    };
    const auto input = [&](int plane, int index) {
      return F::vector_of(block, start, first_input() + plane,
                          buffer(turn) + gradient_bytes + plane * F::plane_bytes, index);
    };
    GradientRuns::visit(0, gradient, copy);
    InputRuns::visit(GradientRuns::rounds, input, copy);
  }

  template <int Step, class Copy>
  CUDACONV_INLINE void for_each_piece(int turn, int first, Copy copy) const {
    const int pixel = first_pixel(turn);
    const int bytes = least(S::run, block.arguments.cases * G::pixels - pixel) * 16;
    const int planes = least(S::planes, G::planes - first_plane);
    const Pieces gradients{planes,         buffer(turn),
                           S::run * 16,    G::base(block) + G::unit(first_plane, pixel),
                           G::unit_stride, bytes};
    gradients.copy_share<Step>(first, copy);
    // What lay there before might not be finite, and so not vanish when multiplied by zeros.
    if (bytes < S::run * 16) {
#pragma unroll 1
      for (int plane = first; plane < planes; plane += Step)
        copy(buffer(turn) + plane * S::run * 16 + bytes, S::Zeros::base(block), S::run * 16 - bytes);
    }
    const int inputs = over(least(first_unit + block_units, units) - 1, taps) + 1 - over(first_unit, taps);
    F::template copy_planes<Step>(block, F::start(pixel), first_input(), inputs,
                                  buffer(turn) + gradient_bytes, Step - 1 - first, copy);
  }
};

// A producer warp's part.
template <class S, class B>
CUDACONV_INLINE void produce_runs(const B& block, int own_block) {
  Pipeline<S, RunLoads<S, B>>{RunLoads<S, B>(block, own_block)}.template produce<kProducerWarps>(
      producer_index());
}

template <class S, class B>
CUDACONV_INLINE void weight_gradient_tiled(const B& block, int own_block) {
  using L = RunLoads<S, B>;
  using F = typename L::F;
  const L loads(block, own_block);
  Pipeline<S, L> pipeline{loads};
  const auto unit_of = [&](int strip, int half) {
    return loads.first_unit + (strip * B::warps + warp_index()) * 2 + half;
  };
  pipeline.open();

  // Of the unit whose rows this lane names to ldmatrix.
  int ky[S::strips];
  int kx[S::strips];
  int shifts[S::strips];
#pragma unroll
  for (int strip = 0; strip < S::strips; ++strip) {
    const int unit = least(unit_of(strip, modulo(over(lane_index(), 8), 2)), L::units - 1);
    ky[strip] = over(modulo(unit, L::taps), S::X::size);
    kx[strip] = modulo(unit, S::X::size);
    shifts[strip] = L::gradient_bytes +
                    (over(unit, L::taps) - over(loads.first_unit, L::taps)) * F::plane_bytes +
                    F::tap_bytes(ky[strip], kx[strip]);
  }

  float sums[S::strips * S::planes][4] = {};
  if constexpr (S::warpgroups) pin(sums);
#pragma unroll 1
  for (int turn = 0; turn < loads.turns; ++turn) {
    const int origin = L::buffer(turn) - F::start(loads.first_pixel(turn)) * 16;
    const int own_pixel = loads.first_pixel(turn) + over(lane_index(), 16) * 8 + modulo(lane_index(), 8);
    int offsets[S::strips];
    const auto find_rows = [&](int step) {
      const typename F::At at(own_pixel + step * 16);
#pragma unroll
      for (int strip = 0; strip < S::strips; ++strip) {
        const bool valid = at.item < block.arguments.cases && F::Y::reaches(at.y, ky[strip]) &&
                           F::X::reaches(at.x, kx[strip]);
        offsets[strip] = or_zeros(origin + F::number(at) * 16 + shifts[strip], valid);
      }
    };
    find_rows(0);
    pipeline.acquire(turn);
#pragma unroll 2
    for (int step = 0; step < S::run / 16; ++step) {
      pipeline.template multiply<true, true>(sums, offsets, L::buffer(turn), step * 256, 128, S::run * 16);
      find_rows(step + 1);
    }
    pipeline.release(turn);
  }
  if constexpr (S::warpgroups) pin(sums);

#pragma unroll
  for (int m = 0; m < 2 * S::strips; ++m) {
    const int unit = unit_of(m / 2, m % 2);
    const int channel = over(unit, L::taps) * 8;
    const int first = (modulo(unit, L::taps) * L::channels + channel) * S::filters;
    const auto pair_of = [&](int n) { return &sums[m / 2 * S::planes + n][m % 2 * 2]; };
    if constexpr (S::updates) {
      update_rows<typename S::Update, 1, S::planes>(block, first, L::channels - channel, loads.first_plane,
                                                    [&](int, int n) { return pair_of(n); });
    } else if constexpr (S::has_folded) {
      const int row = S::Folded::own_row(modulo(unit, L::taps), channel + over(lane_index(), 4));
      float* partials = S::Partials::template as<float>(block) +
                        (loads.split * S::Folded::own_rows + most(row, 0)) * S::filters;
#pragma unroll
      for (int n = 0; n < S::planes; ++n) {
        if (row >= 0)
          store_filter_pair<S::filters>(partials, (loads.first_plane + n) * 8 + modulo(lane_index(), 4) * 2,
                                        pair_of(n));
      }
    } else if constexpr (S::has_merged) {
      const long long rows = (loads.split * L::taps + modulo(unit, L::taps)) * S::own_channels;
      float* partials = S::Partials::template as<float>(block) + rows * S::filters;
#pragma unroll
      for (int i = 0; i < 2 * S::planes; ++i) {
        const int filter = (loads.first_plane + i / 2) * 8 + modulo(lane_index(), 4) * 2 + i % 2;
        const int row = channel + over(lane_index(), 4) - first_own_channel<S, L::channels>(filter);
        if (filter < S::filters && inside(row, S::own_channels))
          partials[row * S::filters + filter] = pair_of(i / 2)[i % 2];
      }
    } else {
      float* partials = S::Partials::template as<float>(block) +
                        static_cast<long long>(loads.split) * L::taps * L::channels * S::filters;
      store_rows<S::filters, S::planes>(partials + first, L::channels - channel, loads.first_plane, pair_of);
    }
  }
}

}  // namespace cudaconv::kernels
