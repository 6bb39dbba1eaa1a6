// The calls that single ops, and their gradients, come down to.
#pragma once

#include "cudaconv/cuda/program.h"

namespace cudaconv::cuda {

Call activate(const Neuron& op);
Call affine(float factor, float offset = 0);
Call raised_to(float exponent);
// Whether times_slope needs the neuron's input, and not its output.
bool slope_needs_input(Function function);
Call times_slope(const Neuron& op, ValueId other);
Call times_power(ValueId other, float exponent);
Call add_scaled(ValueId other, float factor);
// Its own gradient too.
Call drop(const Dropout& op, bool training);

ValueId read_input(ProgramBuilder& builder, const Input& op, const Shape& shape, bool training);
ValueId remap(ProgramBuilder& builder, const Remap& op, ValueId input, const Shape& shape);
// Forward, the sum of the neighbours' squares. Backward, the plain sum over those whose neighbour each is.
ValueId sum_neighbours(ProgramBuilder& builder, const Norm& op, ValueId input, Direction direction);

}  // namespace cudaconv::cuda
