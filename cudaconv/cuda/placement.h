// Cuts a Program into kernels, and gives everything that passes through global memory a place in the arena.
#pragma once

#include <map>
#include <utility>
#include <vector>

#include "cudaconv/cuda/residents.h"
#include "cudaconv/cuda/tiling.h"

namespace cudaconv::cuda {

// The stages of one kernel: a chain, a set of jobs, or a single stage that spans the minibatch.
struct Group {
  std::vector<int> stages;
  Residents residents;
};

struct Placement {
  std::vector<Group> groups;
  std::vector<Tiling> tilings;  // for each stage
  std::map<Tile, Buffer> tiles;
  std::map<std::pair<int, int>, Buffer> sums;  // by stage, and place in Stage::sums
  std::int64_t arena_bytes = 0;
};

// Marks the stages that leave their chains, and the jobs that update their weights.
Placement place(const Graph& graph, Program& program, Mode mode, const Target& target);

}  // namespace cudaconv::cuda
