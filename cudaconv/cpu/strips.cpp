#include "cudaconv/cpu/strips.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace cudaconv::cpu {
namespace {

Index floor_divide(Index number, Index divisor) { return number / divisor - (number % divisor < 0 ? 1 : 0); }

// Lengthens the last strip if the new one carries on from it.
void append(Strips& strips, const Strip& next, bool may_join) {
  if (may_join && !strips.empty()) {
    Strip& last = strips.back();
    const Link expected{last.origin.input + last.kept * last.kept_step.input,
                        last.origin.tap + last.kept * last.kept_step.tap,
                        last.origin.output + last.kept * last.kept_step.output};
    if (next.summed == last.summed && next.origin == expected) {
      ++last.kept;
      return;
    }
  }
  strips.push_back(next);
}

}  // namespace

Line rows_of(const Conv& op, const Shape& in, const Shape& out) {
  return {op.y, op.y_dilation, in.height, out.height, op.local};
}
Line columns_of(const Conv& op, const Shape& in, const Shape& out) {
  return {op.x, op.x_dilation, in.width, out.width, op.local};
}

Strips by_output(const Line& line) {
  const auto& [window, dilation, inputs, outputs, local] = line;
  Strips strips;
  for (Index o = 0; o < outputs; ++o) {
    const Index corner = window.start + o * window.stride;
    const Index first = std::max<Index>(0, -floor_divide(corner, dilation));
    const Index taps = std::min<Index>(window.size, floor_divide(inputs - 1 - corner, dilation) + 1) - first;
    append(
        strips,
        taps > 0
            ? Strip{{corner + first * dilation, first, o}, 1, {window.stride, 0, 1}, taps, {dilation, 1, 0}}
            : Strip{{0, 0, o}, 1, {0, 0, 1}, 0, {}},
        !local);
  }
  return strips;
}

Strips by_tap(const Line& line) {
  const auto& [window, dilation, inputs, outputs, local] = line;
  Strips strips;
  for (Index k = 0; k < window.size; ++k) {
    const Index corner = window.start + k * dilation;
    const Index first = std::max<Index>(0, -floor_divide(corner, window.stride));
    const Index count = std::min(outputs, floor_divide(inputs - 1 - corner, window.stride) + 1) - first;
    if (count <= 0) continue;
    append(strips,
           {{corner + first * window.stride, k, first}, 1, {dilation, 1, 0}, count, {window.stride, 0, 1}},
           true);
  }
  return strips;
}

Strips by_input(const Line& line) {
  const auto& [window, dilation, inputs, outputs, local] = line;
  const Index stride = window.stride;
  const Index common = std::gcd(stride, dilation);
  const Link step{0, stride / common, -dilation / common};
  Strips strips;
  for (Index phase = 0; phase < std::min(stride, inputs); ++phase) {
    for (Index i = phase; i < inputs; i += stride) {
      const Index distance = i - window.start;
      const Index last_tap = std::min<Index>(window.size - 1, floor_divide(distance, dilation));
      Index tap = std::max<Index>(0, -floor_divide((outputs - 1) * stride - distance, dilation));
      while (tap <= last_tap && (distance - tap * dilation) % stride != 0) ++tap;
      const Link origin{i, tap, (distance - tap * dilation) / stride};
      append(strips,
             tap <= last_tap ? Strip{origin, 1, {stride, 0, 1}, (last_tap - tap) / step.tap + 1, step}
                             : Strip{{i, 0, 0}, 1, {stride, 0, 0}, 0, {}},
             !local);
    }
  }
  return strips;
}

Strips with_roles_swapped(Strips strips) {
  for (Strip& strip : strips) {
    std::swap(strip.kept, strip.summed);
    std::swap(strip.kept_step, strip.summed_step);
  }
  return strips;
}

}  // namespace cudaconv::cpu
