// A step as a list of stages, before it is cut into kernels and its values are given places.
// Every value is written once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "cudaconv/cuda/ir/calls.h"
#include "cudaconv/cuda/ir/geometry.h"
#include "cudaconv/cuda/ir/tiling.h"

namespace cudaconv::cuda {

struct Within {
  ValueId whole;
  int plane;

  bool operator==(const Within&) const = default;
};

struct Value {
  Shape shape;
  Element element;
  int producer = 0;
  // Where its tile by plane lies, if that is part of another's; see lower/views.h.
  std::optional<Within> within;
  // If there are any, nothing writes that tile, since theirs hold all of it.
  std::vector<ValueId> made_of;
};

template <class Function>
struct Call {
  Function function;
  double instructions = 16;  // roughly, for each vector of the result
  ValueId result = kNoValue;
};
using Head = Call<calls::Head>;
using EpilogueOp = Call<calls::EpilogueOp>;

using Operand = std::variant<Read, Array>;

// Both in the order of the call's fields.
std::vector<Read*> reads_of(calls::Head& call);
std::vector<Read*> reads_of(calls::EpilogueOp& call);

// To and from global memory.
inline double bytes_moved(const calls::Publish& call) {
  return 2.0 * static_cast<double>(call.own.size * std::ssize(call.copies));
}
inline double bytes_moved(const calls::Learn& call) {
  return 16.0 * static_cast<double>(call.publish.own.size) + bytes_moved(call.publish);
}

CUDACONV_ENUM(SumsName, partials, bias_partials, scale_partials)

// One use's share of a parameter's gradient, as `per_split` arrays for each of its stage's splits.
struct PartialSums {
  SumsName name;
  ParamId param = 0;
  float scale = 1;
  int per_split = 1;
  int channels = 0;  // which give their order; see kernels/common/partial_sums.cuh
};

inline std::int64_t floats_of_sums(const Param& param, int channels) {
  if (channels == 0) return param.size();
  return param.size() / param.filters / channels * round_up(channels, 8) * round_up(param.filters, 8);
}

// How a stage's work is shared out. Those that multiply are named after their functions.
CUDACONV_ENUM(Kind, vectors, one_block, convolve_plainly, multiply_dense, convolve, weight_gradient_of_case,
              grid_stride, convolve_tiled, convolve_planes, convolve_floats, multiply_across, per_channel,
              rank_sum, cublas, weight_gradient, weight_gradient_tiled, weight_gradient_across,
              weight_gradient_floats, weight_gradient_plainly)

enum class Scope : std::uint8_t {
  of_case,    // a block, or with `vectors` and `convolve_plainly` any number of blocks, works on one case
  minibatch,  // a kernel of its own spans the cases
  grouped,    // a sum over the cases, which waits for others like it and shares a kernel with them
};
Scope scope_of(Kind kind);

struct Stage {
  Kind kind = Kind::vectors;
  std::vector<std::string> layers;
  Head head;
  std::vector<EpilogueOp> epilogue;
  ValueId winners = kNoValue;  // a second result, of max pooling
  std::vector<PartialSums> sums;
  // Where it multiplies by weights:
  Geometry geometry;
  Direction direction = Direction::forward;
  bool can_stream = false;  // each step's weights lie together
  double flops = 0;         // for one case
  int vectors_per_task = 1;
  int lanes_per_vector = 1;
  int tasks_together = 1;
  int totals = 0;  // for each channel; see totals.cuh. They go to `totals_array`, or else to the sums.
  std::optional<Array> totals_array;
  // Of a batch norm, if the stage starts a chain, each of whose blocks works them out for itself.
  std::optional<Array> coefficients;
  std::optional<Tiling> tiling;  // settled early, where other stages count on its splits
  // For a weight gradient that applies the first of its sums to the weights, and does not store it.
  std::optional<calls::Learn> update;
  bool without_cases = false;  // as in Launch
  // If not 0, it leaves the chain for a kernel of its own, with this many blocks for each case.
  int blocks = 0;
  // Then it does not run, and its readers work its values out for themselves.
  bool recomputed = false;
  // Then it does not run, since its result is only read where it lies already.
  bool idle = false;
  // Whether it starts with the last case, since the kernel before has left the last ones in the L2 cache.
  bool reversed = false;

  [[nodiscard]] bool runs() const { return !recomputed && !idle; }
  [[nodiscard]] std::string function() const;
  // Those of the head come first.
  [[nodiscard]] std::vector<Read> reads(bool with_epilogue = true) const;
  void for_each_operand(const std::function<void(const Operand&, bool of_head)>& visit) const;
  // Of a stage that multiplies.
  [[nodiscard]] const Array& weights() const { return std::get<calls::Multiply>(head.function).weights; }
  [[nodiscard]] Read input() const { return reads(false).at(0); }
  // Those that lead to one of its values.
  [[nodiscard]] std::span<const EpilogueOp> ops_up_to(ValueId value) const;
  // What the last epilogue op that changes anything leaves.
  [[nodiscard]] ValueId last_result() const;
};

struct Program {
  Element precision;
  int minibatch;
  std::vector<Value> values;
  std::vector<Stage> stages;
  std::vector<std::byte> tables;
  std::vector<int> sources;  // the data matrix in each slot
  int row_width = 0;         // as in Schedule
  int forward_stages = 0;    // which come first
  // At the start of the arena, for small arrays that last the whole step.
  std::int64_t reserved_bytes = 0;

  [[nodiscard]] const Stage& producer_of(ValueId value) const { return stages[values[value].producer]; }
  // In the outermost value whose tile holds its own.
  [[nodiscard]] Within place_of(ValueId value) const;
  // The tensors of its result's shape that a stage's epilogue reads as signs, or in the precision of
  // products; each once.
  [[nodiscard]] std::vector<Read> epilogue_operands(const Stage& stage) const;
  // What a stage loads, with the sources of recomputed values in place of those.
  [[nodiscard]] std::vector<Read> stored_reads(const Stage& stage) const;
};

// Independent problems that share a launch, each with a range of its blocks.
struct UpdateKernel {
  struct Problem {
    calls::UpdateCall call;
    int blocks;
    bool waits = true;  // for the kernel before. At least one must, or the next might overtake that.
  };
  std::string kind;
  std::vector<Problem> problems;
  std::vector<std::string> layers;
  int shared_bytes = 0;
  bool without_cases = true;
  bool lets_next_start = false;  // even before the kernel ahead of it has ended
  double flops = 0;
  double bytes = 0;
};

}  // namespace cudaconv::cuda
