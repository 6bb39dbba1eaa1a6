// Copies a Conv's weights into the order in which one direction's products read them.
//
//   [position][group][panel][tap][depth][column of the panel]
//
// The depth is a group's channels and the columns its filters, or for the input gradient the reverse. For
// Winograd's method the 16 transformed taps stand in the place of the positions.
#pragma once

#include <algorithm>

#include "cudaconv/cpu/work.h"

namespace cudaconv::cpu {

struct PackedWeights {
  Index positions;
  Index groups;
  Index taps;
  Index depth;
  Index columns;
  Index offset = 0;  // in the arena

  [[nodiscard]] Index width() const { return std::min(columns, kPanel); }
  [[nodiscard]] Index tap_stride() const { return depth * width(); }
  [[nodiscard]] Index panel_stride() const { return taps * tap_stride(); }
  [[nodiscard]] Index group_stride() const { return ceil_div(columns, kPanel) * panel_stride(); }
  [[nodiscard]] Index position_stride() const { return groups * group_stride(); }
  [[nodiscard]] Index floats() const { return round_up(positions * position_stride(), kSlack) + kSlack; }
  [[nodiscard]] float* data(const Frame& frame) const { return frame.minibatch.arena + offset; }
};

// `weights` is their offset among the Params.
Work pack_weights(Index weights, const PackedWeights& packed, bool backward, bool for_winograd);

}  // namespace cudaconv::cpu
