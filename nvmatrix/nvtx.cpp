#include "nvmatrix/nvtx.h"

#include <atomic>
#include <cstdlib>

#include "nvmatrix/cuda_api.h"
#include "nvmatrix/error.h"

namespace nvmatrix {

NvtxRange::NvtxRange(const char* name) {
  // This variable is how a profiler attaches itself to NVTX.
  static std::atomic<bool> wanted = std::getenv("NVTX_INJECTION64_PATH") != nullptr;
  if (!wanted) return;
  try {
    api::nvtx().nvtxRangePushA(name);
    pop_ = api::nvtx().nvtxRangePop;
  } catch (const DeviceError&) {
    wanted = false;
  }
}

NvtxRange::~NvtxRange() {
  if (pop_ != nullptr) pop_();
}

}  // namespace nvmatrix
