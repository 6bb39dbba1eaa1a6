// The one product behind every direction of conv, local and small fc layers. It reads tensors where they lie.
//
//        depth             1 to 4 vectors
//   +-------------+       +--------------+          +--------------+
//   | a, one float|   x   | b, a chunk   |   adds   | c, registers | up to 8 rows, each
//   | at a time   |       | that fits L1 |    to    |              | anywhere in memory
//   +-------------+       +--------------+          +--------------+
//
// The loops, from the outside: blocks of rows, chunks of the depth, groups, panels of columns, tiles. The
// order of each sum depends on the depth and the columns alone, so a case gives the same bits in a piece of
// any size, and in any part.
#pragma once

#include "cudaconv/cpu/simd/finish.h"
#include "cudaconv/cpu/simd/prelude.h"

namespace cudaconv::cpu::simd {

inline constexpr Index kChunkFloats = 5120;  // of b; the rest of a 32 KiB cache is left to a and c
inline constexpr Index kColumnwiseDepth = 64;
inline constexpr Index kRowsWorthPacking = 32;

// One chunk of the depth, from some column on.
struct Chunk {
  const float* a;
  const float* b;
  float* c;
  std::array<Axis, 3> depth;
  Index panel_stride;
  Index columns;
  float scale;
  bool accumulate;
  Finish finish;  // does nothing, unless this is the last chunk
};

struct RowOffsets {
  Index a;
  Index c;
};

// Memory that will soon be needed, asked for bit by bit during the arithmetic.
template <class V>
struct Foresight {
  Foresight(const float* start, Index floats, Index steps)
      : next(reinterpret_cast<const char*>(start)), pace(ceil_div<Index>(floats * sizeof(float), steps)) {}

  const char* next;
  Index pace;  // bytes for each step of a tile
};

// Plain arrays, since GCC 12 merges std::array's accessors across sizes and then warns of overruns.
template <class V, int kRows, int kVectors>
struct Tile {
  V sums[kRows][kVectors];  // NOLINT(*-avoid-c-arrays)

  CUDACONV_INLINED void clear() {
    CUDACONV_UNROLLED for (int row = 0; row < kRows; ++row) {
      CUDACONV_UNROLLED for (int v = 0; v < kVectors; ++v) sums[row][v] = V::all(0);
    }
  }

  // One step of the depth. The vectors of b lie `apart`.
  template <bool kByColumn>
  CUDACONV_INLINED void add(const float* const* a, Index at, const float* b, Index apart) {
    V columns[kVectors];  // NOLINT(*-avoid-c-arrays)
    CUDACONV_UNROLLED for (int v = 0; v < kVectors; ++v) columns[v] = V::load(b + v * apart);
    CUDACONV_UNROLLED for (int row = 0; row < kRows; ++row) {
      CUDACONV_UNROLLED for (int v = 0; v < kVectors; ++v) {
        const V factor = kByColumn ? V::load(a[row] + at + v * V::kLanes) : V::all(a[row][at]);
        sums[row][v] = V::fused(factor, columns[v], sums[row][v]);
      }
    }
  }

  CUDACONV_INLINED void multiply(const Chunk& chunk, const RowOffsets* rows) {
    const float* a[kRows];  // NOLINT(*-avoid-c-arrays)
    CUDACONV_UNROLLED for (int row = 0; row < kRows; ++row) a[row] = chunk.a + rows[row].a;
    clear();
    const auto& [outer, middle, inner] = chunk.depth;
    for (Index i = 0; i < outer.count; ++i) {
      for (Index j = 0; j < middle.count; ++j) {
        Index at = i * outer.a_stride + j * middle.a_stride;
        const float* b = chunk.b + (i * outer.other_stride + j * middle.other_stride);
        for (Index left = inner.count; left > 0; --left, at += inner.a_stride, b += inner.other_stride) {
          add<false>(a, at, b, V::kLanes == kPanel ? chunk.panel_stride : V::kLanes);
        }
      }
    }
  }

