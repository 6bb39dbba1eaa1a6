// Named spans on the time line of Nsight Systems and Nsight Compute.
#pragma once

#include <string>

namespace nvmatrix {

// Spans its own lifetime, on one thread. Does nothing unless a profiler is attached and NVTX is found.
class NvtxRange {
 public:
  explicit NvtxRange(const char* name);
  explicit NvtxRange(const std::string& name) : NvtxRange(name.c_str()) {}
  ~NvtxRange();
  NvtxRange(const NvtxRange&) = delete;
  NvtxRange& operator=(const NvtxRange&) = delete;

 private:
  int (*pop_)() = nullptr;
};

}  // namespace nvmatrix
