// What becomes of a tiled convolution's sums: S::Epilogue; with S::pooled, 2x2 max pooling and
// S::AfterPooling; and with S::totals, sums over the minibatch for each channel.
#pragma once

#include "cudaconv/cuda/kernels/common/epilogue.cuh"
#include "cudaconv/cuda/kernels/common/totals.cuh"
#include "cudaconv/cuda/kernels/convolution/footprint.cuh"
#include "cudaconv/cuda/kernels/convolution/staged_operands.cuh"

namespace cudaconv::kernels {

template <class S, class B>
struct TileResults {
  using Shape = typename S::Result;
  using At = Position<typename Places<S>::Shape, S::pooled>;
  static constexpr int phases = Places<S>::phases;
  static constexpr int rows = 2 * S::strips * phases;  // in each thread
  // Pooling leaves each of two neighbouring lanes with one of two planes.
  static constexpr int pairing = S::pooled ? 2 : 1;
  // Planes whose loads are in flight together.
  static constexpr int together =
      S::staged_depth > 0 ? S::staged_planes : most((S::warpgroups ? 16 : 8) / rows / pairing, 1) * pairing;
  // Working ahead on later planes may spill. A 1x1 layer, which is mostly epilogue, needs it for speed.
  static constexpr bool in_turn =
      !S::warpgroups && (S::Y::size * S::X::size > 1 || (S::strips > 1 && S::planes > 8));

  const B& block;
  int first_plane;
  int staged_turn = 0;
  // As halve_over_rows leaves them.
  float totals[ceil_div(S::planes, pairing)] = {};

  [[nodiscard]] CUDACONV_INLINE Spot spot(const At& at, int plane, int pixel) const {
    const bool exists = (Shape::planes % S::planes == 0 || first_plane + plane < Shape::planes) &&
                        (S::planes % pairing == 0 || plane < S::planes);
    Spot found{least(at.item, block.arguments.cases - 1), exists ? first_plane + plane : 0, pixel,
               modulo(lane_index(), 4) * 2, exists && at.item < block.arguments.cases};
    // A fully connected layer's gradient has the planes of all its input's pixels in a row.
    if constexpr (Shape::pixels < S::Shape::pixels) {
      found.pixel = over(found.plane, S::Shape::planes);
      found.plane = modulo(found.plane, S::Shape::planes);
    }
    return found;
  }

  // Before any pooling.
  [[nodiscard]] CUDACONV_INLINE Spot result_at(int number, int phase, int plane) const {
    const At at(number);
    const int y = at.y * Places<S>::down + over(phase, Places<S>::across);
    const int x = at.x * Places<S>::across + modulo(phase, Places<S>::across);
    constexpr bool whole = Shape::height % Places<S>::down == 0 && Shape::width % Places<S>::across == 0;
    const int pixel = whole ? y * Shape::width + x
                            : least(y, Shape::height - 1) * Shape::width + least(x, Shape::width - 1);
    Spot found = spot(at, plane, pixel);
    found.valid = found.valid && (whole || (y < Shape::height && x < Shape::width));
    found.staged = plane * S::staged_pixels + (S::phased ? at.item * Shape::pixels + pixel : number);
    return found;
  }

  CUDACONV_INLINE void prefetch(int first_pixel) const {
    constexpr int spacing = most(kPrefetchedVectors / Places<S>::across, 1);
    constexpr int runs = S::strips * 16 / spacing;
    constexpr int lines = runs * Places<S>::down * S::planes;
#pragma unroll
    for (int done = 0; done < lines; done += 32) {
      const int line = least(done + lane_index(), lines - 1);
      const int phase = modulo(over(line, runs), Places<S>::down) * Places<S>::across;
      S::Epilogue::prefetch(block, result_at(first_pixel + (modulo(line, runs) + 1) * spacing - 1, phase,
                                             over(line, runs * Places<S>::down)));
    }
  }

  // Runs `Ops` on Count planes' spots.
  template <class Ops, int Count, int M>
  CUDACONV_INLINE void apply(int first_total, const Spot (&at)[M], float (&values)[M][2]) {
    const Totalling<B, Count, 2> totalling{block};
    Ops::apply(totalling, at, values);
    if constexpr (S::totals > 0) {
#pragma unroll
      for (int n = 0; n < Count; ++n) totals[first_total + n] += halve_over_rows(totalling.totals[n]);
    }
  }