  // The same for a depth of one axis, which leaves registers for looking ahead.
  CUDACONV_INLINED void multiply_flat(const Chunk& chunk, const RowOffsets* rows, const char*& ahead,
                                      Index pace) {
    const float* a[kRows];  // NOLINT(*-avoid-c-arrays)
    CUDACONV_UNROLLED for (int row = 0; row < kRows; ++row) {
      a[row] = chunk.a + rows[row].a;
      CUDACONV_OPAQUE(a[row]);
    }
    clear();
    const Axis inner = chunk.depth[2];
    const float* b = chunk.b;
    for (Index at = 0, end = inner.count * inner.a_stride; at != end;
         at += inner.a_stride, b += inner.other_stride) {
      CUDACONV_OPAQUE(at);
      CUDACONV_PREFETCH(ahead);
      ahead += pace;
      add<false>(a, at, b, V::kLanes == kPanel ? chunk.panel_stride : V::kLanes);
    }
  }

  CUDACONV_INLINED void store(const Chunk& chunk, const RowOffsets* rows, Index column) {
    const Index last_lanes = std::min(V::kLanes, chunk.columns - column - (kVectors - 1) * V::kLanes);
    float* const corner = chunk.c + column;
    if (const V scale = V::all(chunk.scale); chunk.accumulate) {
      CUDACONV_UNROLLED for (int row = 0; row < kRows; ++row) {
        CUDACONV_UNROLLED for (int v = 0; v < kVectors; ++v) {
          const float* c = corner + rows[row].c + v * V::kLanes;
          const bool whole = v < kVectors - 1 || last_lanes == V::kLanes;
          sums[row][v] = V::fused(sums[row][v], scale, whole ? V::load(c) : V::load(c, last_lanes));
        }
      }
    }
    finish(chunk.finish, rows, column);
    CUDACONV_UNROLLED for (int row = 0; row < kRows; ++row) {
      float* c = corner + rows[row].c;
      CUDACONV_UNROLLED for (int v = 0; v < kVectors - 1; ++v) sums[row][v].store(c + v * V::kLanes);
      sums[row][kVectors - 1].store(c + (kVectors - 1) * V::kLanes, last_lanes);
    }
  }

