// The Works of a GroupNorm. Its gradient finds the statistics again, so nothing is kept between the two.
#pragma once

#include "cudaconv/cpu/work.h"

namespace cudaconv::cpu {

Work group_norm(const GroupNorm& op, const Shape& shape, TensorId x);
Work group_norm_gradient(const GroupNorm& op, const Shape& shape, TensorId g, TensorId x);

}  // namespace cudaconv::cpu
