// The exceptions that reach Python, each as a class of the same name.
#pragma once

#include <stdexcept>

namespace nvmatrix {

// A failed call into the driver, NVRTC or cuBLAS, or one of them missing. Says what was being done.
class DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Says how much was needed and how much was free.
class OutOfMemory : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace nvmatrix