  CUDACONV_INLINED void finish(const Finish& last, const RowOffsets* rows, Index column) {
    if (last.factors != nullptr) {
      CUDACONV_UNROLLED for (int v = 0; v < kVectors; ++v) {
        const V factor = V::load(last.factors + column + v * V::kLanes);
        const V shift = V::load(last.shifts + column + v * V::kLanes);
        CUDACONV_UNROLLED for (int row = 0; row < kRows; ++row) sums[row][v] =
            V::fused(sums[row][v], factor, shift);
      }
    }
    if (last.addend != nullptr) {
      CUDACONV_UNROLLED for (int row = 0; row < kRows; ++row) {
        CUDACONV_UNROLLED for (int v = 0; v < kVectors; ++v) {
          sums[row][v] = sums[row][v] + V::load(last.addend + rows[row].c + column + v * V::kLanes);
        }
      }
    }
    if (last.clamps) {
      CUDACONV_UNROLLED for (int row = 0; row < kRows; ++row) {
        CUDACONV_UNROLLED for (int v = 0; v < kVectors; ++v) {
          sums[row][v] = V::clamped(sums[row][v], V::all(0), V::all(last.ceiling));
        }
      }
    }
  }
};

template <class V, int kRows, int kVectors>
void multiply_tiles(const Chunk& chunk, const RowOffsets* rows, Index tiles, Foresight<V>& foresight) {
  Tile<V, kRows, kVectors> tile;  // NOLINT(*-member-init): each product starts by clearing it
  // Lower tiles are too rare to repay the code.
  if constexpr (kRows + 2 >= V::kTileRows[kVectors - 1]) {
    if (chunk.depth[0].count == 1 && chunk.depth[1].count == 1 && chunk.depth[2].a_stride != 0) {
      const char* ahead = foresight.next;
      for (const Index pace = foresight.pace; tiles > 0; --tiles, rows += kRows) {
        tile.multiply_flat(chunk, rows, ahead, pace);
        tile.store(chunk, rows, 0);
      }
      foresight.next = ahead;
    }
  }
  for (; tiles > 0; --tiles, rows += kRows) {
    tile.multiply(chunk, rows);
    tile.store(chunk, rows, 0);
  }
}

// Where each step of a chunk's depth lies in a and in b. A depthwise filter's own loops would be too short.
struct Taps {
  std::array<Index, kColumnwiseDepth> a;
  std::array<Index, kColumnwiseDepth> b;
  Index count;
};

// Takes the columns from `column` on, kVectors vectors at a time while it can.
template <class V, int kRows, int kVectors>
void multiply_along_rows(const Chunk& chunk, const Taps& taps, const RowOffsets* rows, Index column) {
  const float* a[kRows];  // NOLINT(*-avoid-c-arrays)
  CUDACONV_UNROLLED for (int row = 0; row < kRows; ++row) {
    a[row] = chunk.a + rows[row].a;
    CUDACONV_OPAQUE(a[row]);
  }
  for (; column + (kVectors - 1) * V::kLanes < chunk.columns; column += kVectors * V::kLanes) {
    Tile<V, kRows, kVectors> tile;  // NOLINT(*-member-init): cleared next
    tile.clear();
    const float* b = chunk.b + column;
    for (Index k = 0; k < taps.count; ++k)
      tile.template add<true>(a, taps.a[k] + column, b + taps.b[k], V::kLanes);
    tile.store(chunk, rows, column);
  }
  if constexpr (kVectors > 1) {
    if (column < chunk.columns) multiply_along_rows<V, kRows, kVectors / 2>(chunk, taps, rows, column);
  }
}

// With a vector of a for each of b, little is used twice, so tiles follow the order of memory. Low ones are
// wide, to have sums enough in flight.
template <class V, int kRows>
void multiply_tiles_by_column(const Chunk& chunk, const RowOffsets* rows, Index tiles,
                              Foresight<V>& /*foresight*/) {
  Taps taps;  // NOLINT(*-member-init): written before it is read
  taps.count = 0;
  const auto& [outer, middle, inner] = chunk.depth;
  for (Index i = 0; i < outer.count; ++i) {
    for (Index j = 0; j < middle.count; ++j) {
      for (Index k = 0; k < inner.count; ++k, ++taps.count) {
        taps.a[taps.count] = i * outer.a_stride + j * middle.a_stride + k * inner.a_stride;
        taps.b[taps.count] = i * outer.other_stride + j * middle.other_stride + k * inner.other_stride;
      }
    }
  }
  constexpr int kVectors = kRows <= 2 ? 4 : 2;
  for (; tiles > 0; --tiles, rows += kRows) multiply_along_rows<V, kRows, kVectors>(chunk, taps, rows, 0);
}

// By rows - 1.
template <class V>
using TileFunctions = std::array<void (*)(const Chunk&, const RowOffsets*, Index, Foresight<V>&), 8>;

template <class V, int kVectors, int... kRows>
constexpr TileFunctions<V> tiles_of_width(std::integer_sequence<int, kRows...> /*rows*/) {
  return {multiply_tiles<V, kRows + 1, kVectors>...};
}

// By vectors - 1.
template <class V, int... kVectors>
constexpr std::array<TileFunctions<V>, sizeof...(kVectors)> all_tiles(
    std::integer_sequence<int, kVectors...> /*vectors*/) {
  return {tiles_of_width<V, kVectors + 1>(std::make_integer_sequence<int, V::kTileRows[kVectors]>())...};
}

template <class V, int... kRows>
constexpr TileFunctions<V> tiles_by_column(std::integer_sequence<int, kRows...> /*rows*/) {
  return {multiply_tiles_by_column<V, kRows + 1>...};
}

// Tiles of nearly equal height, since one of a row or two would wait on its own sums.
template <class V>
void cover_rows(const TileFunctions<V>& functions, int tallest, const Chunk& chunk, const RowOffsets* rows,
                int count, Foresight<V>& foresight) {
  const int tiles = ceil_div(count, tallest);
  const int height = count / tiles;
  const int taller = count % tiles;
  if (taller > 0) functions[height](chunk, rows, taller, foresight);
  functions[height - 1](chunk, rows + taller * (height + 1), tiles - taller, foresight);
}

template <class V>
void make_dense(std::array<Axis, 3>& depth, Index Axis::* stride, Index width) {
  for (int axis = 2; axis >= 0; --axis) {
    depth[axis].*stride = width;
    width *= depth[axis].count;
  }
}

// Rows of b that lie far apart compete for a few sets of the cache, so they are copied together.
template <class V>
void pack_b(Chunk& chunk, Index vectors, float* packed) {
  const auto& [outer, middle, inner] = chunk.depth;
  float* to = packed;
  for (Index i = 0; i < outer.count; ++i) {
    for (Index j = 0; j < middle.count; ++j) {
      const float* from = chunk.b + (i * outer.other_stride + j * middle.other_stride);
      for (Index k = 0; k < inner.count; ++k, from += inner.other_stride) {
        for (Index v = 0; v < vectors; ++v, to += V::kLanes) V::load(from + v * V::kLanes).store(to);
      }
    }
  }
  chunk.b = packed;
  make_dense<V>(chunk.depth, &Axis::other_stride, vectors * V::kLanes);
}

// So do the depths of an a whose rows lie side by side. Each sliver of rows gets an array of its own.
template <class V>
void pack_a(Chunk& chunk, const RowOffsets* rows, Index count, RowOffsets* packed_rows, float* packed) {
  const auto& [outer, middle, inner] = chunk.depth;
  const Index pitch = (outer.count * middle.count * inner.count + 2) * kSliver;
  std::array<Index, kBlockRows> starts;  // NOLINT(*-member-init): written before it is read
  Index slivers = 0;
  for (Index row = 0; row < count; ++row) {
    const Index at = rows[row].a;
    if (row == 0 || at < starts[slivers - 1] || at >= starts[slivers - 1] + kSliver) starts[slivers++] = at;
    packed_rows[row] = {(slivers - 1) * pitch + at - starts[slivers - 1], rows[row].c};
  }
  float* to = packed;
  for (Index i = 0; i < outer.count; ++i) {
    for (Index j = 0; j < middle.count; ++j) {
      const float* from = chunk.a + (i * outer.a_stride + j * middle.a_stride);
      for (Index k = 0; k < inner.count; ++k, from += inner.a_stride, to += kSliver) {
        for (Index s = 0; s < slivers; ++s)
          std::memcpy(to + s * pitch, from + starts[s], kSliver * sizeof(float));
      }
    }
  }
  chunk.a = packed;
  make_dense<V>(chunk.depth, &Axis::a_stride, kSliver);
}

// One part of a Contraction.
template <class V>
class Multiplier {
 public:
  explicit Multiplier(const Contraction& product)
      : product_(product),
        vectors_(static_cast<int>(ceil_div(product.columns, V::kLanes))),
        panels_(product.by_column ? 1 : ceil_div(vectors_, kWidest)),
        own_rows_{0, product.rows[0].count * product.rows[1].count * product.rows[2].count},
        own_panels_{0, panels_} {
    if (product.parts > 1) {
      // A part of few rows would read all of b for little work.
      const bool is_low = own_rows_.count < 2 * kWholeTiles * product.parts;
      Share& cut = is_low && panels_ >= product.parts ? own_panels_ : own_rows_;
      cut = share(cut.count, product.part, product.parts);
    }
    const auto& [outer, middle, inner] = product.depth;
    const Index depth = outer.count * middle.count * inner.count;
    Index room =
        product.by_column ? kColumnwiseDepth : kChunkFloats / (std::min(vectors_, kWidest) * V::kLanes);
    packs_a_ = product.workspace != nullptr && panels_ > 2 && product.rows[2].count >= 2 * kSliver &&
               inner.a_stride >= kCrowdedStride;
    if (packs_a_) room = std::min(room, kDeepestPacked);
    in_chunks_ = depth > room;
    for (int axis = 2; in_chunks_ && axis >= 0; --axis) {
      const Index count = product.depth[axis].count;
      steps_[axis] = ceil_div(count, ceil_div(count, room));
      room /= steps_[axis];
    }
    // If all of b stays in the cache, short blocks write c nearly in the order of memory.
    is_shallow_ = depth * product.columns <= kChunkFloats && own_rows_.count > kBlockRows;
    if (is_shallow_ && panels_ > 1) block_ = kWholeTiles;
  }

