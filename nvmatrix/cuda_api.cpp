#include "nvmatrix/cuda_api.h"

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "nvmatrix/error.h"
#include "nvmatrix/gpu.h"
#include "nvmatrix/text.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace nvmatrix {
namespace {

std::function<std::string(const std::string&)>& library_finder() {
  static std::function<std::string(const std::string&)> finder = [](const std::string& name) -> std::string {
    throw DeviceError(concat("no library finder is set to find ", name));
  };
  return finder;
}

// Stays loaded until the process ends.
class Library {
 public:
  Library(std::string_view title, std::string path) : path_(std::move(path)) {
#ifdef _WIN32
    const std::filesystem::path wide(std::u8string(path_.begin(), path_.end()));
    const DWORD folders =
        LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | (wide.is_absolute() ? LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR : 0);
    handle_ = LoadLibraryExW(wide.c_str(), nullptr, folders);
    const std::string cause = concat(path_, ": Windows error ", GetLastError());
#else
    handle_ = dlopen(path_.c_str(), RTLD_LAZY | RTLD_LOCAL);
    const std::string cause = handle_ == nullptr ? dlerror() : "";
#endif
    if (handle_ == nullptr) throw DeviceError(concat(title, " could not be loaded (", cause, ")"));
  }

  template <typename Function>
  void bind(Function*& function, const char* name) const {
#ifdef _WIN32
    auto* address = reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(handle_), name));
#else
    void* address = dlsym(handle_, name);
#endif
    if (address == nullptr)
      throw DeviceError(concat(path_, " has no ", name, "; CUDA 12 or later is needed"));
    function = reinterpret_cast<Function*>(address);
  }

 private:
  std::string path_;
  void* handle_ = nullptr;
};

// The table is never destroyed, since handles are still released while the process ends.
template <typename Table>
const Table& load_once(const char* name, Table (*load)(const std::string&)) {
  static std::atomic<const Table*> table = nullptr;
  static std::mutex mutex;
  if (table == nullptr) {
    // The finder waits for Python's lock, so ours must not be held meanwhile.
    const std::string path = library_finder()(name);
    const std::scoped_lock lock(mutex);
    if (table == nullptr) table = new Table(load(path));
  }
  return *table;
}

std::string explain(const api::Driver& driver, int status) {
  const char* name = nullptr;
  const char* text = nullptr;
  driver.cuGetErrorName(status, &name);
  driver.cuGetErrorString(status, &text);
  return name != nullptr && text != nullptr ? concat(name, " (", text, ")") : concat("CUDA error ", status);
}

api::Driver load_driver(const std::string& path) {
  const Library library("the NVIDIA driver", path);
  api::Driver table;
  int (*get_version)(int*) = nullptr;
  library.bind(get_version, "cuDriverGetVersion");
  get_version(&table.version);
  if (table.version < api::kDriverApiVersion) {
    throw DeviceError(concat("the NVIDIA driver supports only CUDA ", table.version / 1000, ".",
                             table.version % 1000 / 10, "; version 525 or later (CUDA 12) is needed"));
  }
  int (*get_address)(const char*, void**, int, std::uint64_t, int*) = nullptr;
  library.bind(get_address, "cuGetProcAddress_v2");
  int version = api::kDriverApiVersion;
  const auto resolve = [&](const char* name) {
    void* address = nullptr;
    int found = 0;
    get_address(name, &address, version, 0, &found);
    if (address == nullptr) throw DeviceError(concat("the NVIDIA driver has no ", name));
    return address;
  };
#define NVMATRIX_RESOLVE(name, ...) table.name = reinterpret_cast<decltype(table.name)>(resolve(#name));
  NVMATRIX_DRIVER_CALLS(NVMATRIX_RESOLVE)
  version = api::kGreenApiVersion;
  if (table.version >= version) {
    NVMATRIX_GREEN_CALLS(NVMATRIX_RESOLVE)
  }
  const int status = table.cuInit(0);
  if (status == api::kNoDevice) throw DeviceError("the NVIDIA driver sees no GPU");
  if (status != 0) throw DeviceError(concat("the NVIDIA driver failed to start: ", explain(table, status)));
  return table;
}

#define NVMATRIX_BIND(name, ...) library.bind(table.name, #name);

api::Nvrtc load_nvrtc(const std::string& path) {
  const Library library("NVRTC", path);
  api::Nvrtc table{.path = path};
  NVMATRIX_BIND(nvrtcGetErrorString)
  NVMATRIX_NVRTC_CALLS(NVMATRIX_BIND)
  return table;
}

api::Cublas load_cublas(const std::string& path) {
  const Library library("cuBLAS", path);
  api::Cublas table;
  NVMATRIX_BIND(cublasGetStatusName)
  NVMATRIX_CUBLAS_CALLS(NVMATRIX_BIND)
  return table;
}

api::Nccl load_nccl(const std::string& path) {
  const Library library("NCCL", path);
  api::Nccl table;
  NVMATRIX_BIND(ncclGetErrorString)
  NVMATRIX_BIND(ncclGetLastError)
  NVMATRIX_NCCL_CALLS(NVMATRIX_BIND)
  return table;
}

api::Nvtx load_nvtx(const std::string& path) {
  const Library library("NVTX", path);
  api::Nvtx table;
  NVMATRIX_BIND(nvtxRangePushA)
  NVMATRIX_BIND(nvtxRangePop)
  return table;
}

}  // namespace

void set_library_finder(std::function<std::string(const std::string&)> finder) {
  library_finder() = std::move(finder);
}

namespace api {

const Driver& driver() { return load_once("driver", load_driver); }
const Nvrtc& nvrtc() { return load_once("nvrtc", load_nvrtc); }
const Cublas& cublas() { return load_once("cublas", load_cublas); }
const Nccl& nccl() { return load_once("nccl", load_nccl); }
const Nvtx& nvtx() { return load_once("nvtx", load_nvtx); }

void check(int status, std::string_view doing, std::string_view what) {
  if (status == 0) return;
  const std::string message =
      concat(explain(driver(), status), " while ", doing, what.empty() ? "" : " ", what);
  if (status == kOutOfMemory) throw OutOfMemory(message);
  throw DeviceError(message);
}

}  // namespace api
}  // namespace nvmatrix
