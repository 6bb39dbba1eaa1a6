// What a plan may use: the settings, cut down to what the GPU has.
#pragma once

#include "cudaconv/cuda/ir/geometry.h"
#include "cudaconv/cuda/kernels/common/arguments.cuh"
#include "cudaconv/cuda/model/rates.h"
#include "cudaconv/runtime/engine.h"
#include "nvmatrix/gpu.h"

namespace cudaconv::cuda {

using kernels::kThreads;
inline constexpr int kWarps = kThreads / 32;
inline constexpr int kWarpgroupWarps = 4;

constexpr int least_capability(Element precision) {
  switch (precision) {
    case Element::fp32:
      return 0;
    case Element::bf16:
      return 80;
    case Element::fp16:
      return 75;
  }
  unreachable();
}

struct Target {
  Target(const Settings& settings, const nvmatrix::GpuProperties& gpu)
      : share(settings.share()),
        ranks(settings.ranks.has_value()),
        minibatch(share.largest),
        multiprocessors(gpu.multiprocessors),
        shared_bytes(gpu.shared_bytes),
        rates(gpu),
        has_watchdog(gpu.drives_screen),
        precision(gpu.capability >= least_capability(settings.precision) ? settings.precision
                                                                         : Element::fp32),
        plain(settings.tier == Tier::plain),
        debug(settings.debug),
        chained(!plain && !debug),
        async_copies(gpu.capability >= 80),
        hopper(settings.tier == Tier::hopper && gpu.capability >= 90),
        warpgroups(hopper && gpu.capability == 90),
        always_tiled(settings.tiled) {}

  [[nodiscard]] int waves(int blocks_per_case = 1) const {
    return (minibatch * blocks_per_case - 1) / multiprocessors + 1;
  }
  [[nodiscard]] bool rounds() const { return precision != Element::fp32; }
  [[nodiscard]] bool tensor_cores() const { return rounds() && !plain; }

  // See kernels/update/clipping.cuh.
  [[nodiscard]] bool scales_loss() const { return precision == Element::fp16; }

  RankShare share;
  bool ranks;
  int minibatch;  // the most cases that a rank has of one
  int multiprocessors;
  int shared_bytes;
  Rates rates;
  bool has_watchdog;
  Element precision;
  bool plain;
  bool debug;
  bool chained;       // a kernel may hold several stages
  bool async_copies;  // without which a copy waits in registers
  bool hopper;        // bulk copies, and kernels that start before the last has ended
  bool warpgroups;    // wgmma and producer warps, which later GPUs lack
  bool always_tiled;
  // For profiles. They would cost other runs compile time, and room in the instruction cache.
  bool stamps = false;
};

// That one multiprocessor can hold.
constexpr int most_warps(int capability) {
  if (capability == 75) return 32;
  return capability > 80 && capability != 90 && capability / 10 != 10 ? 48 : 64;
}

}  // namespace cudaconv::cuda
