// Along each axis, a convolution links input i, tap k and output o where i = start + o * stride + k *
// dilation. Cutting those links into strips that the image's edge clips alike turns it into a few dense
// Contractions, with no padded copy, no im2col and no product with a zero of the padding.
#pragma once

#include <vector>

#include "cudaconv/cpu/kernels.h"

namespace cudaconv::cpu {

struct Link {
  Index input = 0;
  Index tap = 0;
  Index output = 0;

  bool operator==(const Link&) const = default;
};

// The links origin + m * kept_step + n * summed_step, for m below `kept` and n below `summed`.
struct Strip {
  Link origin;
  Index kept = 1;
  Link kept_step;
  Index summed = 0;
  Link summed_step;
};

using Strips = std::vector<Strip>;

// One axis of a convolution.
struct Line {
  Window window;
  Index dilation;
  Index inputs;
  Index outputs;
  bool local;
};

Line rows_of(const Conv& op, const Shape& in, const Shape& out);
Line columns_of(const Conv& op, const Shape& in, const Shape& out);

// Outputs kept, taps summed. No two outputs of a local layer share weights, so none share a strip.
Strips by_output(const Line& line);
// Taps kept, outputs summed.
Strips by_tap(const Line& line);
// Inputs kept, outputs summed. Inputs a stride apart meet the same taps.
Strips by_input(const Line& line);
Strips with_roles_swapped(Strips strips);

}  // namespace cudaconv::cpu
