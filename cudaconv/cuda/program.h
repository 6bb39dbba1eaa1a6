// A step as a list of stages, before it is cut into kernels and its values are given places.
// Every value is written once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cudaconv/cuda/members.h"
#include "cudaconv/cuda/methods.h"

namespace cudaconv::cuda {

using ValueId = int;
inline constexpr ValueId kNoValue = -1;

struct Value {
  Shape shape;
  bool wide = false;  // kept in float32 even when the precision is bf16
  int producer = 0;
};

// As tile.cuh describes them.
enum class Layout : std::uint8_t { by_case, across_cases, rows, by_plane };

struct Read {
  std::string name;
  ValueId value = kNoValue;
  bool as_operand = false;  // in bf16 if that is the precision, however the value is kept otherwise
  Layout layout = Layout::by_case;
  bool flattened = false;  // a tile across cases, seen as one pixel with the planes of all
};

// Weights or a table.
struct Array {
  std::string name;
  Memory memory = Memory::weights;
  std::int64_t offset = 0;
  std::int64_t fetch_bytes = 0;  // 0 if a copy in shared memory would be of no use
};

// A function or a link of the kernels' headers, with what it is given.
struct Call {
  std::string function;
  Members members;
  std::vector<Read> reads;
  std::vector<Array> arrays;
  ValueId result = kNoValue;
  double instructions = 16;  // roughly, for each cell of the result
};

// One use's share of a parameter's gradient, as `per_split` arrays for each of its stage's splits.
struct PartialSums {
  std::string name;
  ParamId param = 0;
  float scale = 1;
  int per_split = 1;
};

enum class Kind : std::uint8_t {
  // A block, or with `cells` and `plain` any number of blocks, works on one case.
  cells,
  one_block,
  plain,
  convolve,
  gradient_of_case,
  // A kernel of its own spans the minibatch.
  sweep,
  tiled,
  floats,
  per_channel,
  rank_sum,
  across_cases,
  blas,
  // Jobs: sums over the minibatch, which wait for the end of the step and share a kernel.
  spatial_job,
  tiled_job,
  across_job,
  float_job,
  plain_job,
};

constexpr bool works_by_case(Kind kind) { return kind <= Kind::gradient_of_case; }
constexpr bool is_job(Kind kind) { return kind >= Kind::spatial_job; }

enum class Direction : std::uint8_t { forward, backward, weights };

struct Stage {
  Kind kind = Kind::cells;
  std::vector<std::string> layers;
  Call head;
  std::vector<Call> links;
  ValueId winners = kNoValue;  // a second result, of max pooling
  std::vector<PartialSums> sums;
  // Where it multiplies by weights:
  Geometry geometry;
  Direction direction = Direction::forward;
  bool can_stream = false;  // each step's weights lie together
  double flops = 0;         // for one case
  int cells_per_task = 1;
  int tasks_together = 1;
  int totals = 0;        // for each channel; see totals.cuh
  bool updates = false;  // a job that applies the first of its sums to the weights, and does not store it
  bool without_cases = false;  // as in Launch
  // If not 0, it leaves the chain for a kernel of its own, with this many blocks for each case.
  int blocks = 0;
};

// Calls visit(call) for the head and each link.
template <class F>
void for_each_call(const Stage& stage, F visit) {
  visit(stage.head);
  for (const Call& link : stage.links) visit(link);
}

// The link that stands for pooling in a tiled convolution.
inline constexpr std::string_view kPoolLink = "Pool";

// What the last link that changes anything leaves.
ValueId last_result(const Stage& stage);

struct Program {
  std::vector<Value> values;
  std::vector<Stage> stages;
  std::vector<std::byte> tables;
  std::vector<int> sources;  // the data matrix in each slot
  // Each case has a row of results: the costs' values, then the outputs.
  int row_width = 0;
  int forward_stages = 0;  // which come first
  // At the start of the arena, for small arrays that last the whole step.
  std::int64_t reserved_bytes = 0;
};

// Adds stages to a Program, and joins element-wise work to the stage that makes its input.
class ProgramBuilder {
 public:
  Program program;
  std::string layer;  // to which whatever is added belongs
  int minibatch = 1;
  // Whether images are laid out by plane, and their cells are swept, as suits tiled convolutions.
  bool by_plane = false;

  [[nodiscard]] Shape shape(ValueId value) const { return program.values[value].shape; }
  [[nodiscard]] int producer(ValueId value) const { return program.values[value].producer; }
  void keep_wide(ValueId value) { program.values[value].wide = true; }

  // A stage without a result.
  void add(Stage stage);
  ValueId add(Stage stage, const Shape& result);
  // A stage that computes `together` cells at a time in each thread.
  ValueId add_cells(Call head, const Shape& result, int together);
  // A second result of the last stage.
  ValueId add_winners();
  ValueId copy(Read from);
  ValueId link(ValueId input, Call link);
  // A link that leaves its input as it is.
  void observe(ValueId input, Call link);
  // A copy in a sweep of its own.
  ValueId sweep(ValueId input);
  // Observes `input` by a link that adds to `totals` totals. Returns its stage, which needs an array for
  // them.
  Stage& add_up(ValueId input, Call link, int totals);
  // Whether `input` is still in the registers of a tiled convolution that can pool it.
  [[nodiscard]] bool can_pool_in_registers(ValueId input, const Target& target) const;
  // Over 2x2 windows. Gives the stage its winners.
  ValueId pool_in_registers(ValueId input, const Shape& result);
  Array reserve(std::string name, std::int64_t floats);
  Program finish();
  Array add_table(std::string name, std::span<const std::byte> bytes);

 private:
  ValueId new_value(const Shape& shape, int producer);
  [[nodiscard]] bool can_join(ValueId input, const Call& link) const;
  Call& append(ValueId input, Call link);
};

}  // namespace cudaconv::cuda
