// The loops of batch norm. kernels.h says what each does.
#pragma once

#include "cudaconv/cpu/simd/prelude.h"

namespace cudaconv::cpu::simd {

template <class V>
void add_up_products(Centred a, Centred b, float* sums, Index rows, Index columns) {
  constexpr Index kBand = 64;  // rows that stay in the cache while their columns are walked
  for (Index top = 0; top < rows; top += kBand) {
    const Index end = std::min(rows, top + kBand) * columns;
    for (Index i = 0; i < columns; i += V::kLanes) {
      const V a_centre = V::load(a.centre + i);
      const V b_centre = V::load(b.centre + i);
      V sum = V::all(0);
      for (Index at = top * columns + i; at < end; at += columns) {
        sum = V::fused(V::load(a.rows + at) - a_centre, V::load(b.rows + at) - b_centre, sum);
      }
      (V::load(sums + i) + sum).store(sums + i, std::min(V::kLanes, columns - i));
    }
  }
}

template <class V>
void rescale_rows(Centred x, const float* factors, const float* addends, Index addend_stride, float* y,
                  Index rows, Index columns) {
  const Index rest = columns % V::kLanes;
  const Index whole = columns - rest;
  for (Index r = 0; r < rows; ++r, x.rows += columns, addends += addend_stride, y += columns) {
    for (Index i = 0; i < columns; i += V::kLanes) {
      const V centred = V::load(x.rows + i) - V::load(x.centre + i);
      const V result = V::fused(centred, V::load(factors + i), V::load(addends + i));
      if (i < whole) {
        result.store(y + i);
      } else {
        result.store(y + i, rest);
      }
    }
  }
}

}  // namespace cudaconv::cpu::simd
