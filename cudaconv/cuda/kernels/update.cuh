// One parameter's share of a step's last kernel: add up the partial sums in a fixed order, apply momentum and
// decay, and write the bf16 copies. A thread takes S::width neighbouring filters, and S::ways threads share
// their partial sums: up to 8 in a warp, so that neighbouring lanes still read whole sectors.
#pragma once

#include "cudaconv/cuda/kernels/fragments.cuh"

namespace cudaconv::kernels {

enum class Action : unsigned char { update, store_gradient, only_pack };

// S::splits partial sums from one use of the parameter, or with S::per_case one for each case.
template <class S>
struct Partials {
  template <int Size, int Ways, int N, class B>
  CUDACONV_INLINE static void add(const B& block, int index, int way, float (&total)[N]) {
    const float* first = S::Sums::template as<float>(block) + index;
    const int splits = S::per_case ? block.arguments.cases : S::splits;
    constexpr int in_flight = least(ceil_div(S::splits, Ways), S::in_flight);
#pragma unroll 1
    for (int done = way; done < splits; done += in_flight * Ways) {
      float parts[in_flight][N] = {};
#pragma unroll
      for (int k = 0; k < in_flight; ++k) {
        const long long split = done + k * Ways;
        if (split < splits) load_floats<N>(first + split * Size, parts[k]);
      }
#pragma unroll
      for (int k = 0; k < in_flight * N; ++k) total[k % N] += S::scale * parts[k / N][k % N];
    }
  }
};

// A bf16 copy in which each tap has S::channels channels. With several S::rows it is kept by S::columns.
template <class S>
struct Copy {
  template <int Filters, int N, class B>
  CUDACONV_INLINE static void write(const B& block, int index, const float (&weights)[N]) {
    using Packed = Packing<S::channels, Filters, S::rows, S::by_filters>;
    const int filter = modulo(index, Filters);
    const int channel = modulo(over(index, Filters), S::channels);
    const int tap = over(index, Filters * S::channels);
    const int start = S::rows == 1
                          ? tap * Packed::tap_bytes
                          : modulo(tap, S::columns) * Packed::tap_bytes + over(tap, S::columns) * 128;
    char* to = S::To::base(block) + start + Packed::matrix(over(channel, 8), over(filter, 8)) +
               modulo(channel, 8) * 16 + modulo(filter, 8) * 2;
    if constexpr (N == 1) {
      *reinterpret_cast<unsigned short*>(to) = static_cast<unsigned short>(pack_bf16(weights[0], 0));
    } else {
      Words<N / 2> pairs;
#pragma unroll
      for (int i = 0; i < N / 2; ++i) pairs.at[i] = pack_bf16(weights[2 * i], weights[2 * i + 1]);
      *reinterpret_cast<Words<N / 2>*>(to) = pairs;
    }
  }
};

template <class... Items>
struct Each {
  template <class F>
  CUDACONV_INLINE static void visit([[maybe_unused]] F function) {
    (function(Items{}), ...);
  }
};

template <class S, class B>
CUDACONV_INLINE void update(const B& block, int job_block) {
  constexpr int width = S::width;
  constexpr int per_warp = 32 / least(S::ways, 8);
  constexpr int warps = ceil_div(S::ways, 8);
  const long long wanted =
      ((static_cast<long long>(job_block) * (B::warps / warps) + over(warp_index(), warps)) * per_warp +
       modulo(lane_index(), per_warp)) *
      width;
  const int index = wanted < S::size ? static_cast<int>(wanted) : 0;
  const int way = modulo(warp_index(), warps) * 8 + over(lane_index(), per_warp);
  const bool writes = way == 0 && wanted < S::size;
  const auto own = [&](char* array) { return reinterpret_cast<float*>(array) + S::offset + index; };

  float weights[width] = {};
  float increments[width] = {};
  if (writes) load_floats<width>(own(block.arguments.weights), weights);
  if (writes && S::action == Action::update) load_floats<width>(own(block.arguments.increments), increments);
  UpdateRule rule{};
  if constexpr (S::action == Action::update) rule = block.arguments.rules[S::param];

  float gradient[width] = {};
  S::Uses::visit([&](auto use) { use.template add<S::size, S::ways>(block, index, way, gradient); });
#pragma unroll
  for (int mask = per_warp; mask < 32; mask *= 2) {
#pragma unroll
    for (float& sum : gradient) sum += from_lane_xor(sum, mask);
  }
  if constexpr (warps > 1) {
    const auto place = [&](int warp) { return shared_memory() + (warp * per_warp + lane_index()) * 16; };
    if (lane_index() < per_warp) store_floats<width>(place(warp_index()), gradient);
    sync_block();
#pragma unroll
    for (int other = 1; writes && other < warps; ++other) {
      float part[width];
      load_floats<width>(place(warp_index() + other), part);
#pragma unroll
      for (int i = 0; i < width; ++i) gradient[i] += part[i];
    }
  }
  if (!writes) return;

  if constexpr (S::action == Action::store_gradient) {
    store_floats<width>(own(block.arguments.gradient), gradient);
    return;
  }
  if constexpr (S::action == Action::update) {
    const float per_case = 1 / static_cast<float>(block.arguments.cases);
#pragma unroll
    for (int i = 0; i < width; ++i) {
      if (rule.rate <= 0) continue;
      increments[i] =
          rule.momentum * increments[i] + rule.rate * (gradient[i] * per_case - rule.decay * weights[i]);
      weights[i] += increments[i];
    }
    store_floats<width>(own(block.arguments.increments), increments);
    store_floats<width>(own(block.arguments.weights), weights);
  }
  S::Copies::visit([&](auto copy) { copy.template write<S::filters>(block, index, weights); });
}

}  // namespace cudaconv::kernels
