// The ops that only move values about: plain loops over one case.
#pragma once

#include "cudaconv/cpu/work.h"
#include "cudaconv/ir/zoom.cuh"

namespace cudaconv::cpu {

// [rows][columns] to [columns][rows].
void transpose(const float* from, Index rows, Index columns, float* to);

// Copies `count` channels of every pixel, between tensors that have `from_channels` and `to_channels`.
void copy_channels(Index pixels, Index count, const float* from, Index from_channels, float* to,
                   Index to_channels);

// Gives every pixel an equal share of each channel's total.
void spread_evenly(const Shape& shape, const float* totals, float* y);

// `shape` is the output's.
void zoom(const Framing& framing, const Shape& shape, const float* x, float* y);

// Applies the maps to a tensor of shape `from`.
Index remap_workspace(const Remap& op, const Shape& from);
void remap(const Remap& op, const Shape& from, const float* x, float* y, float* workspace);

}  // namespace cudaconv::cpu
