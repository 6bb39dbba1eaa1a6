#include "cudaconv/cuda/model/rates.h"

#include <algorithm>
#include <cmath>

namespace cudaconv::cuda {
namespace {

// Without wgmma, even the fastest tensor cores take this long.
constexpr double kLeastProductCycles = 6.7;
constexpr double kChainEfficiency = 3000.0 / 4096;
constexpr double kStreamedBytes = 90e6;
constexpr double kSmallNetBytes = 8e6;

// Whole numbers, so that the makes of one GPU, whose clocks differ a little, mostly plan alike.
double mixed_rate(double bytes, const nvmatrix::GpuProperties& gpu, double from_memory) {
  const double hits = std::min(gpu.l2_bytes / bytes, 1.0);
  return std::round(1 / (hits / kCachedBytesPerCycle + (1 - hits) / from_memory));
}

double memory_rate(const nvmatrix::GpuProperties& gpu) {
  const double bytes = 1e6 * gpu.gigabytes_per_second / gpu.multiprocessors / gpu.clock_khz;
  return std::clamp(std::floor(bytes), 1.0, kCachedBytesPerCycle);
}

}  // namespace

Rates::Rates(const nvmatrix::GpuProperties& gpu)
    : product_cycles(std::max(4.0 * 16 * 8 * 16 / gpu.tensor_rate, kLeastProductCycles)),
      flops_per_cycle(2 * gpu.tensor_rate * kChainEfficiency),
      memory(memory_rate(gpu)),
      streamed(mixed_rate(kStreamedBytes, gpu, memory)),
      global(mixed_rate(kSmallNetBytes, gpu, memory)),
      l2_bytes(1.0 * gpu.l2_bytes / gpu.multiprocessors),
      cycles_per_second(1e3 * gpu.clock_khz) {}

}  // namespace cudaconv::cuda
