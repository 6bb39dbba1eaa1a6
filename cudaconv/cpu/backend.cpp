#include "cudaconv/cpu/backend.h"

#include "nvmatrix/error.h"

namespace cudaconv::cpu {

std::unique_ptr<Backend> make_backend(const Graph&, const Settings&, ParamStore&) {
  throw nvmatrix::DeviceError("this build has no CPU backend");
}

std::size_t memory_needed(const Graph&, const Settings&, std::span<const Goal>) {
  throw nvmatrix::DeviceError("this build has no CPU backend");
}

}  // namespace cudaconv::cpu
