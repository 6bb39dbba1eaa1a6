// Everything that a step launches. Making one needs no GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cudaconv/cuda/methods.h"
#include "cudaconv/schedule.h"
#include "nvmatrix/compiler.h"

namespace cudaconv::cuda {

// A fully connected layer's product through cuBLAS. Offsets count bytes; strides, floats.
struct BlasCall {
  bool backward = false;
  bool of_weights = false;
  std::int64_t inputs = 0;
  std::int64_t outputs = 0;
  std::int64_t input_offset = 0;
  std::int64_t input_stride = 0;
  std::int64_t output_offset = 0;
  std::int64_t output_stride = 0;
  std::int64_t weights_offset = 0;  // in the arena, for their gradient
};

// Replaces floats by their sums over the ranks, on a stream of its own. A rank without a case adds zeros.
struct RankSum {
  bool in_arena = true;     // or in ParamStore::gradient
  std::int64_t offset = 0;  // bytes
  std::int64_t floats = 0;
  bool overlapped = false;  // with what follows, up to the next RankSum that is not
};

struct Launch {
  nvmatrix::Source source;  // its name is the kernel's
  std::optional<BlasCall> blas;
  std::optional<RankSum> sum;
  bool without_cases = false;  // whether it runs on a rank that a short minibatch leaves no case
  bool by_case = false;        // then there are `blocks` for each case
  int blocks = 1;
  int threads = kThreads;
  int shared_bytes = 0;
  int early_stages = 0;  // which run before the kernel waits for the one before
  // For people:
  std::vector<std::string> layers;
  std::vector<std::string> stages;
  double flops = 0;
  double bytes = 0;  // to and from global memory, counting each array once

  [[nodiscard]] bool is_kernel() const { return !blas && !sum; }
};

Launch rank_sum_launch(RankSum sum, std::vector<std::string> layers);

struct Plan {
  std::vector<Launch> launches;
  std::int64_t arena_bytes = 0;
  std::vector<std::byte> tables;
  std::vector<int> sources;
  int row_width = 0;

  [[nodiscard]] std::string describe() const;
};

Plan make_plan(const Graph& graph, const Goal& goal, const Methods& methods, const Target& target);

// Writes the bf16 copies of all the weights.
Plan make_packing_plan(const Graph& graph, const Methods& methods, const Target& target);

}  // namespace cudaconv::cuda
