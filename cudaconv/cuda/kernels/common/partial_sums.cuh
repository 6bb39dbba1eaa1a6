// The order of a spatial convolution's partial sums. A multiprocessor stores a whole line of 128 bytes in
// little more time than a quarter of one, so each 8x8 matrix of a warp's sums lies together:
//
//   [tap][channel plane][filter plane][channel: 0 2 4 6 1 3 5 7][filter]
//
// Channels and filters are padded to whole planes, with sums that mean nothing.
#pragma once

#include "cudaconv/cuda/kernels/common/block.cuh"

namespace cudaconv::kernels {

// With 0 `Channels` in a tap, the order is the weights' own.
template <long long Weights, int Channels, int Filters>
struct SumsOrder {
  static constexpr int channel_planes = ceil_div(Channels, 8);
  static constexpr int filter_planes = ceil_div(Filters, 8);
  static constexpr long long size = Weights / Filters / Channels * channel_planes * filter_planes * 64;

  CUDACONV_INLINE static int matrix(int tap, int channel_plane, int filter_plane) {
    return ((tap * channel_planes + channel_plane) * filter_planes + filter_plane) * 64;
  }
  CUDACONV_INLINE static int row(int channel) { return modulo(channel, 2) * 32 + over(channel, 2) * 8; }

  CUDACONV_INLINE static int place_of(int weight) {
    const int filter = modulo(weight, Filters);
    const int channel = modulo(over(weight, Filters), Channels);
    return matrix(over(weight, Filters * Channels), over(channel, 8), over(filter, 8)) +
           row(modulo(channel, 8)) + modulo(filter, 8);
  }

  // -1 for padding.
  CUDACONV_INLINE static int weight_at(int place) {
    const int filter = modulo(over(place, 64), filter_planes) * 8 + modulo(place, 8);
    const int channel = modulo(over(place, 64 * filter_planes), channel_planes) * 8 +
                        modulo(over(place, 8), 4) * 2 + modulo(over(place, 32), 2);
    const int tap = over(place, 64 * filter_planes * channel_planes);
    const bool exists = (Filters % 8 == 0 || filter < Filters) && (Channels % 8 == 0 || channel < Channels);
    return exists ? (tap * Channels + channel) * Filters + filter : -1;
  }
};

template <long long Weights, int Filters>
struct SumsOrder<Weights, 0, Filters> {
  static constexpr long long size = Weights;

  CUDACONV_INLINE static int place_of(int weight) { return weight; }
  CUDACONV_INLINE static int weight_at(int place) { return place; }
};

}  // namespace cudaconv::kernels
