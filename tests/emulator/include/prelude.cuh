// Read before every source, so that g++ takes CUDA C++.
#pragma once

#include "device.h"

#define __CUDACC__ 1
#define __CUDACC_RTC__ 1
#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define threadIdx emulator::place.thread
#define blockIdx emulator::place.block
#define blockDim emulator::place.block_size
#define gridDim emulator::place.grid_size

extern "C" {
float cosf(float);
float expf(float);
float fabsf(float);
float fmaf(float, float, float);
float fmaxf(float, float);
float fminf(float, float);
float log1pf(float);
float logf(float);
float powf(float, float);
float sqrtf(float);
float tanhf(float);
int printf(const char*, ...);
}

namespace emulator {

template <auto Kernel, typename Argument>
constexpr Entry entry_for(void (*)(Argument)) {
  static_assert(sizeof(Argument) <= 4096, "a kernel's argument is limited to 4096 bytes");
  return {sizeof(Argument), [](const void* argument) { Kernel(*static_cast<const Argument*>(argument)); }};
}

}  // namespace emulator

#define EMULATOR_ENTRY(kernel)                                                                \
  extern "C" __attribute__((visibility("default"))) const emulator::Entry emulated_##kernel = \
      emulator::entry_for<kernel>(kernel);