  void run() const {
    if (own_rows_.count == 0) return;
    std::array<RowOffsets, kBlockRows> rows;  // NOLINT(*-member-init): written before it is read
    const auto [outer, middle, inner] = product_.rows;
    Index block = own_rows_.count;
    if (block > block_) block = round_up(ceil_div(block, ceil_div(block, block_)), kWholeTiles);
    Index count = 0;
    for (Index row = own_rows_.first, end = row + own_rows_.count; row < end;) {
      const Index line = row / inner.count;
      const Index first = row % inner.count;
      const Index i = line / middle.count;
      const Index j = line % middle.count;
      RowOffsets next{i * outer.a_stride + j * middle.a_stride + first * inner.a_stride,
                      i * outer.other_stride + j * middle.other_stride + first * inner.other_stride};
      const Index run = std::min({inner.count - first, end - row, block - count});
      for (Index k = 0; k < run; ++k, next.a += inner.a_stride, next.c += inner.other_stride)
        rows[count++] = next;
      row += run;
      if (count == block || row == end)
        multiply_block(rows.data(), static_cast<int>(std::exchange(count, 0)));
    }
  }

 private:
  static constexpr int kWidest = V::kTileRows.size();
  static constexpr Index kCrowdedStride = 96;

  [[nodiscard]] Index first_column(Index panel) const {
    return std::min(product_.columns,
                    (panel * (vectors_ / panels_) + std::min<Index>(panel, vectors_ % panels_)) * V::kLanes);
  }

