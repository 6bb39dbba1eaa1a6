// Which forms of the weights a GPU holds. Until it has to learn, their float32 masters stay on the host, and
// it holds only what a test reads: the forward pass's packed copies, and the Params that have none.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "cudaconv/cuda/lower/methods.h"

namespace cudaconv::cuda {

struct Residence {
  Residence(const Graph& given, const Target& target, bool learns);

  Graph graph;                    // with the Params' offsets on the GPU
  std::vector<Methods> methods;   // of each variant that can run
  std::int64_t packed_bytes = 0;  // which the variants take in turn
  std::size_t held_bytes = 0;     // of the first weights, if the masters are on the host
};

}  // namespace cudaconv::cuda
