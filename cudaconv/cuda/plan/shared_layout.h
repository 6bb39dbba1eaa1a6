// Decides what a chain of stages keeps in shared memory, from when to when, and where.
// Whatever finds no room is read from global memory, so nothing here can fail.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <variant>
#include <vector>

#include "cudaconv/cuda/ir/tiles.h"
#include "cudaconv/cuda/model/tiling.h"
#include "cudaconv/passes/arena.h"

namespace cudaconv::cuda {

inline constexpr int kAlignment = 128;  // of every buffer, in either memory

struct Scratch {
  auto operator<=>(const Scratch&) const = default;
};
// Through which a convolution's weights stream.
struct Ring {
  auto operator<=>(const Ring&) const = default;
};
// Where two warpgroups add up their sums.
struct Exchange {
  auto operator<=>(const Exchange&) const = default;
};
using ArrayId = std::pair<Memory, std::int64_t>;
using Content = std::variant<Scratch, Ring, Exchange, Tile, ArrayId>;

// Times are places in the chain.
struct SharedBuffer : Buffer {
  Content content;
  // Either it is copied from global memory, starting at `first`, or its producer writes it then.
  bool fetched = false;
  int first_use = 0;
  // Pairs of barriers: one for each buffer of a ring, and one if it is fetched by a bulk copy.
  int barriers = 0;
  int first_barrier = 0;
};

struct SharedLayout {
  std::vector<SharedBuffer> all;
  int barriers = 0;
  int bytes = 0;
  // The first stages may need nothing that the kernel before writes, and run beside it.
  int early_stages = 0;
  // If the kernel before writes no tile, it hides even those fetches that the first stage needs.
  bool early_fetches = false;

  [[nodiscard]] const SharedBuffer* find(const Content& content, int time) const;
  // The best tiling for a convolution with what it finds here, and `room` bytes for an exchange.
  [[nodiscard]] Tiling tile(const Program& program, const Stage& stage, int time, const Target& target,
                            std::int64_t room) const;
  [[nodiscard]] std::int64_t exchange_room(int time) const;
};

// `chain` holds the stages' numbers.
SharedLayout lay_out_shared_memory(const Program& program, std::span<const int> chain, int early_stages,
                                   const Target& target);

}  // namespace cudaconv::cuda
