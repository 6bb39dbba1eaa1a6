#include "cudaconv/cuda/backend.h"

#include "nvmatrix/error.h"

namespace cudaconv::cuda {

std::unique_ptr<Backend> make_backend(const Graph&, const Settings&, ParamStore&) {
  throw nvmatrix::DeviceError("this build has no GPU backend");
}

std::size_t memory_needed(const Graph&, const Settings&, std::span<const Goal>) {
  throw nvmatrix::DeviceError("this build has no GPU backend");
}

std::vector<nvmatrix::Source> kernel_sources(const Graph&, const Settings&, const Goal&,
                                             const nvmatrix::GpuProperties&) {
  throw nvmatrix::DeviceError("this build has no GPU backend");
}

}  // namespace cudaconv::cuda
