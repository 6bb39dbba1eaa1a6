// Lays out buffers so that those alive at the same time do not overlap.
#pragma once

#include <cstdint>
#include <span>

namespace cudaconv::cuda {

struct Buffer {
  std::int64_t bytes = 0;
  int first = 0;  // the times at which it is alive, inclusive
  int last = 0;
  std::int64_t offset = 0;
};

// Sets each offset to a multiple of 128 from `start` on, and returns where the highest buffer ends.
std::int64_t pack_buffers(std::span<Buffer* const> buffers, std::int64_t start);

}  // namespace cudaconv::cuda
