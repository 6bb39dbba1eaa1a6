// Decides what a chain of stages keeps in shared memory, from when to when, and where.
// Whatever finds no room is read from global memory, so nothing here can fail.
#pragma once

#include <span>
#include <utility>
#include <variant>
#include <vector>

#include "cudaconv/cuda/packing.h"
#include "cudaconv/cuda/tiles.h"

namespace cudaconv::cuda {

struct Scratch {
  auto operator<=>(const Scratch&) const = default;
};
using ArrayId = std::pair<Memory, std::int64_t>;
using Content = std::variant<Scratch, Tile, ArrayId>;

// Times are places in the chain.
struct Resident : Buffer {
  Content content;
  // Either it is copied from global memory, starting at `first`, or its producer writes it then.
  bool fetched = false;
  int first_use = 0;
};

struct Residents {
  std::vector<Resident> all;
  int barriers = 0;  // one for each bulk copy
  int bytes = 0;
  // The first stages may need nothing that the kernel before writes, and run beside it.
  int early_stages = 0;

  [[nodiscard]] const Resident* find(const Content& content, int time) const;
};

// `chain` holds the stages' numbers.
Residents place_residents(const Program& program, std::span<const int> chain, int early_stages, const Target& target);

}  // namespace cudaconv::cuda
