// One parameter's share of a step's update: add up the partial sums in a fixed order, apply the
// optimiser, and write the bf16 copies. A thread takes S::width neighbouring filters, and S::ways threads
// share their partial sums: up to 8 in a warp, so that neighbouring lanes still read whole sectors.
#pragma once

#include "cudaconv/cuda/kernels/common/number.cuh"
#include "cudaconv/cuda/kernels/common/partial_sums.cuh"
#include "cudaconv/cuda/kernels/update/clipping.cuh"
#include "cudaconv/cuda/kernels/update/limits.cuh"
#include "cudaconv/cuda/kernels/update/muon.cuh"

namespace cudaconv::kernels {

// S::splits partial sums from one use of the parameter, or with S::per_case one for each case.
template <class S>
struct Partials {
  // Weight `index` has that `place` in the order that update U walks in.
  template <class U, int N, class B>
  CUDACONV_INLINE static void add(const B& block, int index, int place, int way, float (&total)[N]) {
    using Order = SumsOrder<U::size, S::channels, U::filters>;
    const float* first =
        S::Sums::template as<float>(block) + (S::channels == U::channels ? place : Order::place_of(index));
    const int splits = S::per_case ? block.arguments.cases : S::splits;
    constexpr int in_flight = least(ceil_div(S::splits, U::ways), kPartialsInFlight);
#pragma unroll 1
    for (int done = way; done < splits; done += in_flight * U::ways) {
      float parts[in_flight][N] = {};
#pragma unroll
      for (int k = 0; k < in_flight; ++k) {
        const long long split = done + k * U::ways;
        if (split < splits) load_floats<N>(first + split * Order::size, parts[k]);
      }
#pragma unroll
      for (int k = 0; k < in_flight * N; ++k) total[k % N] += S::scale * parts[k / N][k % N];
    }
  }
};

// A bf16 copy in which each tap has S::channels channels. With several S::rows it is kept by S::columns.
template <class S>
struct PackedCopy {
  template <int Filters, int N, class B>
  CUDACONV_INLINE static void write(const B& block, int index, const float (&weights)[N]) {
    const int filter = modulo(index, Filters);
    const int row = over(index, Filters);
    if constexpr (S::has_merged) {
      const int first = over(row, S::own_channels) * S::channels + modulo(row, S::own_channels);
#pragma unroll
      for (int i = 0; i < N; ++i)
        store<Filters, 1>(block, first + first_own_channel<S, S::channels>(filter + i), filter + i,
                          {weights[i]});
    } else if constexpr (S::has_folded) {
      store<Filters>(block, S::Folded::folded_row(row), filter, weights);
    } else {
      store<Filters>(block, row, filter, weights);
    }
  }

  template <int Filters, int N, class B>
  CUDACONV_INLINE static void store(const B& block, int row, int filter, const float (&weights)[N]) {
    using Packed = Packing<S::channels, Filters, S::rows, S::by_filters>;
    const int channel = modulo(row, S::channels);
    const int tap = over(row, S::channels);
    const int start = S::rows == 1
                          ? tap * Packed::tap_bytes
                          : modulo(tap, S::columns) * Packed::tap_bytes + over(tap, S::columns) * 128;
    char* to = S::To::base(block) + start + Packed::matrix(over(channel, 8), over(filter, 8)) +
               modulo(channel, 8) * 16 + modulo(filter, 8) * 2;
    store_packed<kHalf>(to, weights);
  }
};

// What a thread keeps of its weights while it waits for their gradient.
template <class S>
struct Learnt {
  static constexpr int width = S::width;
  using Rule = Descent<S::optimiser>;

  float weights[width] = {};
  float increments[width] = {};
  float squares[width] = {};
  float pending[width] = {};

  template <class B>
  CUDACONV_INLINE void load(const B& block, int index) {
    if constexpr (Rule::moves_weights)
      load_floats<width>(own<S>(block, block.arguments.weights, index), weights);
    if constexpr (learns(S::action))
      load_floats<width>(own<S>(block, block.arguments.increments, index), increments);
    if constexpr (Rule::keeps_squares)
      load_floats<width>(own<S>(block, block.arguments.squares, index), squares);
    if constexpr (S::gathers) load_floats<width>(own<S>(block, block.arguments.pending, index), pending);
  }

  template <class B>
  CUDACONV_INLINE void store(const B& block, int index) const {
    store_floats<width>(own<S>(block, block.arguments.increments, index), increments);
    if constexpr (Rule::moves_weights)
      store_floats<width>(own<S>(block, block.arguments.weights, index), weights);
    if constexpr (Rule::keeps_squares)
      store_floats<width>(own<S>(block, block.arguments.squares, index), squares);
    if constexpr (S::gathers) store_floats<width>(own<S>(block, block.arguments.pending, index), pending);
  }

