// Every kernel for one vector type. See prelude.h.
#pragma once

#include "cudaconv/cpu/simd/batch_norm.h"
#include "cudaconv/cpu/simd/contraction.h"
#include "cudaconv/cpu/simd/elementwise.h"
#include "cudaconv/cpu/simd/finish.h"
#include "cudaconv/cpu/simd/layer_norm.h"
#include "cudaconv/cpu/simd/norm.h"
#include "cudaconv/cpu/simd/pool.h"
#include "cudaconv/cpu/simd/winograd.h"

namespace cudaconv::cpu::simd {

template <class V>
constexpr Kernels table(const char* name) {
  return {.name = name,
          .contract = contract<V>,
          .transform_inputs = transform_patches<V, 4>,
          .transform_gradients = transform_patches<V, 2>,
          .restore_outputs = restore_outputs<V>,
          .restore_weights = restore_weights<V>,
          .neuron = neuron<V>,
          .neuron_gradient = neuron_gradient<V>,
          .blend = blend<V>,
          .multiply = multiply<V>,
          .maximum = maximum<V>,
          .where_equal = where_equal<V>,
          .dropout = dropout<V>,
          .multiply_rows = multiply_rows<V>,
          .add_up_rows = add_up_rows<V>,
          .add_up_multiples = add_up_multiples<V>,
          .add_up_products = add_up_products<V>,
          .moments = moments<V>,
          .gradient_sums = gradient_sums<V>,
          .finish_rows = finish_rows<V>,
          .combine_rows = combine_rows<V>,
          .normalise_runs = normalise_runs<V>,
          .normalise_runs_gradient = normalise_runs_gradient<V>,
          .pool = pool<V>,
          .pool_gradient = pool_gradient<V>,
          .norm = norm<V>,
          .norm_gradient = norm_gradient<V>,
          .update = update<V>,
          .collect = collect<V>};
}

}  // namespace cudaconv::cpu::simd
