// What a plan may use: the settings, cut down to what the GPU has.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cudaconv/cuda/kernels/arguments.cuh"
#include "cudaconv/engine.h"
#include "nvmatrix/gpu.h"

namespace cudaconv::cuda {

using kernels::kThreads;
inline constexpr int kWarps = kThreads / 32;
inline constexpr int kTeamWarps = 4;

struct Target {
  Target(const Settings& settings, const nvmatrix::GpuProperties& gpu)
      : share(settings.share()),
        ranks(settings.ranks.has_value()),
        minibatch(share.largest),
        multiprocessors(gpu.multiprocessors),
        shared_bytes(gpu.shared_bytes),
        bf16(settings.precision == Precision::bf16 && gpu.capability >= 80),
        plain(settings.tier == Tier::plain),
        chained(!plain && !settings.debug),
        hopper(settings.tier == Tier::hopper && gpu.capability >= 90),
        teams(hopper && gpu.capability == 90),
        always_tiled(settings.tiled) {}

  [[nodiscard]] int waves(int blocks_per_case = 1) const {
    return (minibatch * blocks_per_case - 1) / multiprocessors + 1;
  }
  [[nodiscard]] bool tensor_cores() const { return bf16 && !plain; }

  RankShare share;
  bool ranks;
  int minibatch;  // the most cases that a rank has of one
  int multiprocessors;
  int shared_bytes;
  bool bf16;
  bool plain;
  bool chained;  // a kernel may hold several stages
  bool hopper;   // bulk copies, and kernels that start before the last has ended
  bool teams;    // wgmma and porters, which later GPUs lack
  bool always_tiled;
  bool stamps =
      false;  // for profiles. They would cost other runs compile time, and room in the instruction cache.
};

template <class T>
constexpr T ceil_div(T a, std::type_identity_t<T> b) {
  return (a + b - 1) / b;
}

template <class T>
constexpr T round_up(T a, std::type_identity_t<T> b) {
  return ceil_div(a, b) * b;
}

constexpr int planes_of(int channels) { return ceil_div(channels, 8); }
inline std::int64_t cells_of(const Shape& shape) {
  return std::int64_t{planes_of(shape.channels)} * shape.pixels();
}

}  // namespace cudaconv::cuda
