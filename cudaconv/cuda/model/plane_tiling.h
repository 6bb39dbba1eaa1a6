// The cost model of convolutions that keep each plane to itself; see convolve_planes.cuh.
#pragma once

#include "cudaconv/cuda/ir/geometry.h"
#include "cudaconv/cuda/ir/tiling.h"
#include "cudaconv/cuda/model/target.h"

namespace cudaconv::cuda {

// Whether the layer is of that kind, and its tiles fit.
bool suits_plane_tiles(const Geometry& g, const Target& target);

// Backward, it may also sum the weight gradient. Its cycles are kNever if nothing fits.
Tiling tile_planes(const Geometry& g, Direction direction, bool with_weights, const Target& target);

}  // namespace cudaconv::cuda