  template <int First = 0>
  CUDACONV_INLINE void finish(int first_pixel, const float (&sums)[phases][S::strips * S::planes][4]) {
    constexpr int count = least(together, S::planes - First);
    first_plane = afresh(first_plane);
    Spot at[count * rows];
    float values[count * rows][2];
    using Operands = StagedOperands<S>;
    const int staged = Operands::first_vector(staged_turn) - First * S::staged_pixels -
                       Operands::first_pixel(first_pixel - warp_index() * S::strips * 16);
    if constexpr (S::staged_depth > 0) Operands::Buffers::acquire(staged_turn);
#pragma unroll
    for (int m = 0; m < count * rows; ++m) {
      const int row = m % rows / phases;
      at[m] = result_at(first_pixel + row * 8 + over(lane_index(), 4), m % phases, First + m / rows);
      at[m].staged += staged;
#pragma unroll
      for (int i = 0; i < 2; ++i)
        values[m][i] = sums[m % phases][row / 2 * S::planes + First + m / rows][row % 2 * 2 + i];
    }
    if constexpr (S::pooled) {
      S::Epilogue::apply(block, at, values);
      pool<First, count>(first_pixel, values);
    } else {
      apply<typename S::Epilogue, count>(First, at, values);
    }
    if constexpr (S::staged_depth > 0) Operands::Buffers::release(staged_turn++);
    if constexpr (First + count < S::planes) {
      // Always true, but the compiler does not work ahead past a branch.
      if (!in_turn || afresh(block.arguments.cases) > -First) finish<First + count>(first_pixel, sums);
    }
  }

  template <int First, int Count>
  CUDACONV_INLINE void pool(int first_pixel, const float (&values)[Count * rows][2]) {
    constexpr int pairs = ceil_div(Count, 2);
    const int side = modulo(over(lane_index(), 4), 2);
    Spot at[pairs * S::strips];
    float maxima[pairs * S::strips][2];
#pragma unroll
    for (int m = 0; m < pairs * S::strips; ++m) {
      const int plane = m / S::strips * 2;
      Word taps[4];
#pragma unroll
      for (int dy = 0; dy < 2; ++dy) {
        const auto packed = [&](int n) {
          const float (&pair)[2] = values[least(n, Count - 1) * rows + m % S::strips * 2 + dy];
          return pack_halves(pair[0], pair[1]);
        };
        const Word taken = as_word(from_lane_xor(as_float(side == 0 ? packed(plane + 1) : packed(plane)), 4));
        taps[2 * dy] = side == 0 ? packed(plane) : taken;
        taps[2 * dy + 1] = side == 0 ? taken : packed(plane + 1);
      }
      const Words<1> best{{larger_halves(larger_halves(taps[0], taps[1]), larger_halves(taps[2], taps[3]))}};
      Words<1> winners{};
#pragma unroll
      for (int tap = 1; tap < 4; ++tap) {
        const Word won = equal_halves(taps[tap], best.at[0]);
        winners.at[0] = (winners.at[0] & ~won) | (tap * 0x10001U & won);
      }
      const At position(first_pixel + m % S::strips * 16 + over(lane_index(), 4));
      at[m] = spot(position, First + plane + side,
                   over(position.y, 2) * (Shape::width / 2) + over(position.x, 2));
      S::Winners::words(block, at[m], winners);
      unpack<kHalf>(best, maxima[m]);
    }
    apply<typename S::AfterPooling, pairs>(First / 2, at, maxima);
  }

  // Once every turn has been multiplied, which frees the buffers.
  CUDACONV_INLINE void write_totals(int split) {
    if constexpr (S::totals > 0) {
      constexpr int channels = ceil_div(S::planes, pairing) * pairing * 8;
      float* parts = reinterpret_cast<float*>(shared_memory() + kFirstBuffer);
      const int lane = lane_index();
      const int side = modulo(over(lane, 4), 2);
      sync_block();
#pragma unroll
      for (int n = 0; n < ceil_div(S::planes, pairing); ++n) {
        const float total = S::pooled ? totals[n] : totals[n] + from_lane_xor(totals[n], 4);
        const int channel =
            (S::pooled ? 2 * n + side : n) * 8 + modulo(lane, 4) * 2 + modulo(over(lane, 8), 2);
        if (S::pooled || side == 0) parts[(warp_index() * 2 + over(lane, 16)) * channels + channel] = total;
      }
      store_totals<S, channels>(block, parts, split, first_plane * 8, S::planes * 8);
    }
  }
};

}  // namespace cudaconv::kernels