  void multiply_block(const RowOffsets* rows, int count) const {
    const Contraction& p = product_;
    Chunk chunk{p.a, p.b, p.c, p.depth, p.panel_stride, p.columns, p.scale, p.accumulate, p.finish};
    if (in_chunks_) {
      multiply_chunks(chunk, rows, count);
    } else {
      multiply_groups(chunk, rows, count);
    }
    if (p.finish.neuron == nullptr) return;
    const Index first = first_column(own_panels_.first);
    const Index columns = first_column(own_panels_.first + own_panels_.count) - first;
    const auto apply = neuron_in_place<V>(p.finish.neuron->function);
    for (int row = 0; row < count; ++row) {
      for (Index group = 0; group < p.groups.count; ++group) {
        apply(*p.finish.neuron, p.c + rows[row].c + group * p.groups.c_stride + first, columns);
      }
    }
  }

  void multiply_chunks(Chunk chunk, const RowOffsets* rows, int count) const {
    const auto& [outer, middle, inner] = product_.depth;
    for (Index i = 0; i < outer.count; i += steps_[0]) {
      chunk.depth[0].count = std::min(steps_[0], outer.count - i);
      for (Index j = 0; j < middle.count; j += steps_[1]) {
        chunk.depth[1].count = std::min(steps_[1], middle.count - j);
        for (Index k = 0; k < inner.count; k += steps_[2]) {
          chunk.depth[2].count = std::min(steps_[2], inner.count - k);
          chunk.a = product_.a + (i * outer.a_stride + j * middle.a_stride + k * inner.a_stride);
          chunk.b = product_.b + (i * outer.other_stride + j * middle.other_stride + k * inner.other_stride);
          const bool is_last =
              i + steps_[0] >= outer.count && j + steps_[1] >= middle.count && k + steps_[2] >= inner.count;
          chunk.finish = is_last ? product_.finish : Finish{};
          multiply_groups(chunk, rows, count);
          chunk.accumulate = true;
        }
      }
    }
  }

  // Narrow groups share cache lines, so all of them take their turn before the next chunk.
  void multiply_groups(Chunk chunk, const RowOffsets* rows, int count) const {
    const Groups& groups = product_.groups;
    multiply_chunk(chunk, rows, count);
    for (Index group = 1; group < groups.count; ++group) {
      chunk.a += groups.a_stride;
      chunk.b += groups.b_stride;
      chunk.c += groups.c_stride;
      chunk.finish = chunk.finish.from(groups.c_stride, groups.c_stride);
      multiply_chunk(chunk, rows, count);
    }
  }

