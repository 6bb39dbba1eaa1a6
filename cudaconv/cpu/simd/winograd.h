// The transforms of Winograd's F(2x2, 3x3), with vectors along the channels. ../winograd.h has the formulas.
// Each is one map of 4 values, applied down the columns and then along the rows.
#pragma once

#include "cudaconv/cpu/simd/finish.h"
#include "cudaconv/cpu/simd/prelude.h"

namespace cudaconv::cpu::simd {

// Walks a run of tiles, and says where each one's patch of kSide by kSide pixels lies.
template <class V, int kSide>
class PatchWalk {
 public:
  explicit PatchWalk(const Patches& patches)
      : patches_(patches),
        image_(patches.tiles.first / (patches.down * patches.across)),
        row_(patches.tiles.first / patches.across % patches.down),
        column_(patches.tiles.first % patches.across) {}

  static constexpr unsigned kWhole = (1U << (kSide * kSide)) - 1;

  void advance() {
    if (++column_ < patches_.across) return;
    column_ = 0;
    if (++row_ < patches_.down) return;
    row_ = 0;
    ++image_;
  }

  // Of its top left pixel, even if that is outside the image.
  [[nodiscard]] Index offset() const {
    return image_ * patches_.case_stride + (top() * patches_.shape.width + left()) * patches_.shape.channels;
  }

  // A bit for each of its pixels that is in the image, in row order.
  [[nodiscard]] unsigned inside() const {
    const bool is_clear = top() >= 0 && left() >= 0 && top() + kSide <= patches_.shape.height &&
                          left() + kSide <= patches_.shape.width;
    if (is_clear) return kWhole;
    unsigned across = 0;
    unsigned all = 0;
    CUDACONV_UNROLLED for (int x = 0; x < kSide; ++x) {
      across |= left() + x >= 0 && left() + x < patches_.shape.width ? 1U << x : 0;
    }
    CUDACONV_UNROLLED for (int y = 0; y < kSide; ++y) {
      all |= top() + y >= 0 && top() + y < patches_.shape.height ? across << (y * kSide) : 0;
    }
    return all;
  }

 private:
  [[nodiscard]] Index top() const { return patches_.top + 2 * row_; }
  [[nodiscard]] Index left() const { return patches_.left + 2 * column_; }

