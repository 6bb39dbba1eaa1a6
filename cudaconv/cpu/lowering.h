// Turns a Goal's schedule into Works.
#pragma once

#include <cstddef>
#include <vector>

#include "cudaconv/cpu/work.h"

namespace cudaconv::cpu {

// Each tensor is written by one Work, before any reads it.  The Works refer to the Graph.
struct Program {
  std::vector<Work> works;
  std::size_t preparations = 0;  // so many of the first works depend on the weights alone
  std::vector<Index> strides;    // of each tensor
  int row_width = 0;             // as in Schedule
  // The arena starts with the GradientSums, and packed weights and the numbers of norms follow.
  Index sum_floats = 0;
  Index param_floats = 0;  // all together
};

Program lower(const Graph& graph, const Goal& goal, int minibatch, int threads, bool with_ranks);

}  // namespace cudaconv::cpu