  void multiply_chunk(const Chunk& chunk, const RowOffsets* rows, int count) const {
    Foresight<V> foresight = foresee(chunk, rows, count);
    if (product_.by_column) {
      static constexpr auto kTiles = tiles_by_column<V>(std::make_integer_sequence<int, kByColumnRows>());
      cover_rows<V>(kTiles, kByColumnRows, chunk, rows, count, foresight);
    } else if (packs_a_) {
      std::array<RowOffsets, kBlockRows> packed_rows;  // NOLINT(*-member-init): written before it is read
      Chunk packed = chunk;
      pack_a<V>(packed, rows, count, packed_rows.data(), product_.workspace);
      multiply_panels(packed, packed_rows.data(), count, foresight);
    } else {
      multiply_panels(chunk, rows, count, foresight);
    }
  }

  // A guess at what follows this chunk and is not in the cache: the next chunk of an `a` that lies along the
  // depth, or with a small b the next block of the wider of a and c. Otherwise it is b, which multiply_panels
  // sees to.
  [[nodiscard]] Foresight<V> foresee(const Chunk& chunk, const RowOffsets* rows, int count) const {
    const Axis& inner = chunk.depth[2];
    const Index steps =
        std::max<Index>(1, inner.count * own_panels_.count * ceil_div(count, V::kTileRows.back()));
    if (product_.workspace != nullptr) {
      const Index floats = inner.count * inner.a_stride;
      if (inner.a_stride <= count) return {chunk.a + floats, floats, steps};
    } else if (is_shallow_) {
      const Axis& next = product_.rows[2];
      if (next.a_stride == inner.count && inner.count > product_.columns) {
        return {chunk.a + rows[count - 1].a + inner.count, count * inner.count, steps};
      }
      if (next.other_stride == product_.columns) {
        return {chunk.c + rows[count - 1].c + product_.columns, count * product_.columns, steps};
      }
    }
    return {chunk.b, 0, 1};
  }

  void multiply_panels(const Chunk& whole, const RowOffsets* rows, int count, Foresight<V> foresight) const {
    static constexpr auto kTiles = all_tiles<V>(std::make_integer_sequence<int, kWidest>());
    alignas(64) std::array<float, kChunkFloats> packed;  // NOLINT(*-member-init): written before it is read
    const int narrow = vectors_ / panels_;
    const int wider = vectors_ % panels_;
    const Axis& inner = whole.depth[2];
    const bool foresees_b = foresight.pace == 0 && inner.other_stride == kPanel;
    Index column = first_column(own_panels_.first);
    for (Index panel = own_panels_.first; panel < own_panels_.first + own_panels_.count; ++panel) {
      const int vectors = narrow + (panel < wider ? 1 : 0);
      const int tallest = V::kTileRows[vectors - 1];
      Chunk chunk = whole;
      chunk.b += column / kPanel * whole.panel_stride + column % kPanel;
      chunk.c += column;
      chunk.columns -= column;
      chunk.finish = whole.finish.from(column, column);
      if (foresees_b) {
        foresight = {chunk.b + ceil_div(vectors * V::kLanes, kPanel) * whole.panel_stride, kPanel,
                     ceil_div(count, tallest)};
      }
      if (count >= kRowsWorthPacking && inner.other_stride > std::max(kPanel, 2 * vectors * V::kLanes)) {
        pack_b<V>(chunk, vectors, packed.data());
      }
      cover_rows<V>(kTiles[vectors - 1], tallest, chunk, rows, count, foresight);
      column += vectors * V::kLanes;
    }
  }

  static constexpr int kByColumnRows = std::min(6, V::kTileRows[1]);

  const Contraction& product_;
  int vectors_;
  int panels_;
  Share own_rows_;
  Share own_panels_;
  Index block_ = kBlockRows;
  std::array<Index, 3> steps_{};  // of a chunk, along each axis of the depth
  bool in_chunks_ = false;
  bool is_shallow_ = false;
  bool packs_a_ = false;
};

template <class V>
void contract(const Contraction& product) {
  Multiplier<V>(product).run();
}

}  // namespace cudaconv::cpu::simd
