// Cuts a Program into kernels, and gives everything that passes through global memory a place in the arena.
#pragma once

#include <cstdint>

#include <utility>
#include <variant>
#include <vector>

#include "cudaconv/cuda/lower/methods.h"
#include "cudaconv/cuda/model/tiling.h"
#include "cudaconv/cuda/plan/shared_layout.h"

namespace cudaconv::cuda {

// The stages of one kernel: a chain, a group of weight gradients, or a single stage that spans the minibatch.
struct Group {
  std::vector<int> stages;
  SharedLayout shared;
};

using SumsId = std::pair<int, int>;  // a stage, and a place in its Stage::sums

struct Placement {
  std::vector<Group> groups;
  std::vector<Tiling> tilings;  // for each stage
  Arena<std::variant<Tile, SumsId>> arena;
  std::int64_t arena_bytes = 0;
};

// Marks the stages that leave their chains, and the gradients that update their weights.
Placement place(const Graph& graph, const Methods& methods, Program& program, Mode mode,
                const Target& target);

}  // namespace cudaconv::cuda
