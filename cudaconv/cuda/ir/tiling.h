// How a stage's work is cut up. The kernel of the stage's Kind says what its shape's fields mean.
#pragma once

#include <cstdint>
#include <string>
#include <variant>

#include "cudaconv/ir/reflection.h"

namespace cudaconv::cuda {

CUDACONV_STRUCT(Untiled);
CUDACONV_STRUCT(StripShape, (int, band), (int, rows), (int, planes), (int, ways), (int, input_rows),
                (int, ahead));
CUDACONV_STRUCT(AcrossShape, (int, case_sets), (int, planes), (int, ways), (int, steps_in_flight));
CUDACONV_STRUCT(AcrossGradientShape, (int, channel_sets), (int, planes), (int, steps_in_flight));
CUDACONV_STRUCT(FilterShape, (int, rows), (int, planes), (int, stacks), (int, ways));
CUDACONV_STRUCT(BandShape, (FilterShape, filters), (bool, bulk), (int, filter_tiles), (int, stack_tiles),
                (int, band), (int, bands_per_round), (int, depth), (int, input_rows), (int, input_planes));
CUDACONV_STRUCT(FloatShape, (int, own_rows), (int, row_threads), (int, column_threads), (int, ways),
                (int, depth));
CUDACONV_STRUCT(PipelineShape, (int, strips), (int, planes), (int, depth), (int, stagger), (bool, warpgroups),
                (bool, singly), (std::int64_t, lead), (std::int64_t, length));
CUDACONV_STRUCT(StagedShape, (int, vector_bytes), (int, staged_pixels), (int, staged_planes),
                (int, staged_depth), (int, staged_offset));
CUDACONV_STRUCT(TiledShape, (PipelineShape, pipeline), (int, pairs), (int, columns), (bool, pooled),
                (bool, phased), (bool, resident), (StagedShape, operands));
CUDACONV_STRUCT(TiledGradientShape, (PipelineShape, pipeline), (int, run), (int, input_planes));

CUDACONV_STRUCT(PlaneShape, (int, rows), (int, band), (int, units), (int, pitch), (int, unit_vectors),
                (bool, parted));

struct Tiling {
  std::variant<Untiled, StripShape, AcrossShape, AcrossGradientShape, FilterShape, BandShape, FloatShape,
               TiledShape, TiledGradientShape, PlaneShape>
      shape;
  double cycles = 0;
  int shared_bytes = 0;
  int blocks = 1;
  int splits = 1;
  int product_warps = 1;  // that multiply together: one, or a warpgroup
  std::string note;       // for people
  int residents = 1;      // blocks that must fit on a multiprocessor together
};

}  // namespace cudaconv::cuda
