// 3x3 filters at a stride of 1 by Winograd's F(2x2, 3x3): 16 products for a tile of 2x2 outputs, not 36.
// Along each axis, 4 inputs d and 3 taps w give 2 outputs y by
//
//   m = (d0 - d2, d1 + d2, d2 - d1, d1 - d3) * (w0, (w0 + w1 + w2) / 2, (w0 - w1 + w2) / 2, w2)
//   y = (m0 + m1 + m2, m1 - m2 - m3)
//
// so each of the 16 positions of m is a matrix product of tiles by channels by filters. The weight gradient
// is the same read backward. The only factors are halves, so small integers stay exact and the error is about
// that of a plain sum; larger tiles would save more, and lose a digit.
#pragma once

#include "cudaconv/cpu/epilogue.h"
#include "cudaconv/cpu/packing.h"
#include "cudaconv/cpu/work.h"

namespace cudaconv::cpu {

// It depends on the layer alone, so that a case gives the same bits in any minibatch.
bool suits_winograd(const Conv& op, const Shape& in, const Shape& out);

// Both complete a Work that has its name and its reads. With `parts` above 0 it has about so many tasks.
struct Winograd {
  Shape in;
  Shape out;
  Index top;  // where the first output's window starts
  Index left;
  Index most_cases;

  // For the input gradient.
  [[nodiscard]] Winograd reversed() const { return {out, in, -2 - top, -2 - left, most_cases}; }

  [[nodiscard]] Work convolve(Work work, const PackedWeights& weights, const Epilogue& epilogue,
                              Index parts) const;
  [[nodiscard]] Work weight_gradient(Work work, GradientSums sums, float scale, Index parts) const;
};

}  // namespace cudaconv::cpu