  // Muon leaves the weights alone, and turns `sums` into its X.
  CUDACONV_INLINE void learn(const StepRule& rule, float (&sums)[width]) {
#pragma unroll
    for (int i = 0; i < width; ++i) {
      Number<> sum = sums[i];
      Number<> gathered = pending[i];
      Weight<Number<>> weight{weights[i], increments[i], squares[i]};
      cudaconv::learn<S::optimiser, S::gathers>(rule, sum, gathered, weight);
      sums[i] = sum.v;
      pending[i] = gathered.v;
      weights[i] = weight.value.v;
      increments[i] = weight.increment.v;
      squares[i] = weight.square.v;
    }
  }
};

// For a kernel that holds a whole gradient in registers: learns from pair_of(strip, plane), a lane's sums in
// `Strips` strips of 8 rows by `Planes` planes. The first of the `rows` rows starts at weight number `first`.
template <class S, int Strips, int Planes, class B, class F>
CUDACONV_INLINE void update_rows(const B& block, int first, int rows, int first_plane, F pair_of) {
  constexpr int across = Planes / 4;
  constexpr int together = least(Learnt<S>::Rule::keeps_squares || S::gathers ? 2 : 4, Strips * across);
  static_assert(Planes % 4 == 0 && Strips * across % together == 0);
  const StepRule rule = *rule_of<S>(block);
  // Each Lines gives a lane two runs of four weights.
  const auto row = [&](int run) { return run / 2 / across * 8 + Lines::row(run % 2); };
  const auto filter = [&](int run) { return (first_plane + run / 2 % across * 4) * 8 + Lines::filter(); };
  const auto index = [&](int run) { return first + row(run) * S::filters + filter(run); };
  const auto exists = [&](int run) { return row(run) < rows && filter(run) < S::filters; };
#pragma unroll
  for (int done = 0; done < Strips * across; done += together) {
    Learnt<S> learnt[2 * together];
#pragma unroll
    for (int k = 0; k < 2 * together; ++k) {
      if (exists(2 * done + k)) learnt[k].load(block, index(2 * done + k));
    }
#pragma unroll
    for (int n = done; n < done + together; ++n) {
      Lines lines([&](int plane) { return pair_of(n / across, n % across * 4 + plane); });
#pragma unroll
      for (int run = 2 * n; run < 2 * n + 2; ++run) {
        if (!exists(run)) continue;
        Learnt<S>& own = learnt[run - 2 * done];
        own.learn(rule, lines.at[run % 2]);
        own.store(block, index(run));
        publish<S>(block, rule, index(run), own.weights);
      }
    }
  }
}

// The kernel before writes only gradients, so all else is asked for before `wait_for_them`.
template <class S, class B, class F>
CUDACONV_INLINE void update(const B& block, int own_block, F wait_for_them) {
  using Order = SumsOrder<S::size, S::channels, S::filters>;
  constexpr int width = S::width;
  constexpr int per_warp = 32 / least(S::ways, 8);
  constexpr int warps = ceil_div(S::ways, 8);
  const long long wanted =
      ((static_cast<long long>(own_block) * (B::warps / warps) + over(warp_index(), warps)) * per_warp +
       modulo(lane_index(), per_warp)) *
      width;
  const int place = wanted < Order::size ? static_cast<int>(wanted) : 0;
  const int weight = Order::weight_at(place);
  const int index = most(weight, 0);
  const int way = modulo(warp_index(), warps) * 8 + over(lane_index(), per_warp);
  const bool writes = way == 0 && wanted < Order::size && weight >= 0;

  Learnt<S> learnt;
  if (writes) learnt.load(block, index);
  StepRule rule{};
  if constexpr (learns(S::action)) {
    rule = *rule_of<S>(block);
    // A long batch may have pushed the next step's rule out of the cache.
    if (wanted == 0) prefetch(rule_of<S>(block) + block.arguments.params);
  }

  wait_for_them();
  float gradient[width] = {};
  if constexpr (S::action == Action::apply_gradient)
    load_floats<width>(own<S>(block, block.arguments.gradient, index), gradient);
  S::Uses::visit([&](auto use) { use.template add<S>(block, index, place, way, gradient); });
#pragma unroll
  for (int mask = per_warp; mask < 32; mask *= 2) {
#pragma unroll
    for (float& sum : gradient) sum += from_lane_xor(sum, mask);
  }
  if constexpr (warps > 1) {
    const auto of_warp = [&](int warp) { return shared_memory() + (warp * per_warp + lane_index()) * 16; };
    if (lane_index() < per_warp) store_floats<width>(of_warp(warp_index()), gradient);
    sync_block();
#pragma unroll
    for (int other = 1; writes && other < warps; ++other) {
      float part[width];
      load_floats<width>(of_warp(warp_index() + other), part);
#pragma unroll
      for (int i = 0; i < width; ++i) gradient[i] += part[i];
    }
  }
  if (!writes) return;

  if constexpr (S::has_loss_scale) {
    const float inverse = 1 / *S::LossScale::template as<float>(block);
#pragma unroll
    for (float& sum : gradient) sum *= inverse;
  }
  if constexpr (S::action == Action::store_gradient) {
    store_floats<width>(own<S>(block, block.arguments.gradient, index), gradient);
    return;
  }
  if constexpr (S::has_clipping) {
    const float factor = clipping_factor(rule, S::clip, S::period, *S::Norm::template as<float>(block));
#pragma unroll
    for (float& sum : gradient) sum *= factor;
  }
  if constexpr (S::has_checked_norm) {
    const bool usable = is_finite(*S::CheckedNorm::template as<float>(block));
#pragma unroll
    for (float& sum : gradient) sum = usable ? sum : 0.0F;
  }
  if constexpr (learns(S::action)) {
    learnt.learn(rule, gradient);
    learnt.store(block, index);
  }
  if constexpr (S::has_direction) {
    S::Direction::store(S::Direction::template of_weight<S::filters>(block, index), gradient);
  } else {
    publish<S>(block, rule, index, learnt.weights);
  }
}

}  // namespace cudaconv::kernels
