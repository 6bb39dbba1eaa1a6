#include <pybind11/stl.h>

#include "nvmatrix/error.h"
#include "nvmatrix/gpu.h"
#include "pyext/bindings.h"

namespace py = pybind11;
using namespace py::literals;
using namespace nvmatrix;

void bind_nvmatrix(py::module_& module) {
  py::register_exception<DeviceError>(module, "DeviceError", PyExc_RuntimeError);
  py::register_exception<OutOfMemory>(module, "OutOfMemory", PyExc_RuntimeError);
  py::class_<GpuProperties>(module, "GpuProperties")
      .def(py::init<std::string, int, int, int, std::size_t>(), "name"_a, "capability"_a, "multiprocessors"_a,
           "shared_bytes"_a, "memory_bytes"_a);
}
