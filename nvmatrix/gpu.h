// Owning wrappers around the CUDA driver, which is loaded on first use. Failures throw DeviceError.
// Every call makes its GPU's primary context current, so any thread may use any object.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace nvmatrix {

// Python knows where toolkits and wheels keep their libraries. It is asked for "driver", "nvrtc",
// "cublas", "nccl" or "nvtx" when that library is first needed, and answers with a UTF-8 path or throws.
void set_library_finder(std::function<std::string(const std::string&)> finder);

int usual_tensor_rate(const std::string& name, int capability);

// All that planning needs, so kernels can be planned and compiled for a GPU that is not there.
struct GpuProperties {
  std::string name;
  int capability = 0;  // 90 for compute capability 9.0
  int multiprocessors = 0;
  int shared_bytes = 0;  // the most that one block may ask for
  std::size_t memory_bytes = 0;
  // These three are an H100's where the driver does not tell.
  int clock_khz = 1'980'000;
  int l2_bytes = 50 << 20;
  int gigabytes_per_second = 3352;
  bool drives_screen = false;  // as far as a watchdog tells, which ends any launch that takes seconds
  // One multiprocessor's multiply-adds a cycle on its tensor cores, with float32 sums.
  int tensor_rate = usual_tensor_rate(name, capability);
};

// A driver object or allocation, released with its last copy.
using Handle = std::shared_ptr<void>;

// The newest CUDA that the driver supports: 12040 for 12.4.
int driver_version();

// Creates no context.
std::vector<GpuProperties> list_gpus();

class Gpu {
 public:
  // One object per index and process; its context lives until the process ends.
  static Gpu& open(int index);
  // Creates no context.
  static GpuProperties describe(int index);

  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] const GpuProperties& properties() const { return properties_; }
  // Less a reserve, if it drives a screen.
  [[nodiscard]] std::size_t free_bytes() const;
  void make_current() const;
  // Calls `release` in this GPU's context once the last copy is gone.
  [[nodiscard]] Handle own(void* object, int (*release)(void*)) const;

 private:
  explicit Gpu(int index);

  int index_;
  GpuProperties properties_;
  void* context_ = nullptr;
};

// Both throw OutOfMemory. A device pointer is held as void* but must not be read on the host.
Handle allocate_device(Gpu& gpu, std::size_t bytes);
Handle allocate_pinned(Gpu& gpu, std::size_t bytes);

struct Binary;

class Kernel {
 public:
  // Loads `entry` and raises its limit of dynamic shared memory to `shared_bytes`.
  Kernel(Gpu& gpu, const Binary& binary, const std::string& entry, int threads, int shared_bytes);

  [[nodiscard]] const std::string& entry() const { return entry_; }
  [[nodiscard]] int registers() const;
  [[nodiscard]] int local_bytes() const;
  [[nodiscard]] int blocks_per_multiprocessor() const;

 private:
  friend class Stream;
  Gpu* gpu_;
  Handle module_;
  void* function_ = nullptr;
  std::string entry_;
  int threads_;
  int shared_bytes_;
};

struct Grid {
  unsigned x = 1;
  unsigned y = 1;
  // Programmatic dependent launch (capability 9.0 and up): the kernel may start while the one before it
  // still runs, and waits for it with griddepcontrol.wait.
  bool overlaps_previous = false;
};

class Event {
 public:
  explicit Event(Gpu& gpu);
  void wait() const;
  [[nodiscard]] float milliseconds_since(const Event& start) const;

 private:
  friend class Stream;
  Gpu* gpu_;
  Handle event_;
};

// An instantiated CUDA graph.
struct Recording {
  Handle executable;
};

// Does not synchronise with the default stream. Only wait() blocks, and copies of pageable memory.
class Stream {
 public:
  explicit Stream(Gpu& gpu);
  // Its kernels get only this many multiprocessors, or the next larger number that the GPU can set apart.
  Stream(Gpu& gpu, int multiprocessors);

  [[nodiscard]] Gpu& gpu() const { return *gpu_; }
  [[nodiscard]] void* native() const { return stream_.get(); }
  // Where multiply_on_gpu keeps this stream's cuBLAS handle.
  [[nodiscard]] Handle& blas() const { return *blas_; }

  // Every kernel takes one struct, by value.
  void launch(const Kernel& kernel, Grid grid, const void* argument) const;
  void copy_to_device(void* to, const void* from, std::size_t bytes) const;
  void copy_to_host(void* to, const void* from, std::size_t bytes) const;
  void copy_on_device(void* to, const void* from, std::size_t bytes) const;
  void fill_bytes(void* to, std::uint8_t value, std::size_t bytes) const;
  void signal(const Event& event) const;
  // Later work waits for the event's last signal. If that was recorded, this stream joins the recording.
  void follow(const Event& event) const;
  void wait() const;
  void wait(const Event& event) const;
  // Both waits then call `check` again and again, which ends them by throwing.
  void watch(std::function<void()> check) { watch_ = std::move(check); }

  // Captures what `enqueue` puts on this stream. Other threads may use the GPU meanwhile.
  [[nodiscard]] Recording record(const std::function<void()>& enqueue) const;
  void replay(const Recording& recording) const;

 private:
  void poll(int (*query)(void*), void* object) const;

  Gpu* gpu_;
  Handle green_context_;
  Handle stream_;
  std::shared_ptr<Handle> blas_;
  std::function<void()> watch_;
};

}  // namespace nvmatrix
