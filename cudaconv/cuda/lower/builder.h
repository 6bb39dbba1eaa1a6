// Adds stages to a Program, and joins element-wise work to the epilogue of the stage that makes its input.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "cudaconv/cuda/ir/program.h"
#include "cudaconv/cuda/model/target.h"

namespace cudaconv::cuda {

class ProgramBuilder {
 public:
  Program program;
  std::string layer;  // to which whatever is added belongs
  // Whether images are laid out by plane, and go through grid-stride kernels, as suits tiled convolutions.
  bool by_plane;

  ProgramBuilder(const Target& target, bool tiled)
      : program{target.precision, target.minibatch}, by_plane(tiled) {}

  [[nodiscard]] Shape shape(ValueId value) const { return program.values[value].shape; }
  [[nodiscard]] Element element(ValueId value) const { return program.values[value].element; }
  [[nodiscard]] int producer(ValueId value) const { return program.values[value].producer; }
  void keep_precise(ValueId value) { program.values[value].element = Element::fp32; }

  // A stage without a result.
  void add(Stage stage);
  ValueId add(Stage stage, const Shape& result);
  // A stage that computes `together` vectors at a time in each thread.
  ValueId add_vectors(Head head, const Shape& result, int together = 1);
  // `factor` times the sum over the pixels of `input`, or of its product with `other`.
  ValueId sum_pixels(ValueId input, std::optional<Read> other, float factor);
  // A second result of the last stage.
  ValueId add_winners();
  ValueId copy(Read from, Kind kind = Kind::vectors);
  ValueId then(ValueId input, calls::EpilogueOp op, double instructions = EpilogueOp().instructions);
  // For an op that leaves its input as it is.
  void observe(ValueId input, calls::EpilogueOp op);
  // Observes `input` by an op that adds to `totals` totals. Returns its stage, which needs a place for them.
  Stage& add_up(ValueId input, calls::EpilogueOp op, int totals);
  // The same in a chain's convolution, if `input` is still in its registers.
  Stage* add_up_case(ValueId input, calls::EpilogueOp op);
  // Whether `input` is still in the registers of a tiled convolution that can pool it.
  [[nodiscard]] bool can_pool_in_registers(ValueId input, const Target& target) const;
  // Over 2x2 windows. Gives the stage its winners.
  ValueId pool_in_registers(ValueId input, const Shape& result);
  Array reserve(std::int64_t floats);
  Array add_table(std::span<const std::byte> bytes);
  Program finish();

 private:
  ValueId new_value(const Shape& shape, int producer);
  [[nodiscard]] bool has_operands_for(ValueId input, calls::EpilogueOp op) const;
  [[nodiscard]] bool can_join(ValueId input, calls::EpilogueOp op) const;
  Stage& host_for(ValueId input, calls::EpilogueOp& op);
};

}  // namespace cudaconv::cuda