  Patches patches_;
  Index image_;
  Index row_;
  Index column_;
};

template <class V>
struct Four {
  V at[4];  // NOLINT(*-avoid-c-arrays)
};

template <class V>
CUDACONV_INLINED Four<V> spread(V d0, V d1, V d2, V d3) {
  return {{d0 - d2, d1 + d2, d2 - d1, d1 - d3}};
}

template <class V>
CUDACONV_INLINED Four<V> spread(V g0, V g1) {
  return {{g0, g0 + g1, g0 - g1, V::all(0) - g1}};
}

template <class V, int kSide>
CUDACONV_INLINED void transform_patch(const Patches& patches, const float* x, Index corner, unsigned inside,
                                      Spectra to) {
  const Index pixel = patches.shape.channels;
  const Index row = patches.shape.width * pixel;
  for (Index c = 0; c < patches.channels; c += V::kLanes) {
    Four<V> columns[kSide];  // NOLINT(*-avoid-c-arrays)
    CUDACONV_UNROLLED for (int j = 0; j < kSide; ++j) {
      V d[kSide];  // NOLINT(*-avoid-c-arrays)
      CUDACONV_UNROLLED for (int i = 0; i < kSide; ++i) {
        d[i] = (inside >> (i * kSide + j) & 1U) != 0 ? V::load(x + (corner + i * row + j * pixel + c))
                                                     : V::all(0);
      }
      if constexpr (kSide == 4) columns[j] = spread<V>(d[0], d[1], d[2], d[3]);
      if constexpr (kSide == 2) columns[j] = spread<V>(d[0], d[1]);
    }
    float* at = to.data + c;
    CUDACONV_UNROLLED for (int i = 0; i < 4; ++i) {
      Four<V> line{};
      if constexpr (kSide == 4)
        line = spread<V>(columns[0].at[i], columns[1].at[i], columns[2].at[i], columns[3].at[i]);
      if constexpr (kSide == 2) line = spread<V>(columns[0].at[i], columns[1].at[i]);
      CUDACONV_UNROLLED for (int j = 0; j < 4; ++j, at += to.position_stride) line.at[j].store(at);
    }
  }
}

template <class V, int kSide>
void transform_patches(Patches patches, const float* x, Spectra to) {
  PatchWalk<V, kSide> walk(patches);
  for (Index tile = 0; tile < patches.tiles.count; ++tile, walk.advance(), to.data += to.tile_stride) {
    // The first is compiled without the tests.
    if (const unsigned inside = walk.inside(); inside == walk.kWhole) {
      transform_patch<V, kSide>(patches, x, walk.offset(), walk.kWhole, to);
    } else {
      transform_patch<V, kSide>(patches, x, walk.offset(), inside, to);
    }
  }
}

// With kWhole, it has whole vectors of channels.
template <class V, bool kWhole>
CUDACONV_INLINED void restore_patch(const Patches& patches, Spectra from, const Finish& finish, float* y,
                                    unsigned inside) {
  const Index pixel = patches.shape.channels;
  const Index row = patches.shape.width * pixel;
  for (Index c = 0; c < patches.channels; c += V::kLanes) {
    Four<V> halves[2];  // NOLINT(*-avoid-c-arrays)
    const float* at = from.data + c;
    CUDACONV_UNROLLED for (int i = 0; i < 4; ++i) {
      Four<V> m{};
      CUDACONV_UNROLLED for (int j = 0; j < 4; ++j, at += from.position_stride) m.at[j] = V::load(at);
      halves[0].at[i] = m.at[0] + (m.at[1] + m.at[2]);
      halves[1].at[i] = (m.at[1] - m.at[2]) - m.at[3];
    }
    Four<V> values{};
    CUDACONV_UNROLLED for (int j = 0; j < 2; ++j) {
      const Four<V>& m = halves[j];
      values.at[j] = m.at[0] + (m.at[1] + m.at[2]);
      values.at[2 + j] = (m.at[1] - m.at[2]) - m.at[3];
    }
    if (finish.factors != nullptr) {
      CUDACONV_UNROLLED for (V& value : values.at) value =
          V::fused(value, V::load(finish.factors + c), V::load(finish.shifts + c));
    }
    if (finish.addend != nullptr) {
      CUDACONV_UNROLLED for (int k = 0; k < 4; ++k) {
        if ((inside >> k & 1U) != 0)
          values.at[k] = values.at[k] + V::load(finish.addend + k / 2 * row + k % 2 * pixel + c);
      }
    }
    if (finish.clamps) {
      CUDACONV_UNROLLED for (V& value : values.at) value =
          V::clamped(value, V::all(0), V::all(finish.ceiling));
    }
    const Index lanes = kWhole ? V::kLanes : std::min(V::kLanes, patches.channels - c);
    CUDACONV_UNROLLED for (int k = 0; k < 4; ++k) {
      if ((inside >> k & 1U) != 0) values.at[k].store(y + k / 2 * row + k % 2 * pixel + c, lanes);
    }
  }
  for (int k = 0; finish.neuron != nullptr && k < 4; ++k) {
    if ((inside >> k & 1U) == 0) continue;
    neuron_in_place<V>(finish.neuron->function)(*finish.neuron, y + k / 2 * row + k % 2 * pixel,
                                                patches.channels);
  }
}

template <class V>
void restore_outputs(Patches patches, Spectra from, Finish finish, float* y) {
  PatchWalk<V, 2> walk(patches);
  for (Index tile = 0; tile < patches.tiles.count; ++tile, walk.advance(), from.data += from.tile_stride) {
    const Index corner = walk.offset();
    if (const unsigned inside = walk.inside(); inside == walk.kWhole && patches.channels % V::kLanes == 0) {
      restore_patch<V, true>(patches, from, finish.from(0, corner), y + corner, walk.kWhole);
    } else {
      restore_patch<V, false>(patches, from, finish.from(0, corner), y + corner, inside);
    }
  }
}

template <class V>
CUDACONV_INLINED Four<V> gathered(V u0, V u1, V u2, V u3) {
  const V middle = (u1 + u2) * V::all(0.5F);
  return {{u0 + middle, (u1 - u2) * V::all(0.5F), middle + u3, V::all(0)}};
}

template <class V>
void restore_weights(Spectra from, float scale, Spectra to, Index rows, Index columns) {
  for (Index row = 0; row < rows; ++row, from.data += from.tile_stride, to.data += to.tile_stride) {
    for (Index c = 0; c < columns; c += V::kLanes) {
      Four<V> lines[4];  // NOLINT(*-avoid-c-arrays)
      const Index step = from.position_stride;
      CUDACONV_UNROLLED for (int i = 0; i < 4; ++i) {
        const float* at = from.data + 4 * i * step + c;
        lines[i] =
            gathered<V>(V::load(at), V::load(at + step), V::load(at + 2 * step), V::load(at + 3 * step));
      }
      const Index lanes = std::min(V::kLanes, columns - c);
      CUDACONV_UNROLLED for (int j = 0; j < 3; ++j) {
        const Four<V> taps = gathered<V>(lines[0].at[j], lines[1].at[j], lines[2].at[j], lines[3].at[j]);
        CUDACONV_UNROLLED for (int i = 0; i < 3; ++i) {
          float* sum = to.data + (3 * i + j) * to.position_stride + c;
          V::fused(taps.at[i], V::all(scale), V::load(sum, lanes)).store(sum, lanes);
        }
      }
    }
  }
}

}  // namespace cudaconv::cpu::simd
