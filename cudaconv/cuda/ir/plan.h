// Everything that a step launches. Making one needs no GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cudaconv/cuda/ir/calls.h"
#include "cudaconv/cuda/ir/geometry.h"
#include "nvmatrix/compiler.h"

namespace cudaconv::cuda {

// A fully connected layer's product through cuBLAS. Strides count floats.
struct BlasCall {
  Direction direction;
  std::int64_t inputs;
  std::int64_t outputs;
  Array input;
  std::int64_t input_stride;
  Array output;
  std::int64_t output_stride;
  Array weights;  // or their gradient
};

// Replaces floats by their sums over the ranks, on a stream of its own. A rank without a case adds zeros.
struct RankSum {
  Array values;
  std::int64_t floats = 0;
  bool overlapped = false;  // with what follows, up to the next RankSum that is not
};

struct Launch {
  // Depends only on what the kernel computes, so equal layers of any net share it.
  nvmatrix::Source source;
  std::vector<Array> slots;  // of its Parameters
  std::optional<BlasCall> blas;
  std::optional<RankSum> sum;
  bool without_cases = false;  // whether it runs on a rank that a short minibatch leaves no case
  bool by_case = false;        // then there are `blocks` for each case
  int blocks = 1;
  double seconds = 0;  // at the most, unless it is far below a watchdog's limit anyway
  int pieces = 1;      // launches among which the cases or the blocks are shared out, for a watchdog's sake
  int threads = kernels::kThreads;
  int shared_bytes = 0;
  int early_stages = 0;  // which run before the kernel waits for the one before
  // For people:
  std::string name;
  std::vector<std::string> layers;
  std::vector<std::string> stages;
  double flops = 0;
  double bytes = 0;  // to and from global memory, counting each array once

  [[nodiscard]] bool is_kernel() const { return !blas && !sum; }
};

struct Plan {
  std::vector<Launch> launches;
  std::int64_t arena_bytes = 0;
  std::vector<std::byte> tables;
  std::vector<int> sources;
  int row_width = 0;
};

}  // namespace cudaconv::cuda
