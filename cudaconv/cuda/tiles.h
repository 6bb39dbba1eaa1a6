// The forms in which a value is stored. Its producer writes every form that some stage reads.
#pragma once

#include <compare>
#include <cstdint>
#include <string>

#include "cudaconv/cuda/program.h"

namespace cudaconv::cuda {

struct Tile {
  Tile(const Program& program, const Read& read, const Target& target)
      : value(read.value),
        wide(!target.bf16 || (program.values[read.value].wide && !read.as_operand)),
        layout(read.layout) {}

  auto operator<=>(const Tile&) const = default;

  ValueId value;
  bool wide;
  Layout layout;
};

// In bytes.
struct Strides {
  Strides(const Program& program, const Tile& tile, const Target& target);

  std::int64_t of_case = 0;
  std::int64_t of_unit = 0;
  std::int64_t of_pixel = 0;
  std::int64_t minibatch = 0;
};

// In shared memory a tile holds only the block's own case.
std::string tile_type(const Program& program, const Tile& tile, const Target& target, Memory memory,
                      std::int64_t offset, bool flattened = false);

}  // namespace cudaconv::cuda
