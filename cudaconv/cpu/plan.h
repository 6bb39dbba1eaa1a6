// A Program with its threads' meeting points and its memory laid out.
//
//   arena: | gradient sums | packed weights, norms | tensors of the minibatch | scratch of each lane, for the
//            tensors of a piece | workspace of each worker |
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "cudaconv/cpu/lowering.h"

namespace cudaconv::cpu {

// Works [first, end), after which all threads meet. Either each thread takes pieces of its lane of the
// minibatch through all of them, or their tasks are independent of each other.
struct Phase {
  std::size_t first = 0;
  std::size_t end = 0;
  Index tasks = 0;  // 0 for pieces
};

// A tensor that never leaves its phase exists only for a piece, in the scratch.
struct Place {
  bool in_scratch = false;
  Index offset = 0;  // from the start of the arena or the scratch
};

struct Plan {
  Plan(const Graph& graph, const Goal& goal, int minibatch, int threads, bool with_ranks = false);

  [[nodiscard]] Index arena_floats() const { return workspace_offset + threads * workspace_floats; }
  [[nodiscard]] std::size_t arena_bytes() const { return arena_floats() * sizeof(float); }
  [[nodiscard]] std::string describe() const;

  Program program;
  std::vector<Phase> phases;
  std::vector<Place> places;
  int minibatch;  // the most cases that a rank has of one
  int threads;
  Index piece = 1;  // the most cases in one
  Index scratch_offset = 0;
  Index scratch_floats = 0;
  Index workspace_offset = 0;
  Index workspace_floats = 0;
};

}  // namespace cudaconv::cpu
