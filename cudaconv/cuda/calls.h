// The calls that single ops, and their gradients, come down to.
#pragma once

#include "cudaconv/cuda/program.h"

namespace cudaconv::cuda {

// `rounded` tells that the result is bound for bf16, which allows a quicker approximation.
Call activate(const Neuron& op, bool rounded = false);
Call affine(float factor, float offset = 0);
Call raised_to(float exponent);
// `other` is the neuron's input or its output, as slope_needs_input says.
Call times_slope(const Neuron& op, ValueId other, bool rounded = false);
Call times_power(ValueId other, float exponent);
Call add_scaled(ValueId other, float factor);
// Its own gradient too.
Call drop(const Dropout& op, bool training);

ValueId read_input(ProgramBuilder& builder, const Input& op, const Shape& shape, bool training);
ValueId remap(ProgramBuilder& builder, const Remap& op, ValueId input, const Shape& shape);
// Channel c of the result is channel c + shift of the input, or 0 if there is none.
ValueId shift_channels(ProgramBuilder& builder, ValueId input, int shift, const Shape& shape);
ValueId concatenate(ProgramBuilder& builder, std::span<const ValueId> inputs, const Shape& shape);
ValueId zoom(ProgramBuilder& builder, const Zoom& op, ValueId input, const Shape& shape, bool training);
// Forward, the sum of the neighbours' squares. Backward, the plain sum over those whose neighbour each is.
ValueId sum_neighbours(ProgramBuilder& builder, const Norm& op, ValueId input, Direction direction);

}  // namespace cudaconv::cuda
