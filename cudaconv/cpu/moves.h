// The ops that only move values about: plain loops over one case.
#pragma once

#include "cudaconv/cpu/work.h"

namespace cudaconv::cpu {

// [rows][columns] to [columns][rows].
void transpose(const float* from, Index rows, Index columns, float* to);

// Applies the maps to a tensor of shape `from`.
Index remap_workspace(const Remap& op, const Shape& from);
void remap(const Remap& op, const Shape& from, const float* x, float* y, float* workspace);

}  // namespace cudaconv::cpu
