// The cost model of the kernels that span the minibatch: tiled convolutions, and grid-stride kernels.
#pragma once

#include <string>
#include <vector>

#include "cudaconv/cuda/model/tiling.h"

namespace cudaconv::cuda {

// Forward or backward; see convolve_tiled.cuh. Its cycles are kNever if nothing fits the shared memory.
// Its epilogue reads `operand_bytes` for each vector.
Tiling tile_over_minibatch(const Geometry& g, Direction direction, bool pooled, const Target& target,
                           int operand_bytes = 0);

// One way to cut up a weight gradient; see weight_gradient_tiled.cuh.
struct GradientTile {
  TiledGradientShape shape;
  int weight_blocks = 1;
  int turns = 1;  // over the whole minibatch
  double turn_cycles = 0;
  double fixed_cycles = 0;
  int shared_bytes = 0;
  std::string note;
};
inline constexpr int kLongestRun = 256;

std::vector<GradientTile> gradient_tiles(const Geometry& g, const Target& target);

// For a stage of Kind::grid_stride, Kind::convolve_tiled, Kind::convolve_planes or Kind::per_channel.
Tiling tile_alone(const Program& program, const Stage& stage, const Target& target);

}  // namespace cudaconv::cuda
