#include "cudaconv/cuda/ir/tiles.h"

#include <cstdint>

namespace cudaconv::cuda {

Strides::Strides(const Program& program, const Tile& tile) {
  const Shape& shape = program.values[tile.value].shape;
  const std::int64_t units = std::int64_t{planes_of(shape.channels)} * bytes_of(tile.element) / 2;
  switch (tile.layout) {
    case Layout::by_case:
      // An odd count of pixels starts neighbouring planes in different banks.
      of_pixel = 16;
      of_unit = (shape.pixels() | 1) * of_pixel;
      of_case = round_up(units * of_unit, 128);
      minibatch = of_case * program.minibatch;
      break;
    case Layout::across_cases:
      of_case = 16;
      of_unit = round_up(program.minibatch, 8) * of_case;
      of_pixel = units * of_unit;
      minibatch = shape.pixels() * of_pixel;
      break;
    case Layout::by_plane:
      of_pixel = 16;
      of_case = shape.pixels() * of_pixel;
      of_unit = round_up(of_case * program.minibatch, 128);
      minibatch = units * of_unit;
      break;
    case Layout::signs:
      of_pixel = 1;
      of_case = shape.pixels();
      of_unit = round_up(of_case * program.minibatch, 128);
      minibatch = planes_of(shape.channels) * of_unit;
      break;
    case Layout::rows:
      of_unit = 16;
      of_pixel = units * of_unit;
      of_case = shape.pixels() * of_pixel;
      minibatch = of_case * program.minibatch;
      break;
  }
}

}  // namespace cudaconv::cuda
