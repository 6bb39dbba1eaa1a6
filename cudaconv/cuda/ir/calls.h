// The kernels' templates as typed values. Each struct is named after its function or epilogue op in kernels/,
// which says what the fields mean. codegen/members.h says how they reach it.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "cudaconv/cuda/ir/geometry.h"
#include "cudaconv/cuda/kernels/common/arguments.cuh"
#include "cudaconv/ir/element.cuh"
#include "cudaconv/ir/graph.h"
#include "cudaconv/ir/ops.h"
#include "cudaconv/ir/optimisers.cuh"

namespace cudaconv::cuda {

using ValueId = int;
inline constexpr ValueId kNoValue = -1;

// As tile.cuh and signs.cuh describe them.
enum class Layout : std::uint8_t { by_case, across_cases, rows, by_plane, signs };

struct Read {
  ValueId value = kNoValue;
  bool as_operand = false;  // in the precision of products, however the value is kept otherwise
  Layout layout = Layout::by_case;
  bool flattened = false;  // a tile across cases, seen as one pixel with the planes of all

  bool operator==(const Read&) const = default;
};

// Of a tile that a tiled convolution's epilogue reads.
inline int staged_bytes(const Read& read) { return read.layout == Layout::signs ? 1 : 16; }

// With `none`, an offset is a plain number.
enum class Memory : std::uint8_t { none, shared, arena, packed, weights, gradient, tables, muon };

struct Array {
  Memory memory = Memory::none;
  std::int64_t offset = 0;
  std::int64_t fetch_bytes = 0;  // 0 if a copy in shared memory would be of no use
};

// A number that differs from layer to layer, and so is an argument and no part of a kernel's text.
constexpr Array argument(std::int64_t number) { return {Memory::none, number}; }

inline Array loss_scale(const Graph& graph) { return {Memory::weights, graph.loss_scale_offset() * 4}; }

namespace calls {

CUDACONV_STRUCT(Folding, (Window, y), (Window, x), (int, channels));
// The extents of a layer's own groups, where several are multiplied as one, with zeros between them.
CUDACONV_STRUCT(Merging, (int, own_channels), (int, own_filters));
CUDACONV_STRUCT(Coefficients, (Array, coefficients), (bool, centres));
// What table_of gives.
CUDACONV_STRUCT(Table, (Array, values), (int, length));

// ---- Heads: the function with which a stage starts ----

// The function that op_name gives, with the op's fields, and the step's inputs as In0, In1 and so on.
CUDACONV_STRUCT(OpCall, (Operation, op), (std::vector<Read>, in), (bool, training),
                (std::optional<Table>, table));
CUDACONV_STRUCT(Copy, (Read, in));
CUDACONV_STRUCT(ReadInput, (Input, op), (int, slot), (std::optional<Array>, mean),
                (std::optional<Array>, channels), (Shape, image), (std::optional<Folding>, folded));
CUDACONV_STRUCT(Fold, (Read, in), (Folding, folded));
CUDACONV_STRUCT(Remap, (Read, in), (Array, channels), (Array, rows), (Array, columns));
CUDACONV_STRUCT(ShiftChannels, (Read, in), (int, shift));
CUDACONV_STRUCT(Unfold, (Read, in), (Window, x));
CUDACONV_STRUCT(MaxWindows, (Read, in), (Window, y), (Window, x), (std::optional<Coefficients>, norm));
CUDACONV_STRUCT(MaxabsWindows, (Read, in), (Window, y), (Window, x));
CUDACONV_STRUCT(SumWindows, (Read, in), (Window, y), (Window, x), (bool, squares), (bool, average));
CUDACONV_STRUCT(SpreadWindows, (Read, in), (Window, y), (Window, x), (kernels::Spread, spread),
                (std::optional<Read>, winners), (std::optional<Read>, maxima), (std::optional<Read>, pooled));
CUDACONV_STRUCT(SumChannels, (Read, in), (int, size), (int, start), (bool, squares), (bool, blocked));
CUDACONV_STRUCT(ChannelNormGradient, (Read, in), (Read, normed), (int, size), (float, scale),
                (float, exponent), (float, offset));

CUDACONV_STRUCT(SumPixels, (Read, in), (std::optional<Read>, other), (int, ways), (float, factor));
CUDACONV_STRUCT(Broadcast, (Read, in), (float, factor));
CUDACONV_STRUCT(GroupMoments, (Read, in), (float, epsilon), (std::optional<Read>, gradient),
                (std::optional<Read>, moments));

CUDACONV_STRUCT(Product, (Taps, y), (Taps, x), (int, channels), (int, filters), (int, groups), (bool, local),
                (bool, backward));
// The stage's Kind names the function of these two.
CUDACONV_STRUCT(Multiply, (Product, product), (Read, in), (Array, weights), (bool, by_filters),
                (Element, rounding), (Shape, result));
CUDACONV_STRUCT(WeightGradient, (Product, product), (Read, in), (Read, gradient), (bool, biased),
                (std::optional<Array>, zeros), (std::optional<Folding>, folded),
                (std::optional<Merging>, merged));
CUDACONV_STRUCT(ConvolvePlanes, (Product, product), (Read, in), (Array, weights), (Shape, result),
                (bool, multiplies), (std::optional<Read>, other));
CUDACONV_STRUCT(BiasGradient, (Read, gradient), (bool, per_pixel));

CUDACONV_STRUCT(Totals, (Shape, shape), (Array, totals), (int, parts), (bool, per_case));
CUDACONV_STRUCT(TotalsOfCase, (Read, in), (std::optional<Read>, other), (std::optional<Array>, mean));
CUDACONV_STRUCT(StoredNorm, (Array, mean), (Array, variance), (std::optional<Array>, scale),
                (std::optional<Array>, bias), (float, epsilon));
CUDACONV_STRUCT(MergeTotals, (Totals, from), (Array, merged));
CUDACONV_STRUCT(SumOverRanks, (Array, values), (int, floats));
CUDACONV_STRUCT(BatchStatistics, (Totals, from), (StoredNorm, norm), (Array, coefficients), (bool, refines),
                (bool, moves), (float, keep));
CUDACONV_STRUCT(GradientStatistics, (Totals, from), (StoredNorm, norm), (std::optional<Array>, coefficients),
                (bool, scaled), (bool, biased));

// ---- Epilogue ops ----

CUDACONV_STRUCT(Activate, (Neuron, op), (bool, quick));
CUDACONV_STRUCT(TimesSlope, (Activate, of), (Read, other));
CUDACONV_STRUCT(RaisedTo, (float, exponent));
CUDACONV_STRUCT(TimesPower, (Read, other), (float, exponent));
CUDACONV_STRUCT(AddScaled, (Read, other), (float, factor));
CUDACONV_STRUCT(AddShifted, (Read, other), (int, shift));
CUDACONV_STRUCT(AddBias, (Array, weights), (bool, per_pixel));
CUDACONV_STRUCT(TimesScale, (Array, weights));
CUDACONV_STRUCT(TimesLossScale, (Array, loss_scale));
CUDACONV_STRUCT(TimesGate, (Read, other));
CUDACONV_STRUCT(Standardise, (Read, moments));
CUDACONV_STRUCT(ThroughMoments, (Read, other), (Read, moments), (Read, means));
CUDACONV_STRUCT(Larger, (Read, other));
CUDACONV_STRUCT(WhereEqual, (Read, other), (Read, maximum));
CUDACONV_STRUCT(Mask, (Array, stream), (Array, threshold), (bool, whole_cases));
CUDACONV_STRUCT(TimesNumber, (Array, bits));
CUDACONV_STRUCT(Emit, (int, column), (int, row_width));
// Stands for 2x2 max pooling in a tiled convolution.
CUDACONV_STRUCT(Pool);
CUDACONV_STRUCT(AddUp, (Element, rounding));
CUDACONV_STRUCT(AddUpGradient, (Element, rounding), (Read, other), (std::optional<Array>, mean),
                (std::optional<Read>, moments));
CUDACONV_STRUCT(Centre, (Array, mean));
CUDACONV_STRUCT(Normalize, (Coefficients, by));
CUDACONV_STRUCT(NormalizeAsLearnt, (StoredNorm, norm), (bool, backward));
CUDACONV_STRUCT(ThroughStatistics, (Read, other), (Coefficients, by));
CUDACONV_STRUCT(TimesSlopeAsLearnt, (TimesSlope, slope), (NormalizeAsLearnt, by));
CUDACONV_STRUCT(TimesSlopeOfNormalized, (TimesSlope, slope), (Coefficients, by));

// ---- Updates ----

CUDACONV_STRUCT(Own, (Array, param), (Array, offset), (std::int64_t, size), (int, filters));
CUDACONV_STRUCT(PackedCopy, (Array, to), (int, channels), (int, rows), (int, columns), (bool, by_filters),
                (std::optional<Folding>, folded), (std::optional<Merging>, merged));
CUDACONV_STRUCT(Publish, (Own, own), (bool, averaged), (std::vector<PackedCopy>, copies));
CUDACONV_STRUCT(Learn, (Publish, publish), (kernels::Action, action), (Optimiser, optimiser), (bool, gathers),
                (int, width));
// Here and in Update, `channels` gives the order; see kernels/common/partial_sums.cuh.
CUDACONV_STRUCT(Partials, (Array, sums), (int, channels), (int, splits), (bool, per_case), (float, scale));
CUDACONV_STRUCT(Squares, (Array, place), (int, columns), (Element, element), (bool, transposed));
CUDACONV_STRUCT(Clipping, (Array, norm), (float, clip), (int, period));
CUDACONV_STRUCT(Update, (Learn, learn), (int, channels), (int, ways), (std::vector<Partials>, uses),
                (std::optional<Squares>, direction), (std::optional<Clipping>, clipping),
                (std::optional<Array>, loss_scale), (std::optional<Array>, checked_norm));
CUDACONV_STRUCT(AddUpSquares, (Array, chunks), (Array, sums));
CUDACONV_STRUCT(GradientNorm, (Array, sums), (Array, count), (Array, norm),
                (std::optional<Array>, loss_scale));
CUDACONV_STRUCT(Limit, (Publish, publish), (std::int64_t, rows), (float, least_spread), (float, most_spread),
                (float, ball), (bool, by_position));
CUDACONV_STRUCT(MuonProduct, (Own, own), (Squares, p), (Squares, q), (Squares, to), (int, columns),
                (int, depth), (int, height), (int, tasks), (int, ways), (bool, symmetric), (bool, polynomial),
                (bool, first_round));
CUDACONV_STRUCT(PlainMuonProduct, (MuonProduct, product));
CUDACONV_STRUCT(Weigh, (Own, own), (int, width), (Array, norm));
CUDACONV_STRUCT(MuonStep, (Publish, publish), (int, width), (Array, norm), (Squares, direction));

using Head =
    std::variant<OpCall, Copy, ReadInput, Remap, ShiftChannels, Fold, Unfold, MaxWindows, MaxabsWindows,
                 SumWindows, SpreadWindows, SumChannels, ChannelNormGradient, SumPixels, Broadcast,
                 GroupMoments, Multiply, WeightGradient, ConvolvePlanes, BiasGradient, TotalsOfCase,
                 MergeTotals, SumOverRanks, BatchStatistics, GradientStatistics>;
using EpilogueOp =
    std::variant<Activate, TimesSlope, RaisedTo, TimesPower, AddScaled, AddShifted, AddBias, TimesScale,
                 TimesLossScale, TimesNumber, TimesGate, Standardise, ThroughMoments, Larger, WhereEqual,
                 Mask, Emit, Pool, AddUp, AddUpGradient, Centre, Normalize, NormalizeAsLearnt,
                 ThroughStatistics, TimesSlopeOfNormalized, TimesSlopeAsLearnt>;
using UpdateCall =
    std::variant<Update, Limit, MuonProduct, PlainMuonProduct, Weigh, MuonStep, AddUpSquares, GradientNorm>;

}  // namespace calls
}  // namespace cudaconv::cuda
