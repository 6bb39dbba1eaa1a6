#include "nvmatrix/nvmatrix.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "nvmatrix/blas.h"
#include "nvmatrix/compiler.h"
#include "nvmatrix/error.h"
#include "nvmatrix/gpu.h"
#include "nvmatrix/operations.h"
#include "nvmatrix/thread_pool.h"
#include "pyext/bindings.h"
#include "pyext/holder.h"

namespace py = pybind11;
using namespace py::literals;
using namespace nvmatrix;

namespace {

using Unlocked = py::call_guard<py::gil_scoped_release>;
using DenseArray = py::array_t<float, py::array::c_style | py::array::forcecast>;

void set_python_finder(py::function function) {
  // Leaked, because the library outlives the interpreter.
  set_library_finder([finder = function.release()](const std::string& name) {
    const py::gil_scoped_acquire lock;
    try {
      return finder(name).cast<std::string>();
    } catch (const py::error_already_set& error) {
      if (!error.matches(PyExc_Exception)) throw;
      throw DeviceError(py::str(error.value()));
    }
  });
}

// Python's errors must not leave a thread that does not hold the GIL.
template <class Call>
auto or_nothing(Call call) {
  const py::gil_scoped_acquire lock;
  try {
    return call();
  } catch (const py::error_already_set&) {
    return decltype(call())();
  }
}

Helper as_helper(const py::object& object) {
  const std::shared_ptr<PyObject> held(object.inc_ref().ptr(), [](PyObject* helper) {
    or_nothing([&] { py::reinterpret_steal<py::object>(helper).attr("close")(); });
  });
  return [held](const Source& source, const std::vector<std::string>& flags, bool cubin) {
    return or_nothing([&]() -> std::optional<Binary> {
      const py::object made = py::handle(held.get()).attr("compile")(source.name, source.text, flags, cubin);
      if (made.is_none()) return {};
      const auto [image, log] = made.cast<std::pair<std::string, std::string>>();
      return Binary{{image.begin(), image.end()}, log};
    });
  };
}

void set_python_helpers(py::function start) {
  set_helpers([start = start.release()](const std::string& nvrtc, const std::vector<Source>& headers) {
    std::vector<std::string> names;
    std::vector<std::string> texts;
    for (const Source& header : headers) {
      names.push_back(header.name);
      texts.push_back(header.text);
    }
    return or_nothing([&] { return as_helper(start(nvrtc, names, texts)); });
  });
}

std::vector<std::string> compile_kernels(const std::vector<std::pair<std::string, std::string>>& named_texts,
                                         int capability, std::optional<int> oldest_capability) {
  std::vector<Source> sources;
  sources.reserve(named_texts.size());
  for (const auto& [name, text] : named_texts) sources.push_back({name, text});
  std::vector<std::string> logs;
  const CompileOptions options{.capability = capability,
                               .oldest_capability = oldest_capability.value_or(capability)};
  for (Binary& binary : compile(sources, options)) logs.push_back(std::move(binary.log));
  return logs;
}

void bind_devices(py::module_& module) {
  const GpuProperties usual;
  py::class_<GpuProperties>(module, "GpuProperties")
      .def(py::init<std::string, int, int, int, std::size_t, int, int, int, bool>(), "name"_a, "capability"_a,
           "multiprocessors"_a, "shared_bytes"_a, "memory_bytes"_a, "clock_khz"_a = usual.clock_khz,
           "l2_bytes"_a = usual.l2_bytes, "gigabytes_per_second"_a = usual.gigabytes_per_second,
           "drives_screen"_a = false)
      .def_readonly("name", &GpuProperties::name)
      .def_readonly("capability", &GpuProperties::capability)
      .def_readonly("multiprocessors", &GpuProperties::multiprocessors)
      .def_readonly("shared_bytes", &GpuProperties::shared_bytes)
      .def_readonly("memory_bytes", &GpuProperties::memory_bytes)
      .def_readonly("clock_khz", &GpuProperties::clock_khz)
      .def_readonly("l2_bytes", &GpuProperties::l2_bytes)
      .def_readonly("gigabytes_per_second", &GpuProperties::gigabytes_per_second)
      .def_readonly("drives_screen", &GpuProperties::drives_screen)
      .def_readonly("tensor_rate", &GpuProperties::tensor_rate);
  module.def("set_library_finder", set_python_finder, "finder"_a);
  module.def("set_helpers", set_python_helpers, "start"_a);
  module.def(
      "set_kernel_cache",
      [](const std::string& folder, std::uintmax_t most_bytes) {
        set_kernel_cache(std::u8string(folder.begin(), folder.end()), most_bytes);
      },
      "folder"_a, "most_bytes"_a = 256 << 20);
  module.def("list_gpus", list_gpus, Unlocked());
  module.def("free_gpu_bytes", [](int gpu) { return Gpu::open(gpu).free_bytes(); }, "gpu"_a, Unlocked());
  module.def("compile_kernels", compile_kernels, "sources"_a, "capability"_a,
             "oldest_capability"_a = py::none(), Unlocked());
  py::class_<Compilation, Holder<Compilation>>(module, "Compilation")
      .def_property_readonly("kernels", &Compilation::kernels)
      .def_property_readonly("finished_kernels", &Compilation::finished_kernels)
      .def("wait_for", &Compilation::wait_for, "seconds"_a, Unlocked())
      .def("cancel", &Compilation::cancel, Unlocked());
  module.def("driver_version", driver_version, Unlocked());
  module.def("nvrtc_version", nvrtc_version, Unlocked());
  module.def("nvrtc_capabilities", nvrtc_capabilities, Unlocked());
  module.def("cublas_version", cublas_version, Unlocked());
  module.def("describe_cpu_blas", describe_cpu_blas);
  module.def("available_cores", available_cores);
}

void bind_matrix(py::module_& module) {
  py::enum_<Operation>(module, "Operation")
      .value("add", Operation::add)
      .value("maximum", Operation::maximum)
      .value("minimum", Operation::minimum)
      .value("subtract", Operation::subtract)
      .value("multiply", Operation::multiply)
      .value("divide", Operation::divide)
      .value("power", Operation::power)
      .value("equal", Operation::equal)
      .value("greater", Operation::greater)
      .value("copy", Operation::copy)
      .value("absolute", Operation::absolute)
      .value("exponential", Operation::exponential)
      .value("logarithm", Operation::logarithm)
      .value("square_root", Operation::square_root)
      .value("tanh", Operation::tanh);

  py::class_<NVMatrix>(module, "Matrix")
      .def(py::init([](std::int64_t rows, std::int64_t columns, int gpu) {
        const py::gil_scoped_release unlocked;
        return NVMatrix(rows, columns, {gpu});
      }))
      .def_property_readonly("rows", &NVMatrix::rows)
      .def_property_readonly("columns", &NVMatrix::columns)
      .def_property_readonly("gpu", [](const NVMatrix& matrix) { return matrix.device().gpu; })
      .def_property_readonly(
          "address", [](const NVMatrix& matrix) { return reinterpret_cast<std::uintptr_t>(matrix.data()); })
      .def_property_readonly(
          "strides",
          [](const NVMatrix& matrix) { return std::pair(matrix.row_stride(), matrix.column_stride()); })
      .def("slice", &NVMatrix::slice)
      .def("transposed", &NVMatrix::transposed)
      .def("reshaped", &NVMatrix::reshaped, Unlocked())
      .def(
          "copy", [](const NVMatrix& matrix, int gpu) { return matrix.copy({gpu}); }, Unlocked())
      .def("write",
           [](const NVMatrix& matrix, const DenseArray& array) {
             const std::span values(array.data(), array.size());
             const py::gil_scoped_release unlocked;
             matrix.copy_from(values);
           })
      .def("read", [](const NVMatrix& matrix) {
        DenseArray array({matrix.rows(), matrix.columns()});
        const std::span values(array.mutable_data(), array.size());
        {
          const py::gil_scoped_release unlocked;
          matrix.copy_to(values);
        }
        return array;
      });

  module.def("apply", py::overload_cast<Operation, const NVMatrix&, const NVMatrix&, const NVMatrix&>(apply),
             Unlocked());
  module.def("reduce_columns", reduce_columns, Unlocked());
  module.def("add_product", add_product, Unlocked());
  module.def("fill_uniform", fill_uniform, Unlocked());
  module.def("fill_normal", fill_normal, Unlocked());
}

}  // namespace

void bind_nvmatrix(py::module_& module) {
  py::register_exception<DeviceError>(module, "DeviceError", PyExc_RuntimeError);
  py::register_exception<OutOfMemory>(module, "OutOfMemory", PyExc_RuntimeError);
  bind_devices(module);
  bind_matrix(module);
}
