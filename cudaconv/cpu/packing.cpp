#include "cudaconv/cpu/packing.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace cudaconv::cpu {
namespace {

constexpr Index kFloatsPerTask = 16384;

// So many depths of one panel, with zeros after the last column.
using Block = std::array<float, kPanel * kPanel>;

// A task takes some bands: kPanel channels of one group at one position, with all their taps and filters.
class Packer {
 public:
  Packer(Index weights, const PackedWeights& packed, bool backward, bool for_winograd)
      : weights_(weights),
        packed_(packed),
        backward_(backward),
        for_winograd_(for_winograd),
        taps_(for_winograd ? 9 : packed.taps),
        channels_(backward ? packed.columns : packed.depth),
        filters_(backward ? packed.depth : packed.columns),
        row_(filters_ * packed.groups),
        bands_((for_winograd ? 1 : packed.positions) * packed.groups * ceil_div(channels_, kPanel)),
        per_task_(ceil_div(kFloatsPerTask, taps_ * std::min(channels_, kPanel) * filters_)) {}

  [[nodiscard]] Index tasks() const { return ceil_div(bands_, per_task_); }

  void operator()(const Frame& frame) const {
    const Index in_group = ceil_div(channels_, kPanel);
    for (Index band = frame.task * per_task_; band < std::min(bands_, (frame.task + 1) * per_task_); ++band) {
      const Index channel = band % in_group * kPanel;
      const Index group = band / in_group % packed_.groups;
      const Index position = band / in_group / packed_.groups;
      const float* from =
          frame.weights(weights_) + (position * taps_ * channels_ + channel) * row_ + group * filters_;
      float* to = packed_.data(frame) + position * packed_.position_stride() + group * packed_.group_stride();
      if (for_winograd_) {
        for (Index filter = 0; filter < filters_; filter += kPanel)
          transform(from + filter, place(channel, filter, to));
        continue;
      }
      for (Index tap = 0; tap < taps_; ++tap, from += channels_ * row_, to += packed_.tap_stride()) {
        for (Index filter = 0; filter < filters_; filter += kPanel)
          copy(from + filter, place(channel, filter, to));
      }
    }
  }

 private:
  struct Place {
    float* to;
    Index depths;
    Index columns;
  };

  [[nodiscard]] Place place(Index channel, Index filter, float* start) const {
    const Index depth = backward_ ? filter : channel;
    const Index column = backward_ ? channel : filter;
    return {start + column / kPanel * packed_.panel_stride() + depth * packed_.width(),
            std::min(kPanel, packed_.depth - depth), std::min(kPanel, packed_.columns - column)};
  }

  void copy(const float* from, Place place) const {
    const Index width = packed_.width();
    if (place.depths == kPanel && place.columns == kPanel) return copy_whole(from, place.to);
    for (Index k = 0; k < place.depths; ++k, place.to += width) {
      for (Index j = 0; j < place.columns; ++j) place.to[j] = from[backward_ ? j * row_ + k : k * row_ + j];
      std::fill(place.to + place.columns, place.to + width, 0.0F);
    }
  }

  // With fixed extents, the compiler turns the block in registers.
  void copy_whole(const float* from, float* to) const {
    alignas(64) Block block;  // NOLINT(*-member-init): written before it is read
    float* rows = backward_ ? block.data() : to;
    for (Index i = 0; i < kPanel; ++i)
      std::memcpy(rows + i * kPanel, from + i * row_, kPanel * sizeof(float));
    for (Index i = 0; backward_ && i < kPanel; ++i) {
      for (Index j = 0; j < kPanel; ++j) to[j * kPanel + i] = block[i * kPanel + j];
    }
  }

  // The input gradient is a convolution with the taps in reverse.
  void transform(const float* from, Place place) const {
    alignas(64) std::array<Block, 9> taps;  // NOLINT(*-member-init): written before it is read
    alignas(64) std::array<Block, 3> line;  // NOLINT(*-member-init): likewise
    const Index count = place.depths * kPanel;
    for (Index tap = 0; tap < 9; ++tap) {
      copy(from + (backward_ ? 8 - tap : tap) * channels_ * row_,
           {taps[tap].data(), place.depths, place.columns});
    }
    for (int i = 0; i < 4; ++i) {
      for (int j = 0; j < 3; ++j) mix(i, taps[j], taps[3 + j], taps[6 + j], count, line[j].data());
      for (int j = 0; j < 4; ++j)
        mix(j, line[0], line[1], line[2], count, place.to + (4 * i + j) * packed_.position_stride());
    }
  }

  // One row of the matrix G.
  static void mix(int row, const Block& g0, const Block& g1, const Block& g2, Index count, float* to) {
    if (row == 0 || row == 3) {
      std::copy_n((row == 0 ? g0 : g2).data(), count, to);
      return;
    }
    const float half = row == 1 ? 0.5F : -0.5F;
    for (Index i = 0; i < count; ++i) to[i] = 0.5F * (g0[i] + g2[i]) + half * g1[i];
  }

  Index weights_;
  PackedWeights packed_;
  bool backward_;
  bool for_winograd_;
  Index taps_;
  Index channels_;  // of a group
  Index filters_;   // of a group
  Index row_;       // from one channel's weights to the next one's
  Index bands_;
  Index per_task_;
};

}  // namespace

Work pack_weights(Index weights, const PackedWeights& packed, bool backward, bool for_winograd) {
  const Packer packer(weights, packed, backward, for_winograd);
  Work work{backward ? "transpose weights" : "pack weights", {}, packer};
  work.tasks = packer.tasks();
  work.param_bytes = 2.0 * static_cast<double>(packed.floats()) * sizeof(float);
  return work;
}

}  // namespace cudaconv::cpu
