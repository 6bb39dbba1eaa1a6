#include "nvmatrix/gpu.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "nvmatrix/compiler.h"
#include "nvmatrix/cuda_api.h"
#include "nvmatrix/error.h"
#include "nvmatrix/text.h"

namespace nvmatrix {
namespace {

using api::check;
using api::driver;

const api::Driver& on(const Gpu& gpu) {
  gpu.make_current();
  return driver();
}

int count_gpus() {
  int count = 0;
  check(driver().cuDeviceGetCount(&count), "counting GPUs");
  return count;
}

int device_at(int index) {
  int device = 0;
  check(driver().cuDeviceGet(&device, index), "looking for a GPU");
  return device;
}

GpuProperties read_properties(int index) {
  const int device = device_at(index);
  const auto attribute = [&](int which) {
    int value = 0;
    check(driver().cuDeviceGetAttribute(&value, which, device), "reading a GPU's properties");
    return value;
  };
  std::array<char, 256> name{};
  check(driver().cuDeviceGetName(name.data(), static_cast<int>(name.size()) - 1, device), "naming a GPU");
  std::size_t memory = 0;
  check(driver().cuDeviceTotalMem(&memory, device), "measuring a GPU's memory");
  GpuProperties gpu{.name = name.data(),
                    .capability = 10 * attribute(api::kCapabilityMajor) + attribute(api::kCapabilityMinor),
                    .multiprocessors = attribute(api::kMultiprocessors),
                    .shared_bytes = attribute(api::kSharedBytesPerBlock),
                    .memory_bytes = memory,
                    .drives_screen = attribute(api::kHasWatchdog) != 0};
  const auto take = [](int& property, std::int64_t told) {
    if (told > 0) property = static_cast<int>(told);
  };
  take(gpu.clock_khz, attribute(api::kClockRate));
  take(gpu.l2_bytes, attribute(api::kL2Bytes));
  // Two transfers a cycle.
  take(gpu.gigabytes_per_second,
       std::int64_t{attribute(api::kMemoryClockRate)} * attribute(api::kMemoryBusBits) / 4'000'000);
  return gpu;
}

int function_attribute(const Gpu& gpu, void* function, int attribute) {
  int value = 0;
  check(on(gpu).cuFuncGetAttribute(&value, attribute, function), "inspecting a kernel");
  return value;
}

std::size_t mebibytes(std::size_t bytes) { return (bytes + (1U << 19U)) >> 20U; }

}  // namespace

// GeForce cards run at half their chips' rate when the sums are float32.
int usual_tensor_rate(const std::string& name, int capability) {
  if (capability == 90 || capability / 10 == 10) return 2048;
  if (capability == 80) return 1024;
  return name.find("GeForce") == std::string::npos ? 512 : 256;
}

int driver_version() { return driver().version; }

std::vector<GpuProperties> list_gpus() {
  std::vector<GpuProperties> gpus(count_gpus());
  for (std::size_t index = 0; index < gpus.size(); ++index)
    gpus[index] = read_properties(static_cast<int>(index));
  return gpus;
}

GpuProperties Gpu::describe(int index) {
  const int count = count_gpus();
  if (index < 0 || index >= count) {
    throw DeviceError(concat("there is no GPU ", index, ": this machine has ", count, ", numbered from 0"));
  }
  return read_properties(index);
}

Gpu& Gpu::open(int index) {
  static std::mutex mutex;
  // Never destroyed, since handles are still released while the process ends.
  static auto& gpus = *new std::map<int, Gpu>;
  const std::scoped_lock lock(mutex);
  if (!gpus.contains(index)) gpus.emplace(index, Gpu(index));
  return gpus.at(index);
}

Gpu::Gpu(int index) : index_(index), properties_(describe(index)) {
  check(driver().cuDevicePrimaryCtxRetain(&context_, device_at(index)), "opening", properties_.name);
}

std::size_t Gpu::free_bytes() const {
  std::size_t free = 0;
  std::size_t total = 0;
  check(on(*this).cuMemGetInfo(&free, &total), "measuring free GPU memory");
  // A desktop's windows grow and shrink. Once they find no room, Windows moves our memory to the host's.
  const std::size_t reserve = properties_.drives_screen ? std::min(total / 12, std::size_t{1} << 30U) : 0;
  return free - std::min(reserve, free);
}

void Gpu::make_current() const {
  check(driver().cuCtxSetCurrent(context_), "switching to", properties_.name);
}

Handle Gpu::own(void* object, int (*release)(void*)) const {
  // A release fails only after an error that has been reported, or once the driver has shut down.
  return {object, [context = context_, enter = driver().cuCtxSetCurrent, release](void* doomed) {
            if (enter(context) == 0) release(doomed);
          }};
}

Handle allocate_device(Gpu& gpu, std::size_t bytes) {
  void* memory = nullptr;
  const int status = on(gpu).cuMemAlloc(&memory, std::max<std::size_t>(bytes, 1));
  if (status == api::kOutOfMemory) {
    throw OutOfMemory(concat("GPU ", gpu.index(), " is out of memory: ", mebibytes(bytes),
                             " MiB are needed and ", mebibytes(gpu.free_bytes()), " MiB are free"));
  }
  check(status, "allocating GPU memory");
  return gpu.own(memory, driver().cuMemFree);
}

Handle allocate_pinned(Gpu& gpu, std::size_t bytes) {
  void* memory = nullptr;
  check(on(gpu).cuMemHostAlloc(&memory, std::max<std::size_t>(bytes, 1), 0),
        concat("pinning ", mebibytes(bytes), " MiB of main memory"));
  return gpu.own(memory, driver().cuMemFreeHost);
}

Kernel::Kernel(Gpu& gpu, const Binary& binary, const std::string& entry, int threads, int shared_bytes)
    : gpu_(&gpu), entry_(entry), threads_(threads), shared_bytes_(shared_bytes) {
  void* module = nullptr;
  check(on(gpu).cuModuleLoadData(&module, binary.image.data()), "loading the kernel", entry);
  module_ = gpu.own(module, driver().cuModuleUnload);
  check(driver().cuModuleGetFunction(&function_, module, entry.c_str()), "looking for the kernel", entry);
  if (shared_bytes > 0) {
    check(driver().cuFuncSetAttribute(function_, api::kDynamicSharedLimit, shared_bytes),
          concat("reserving ", shared_bytes, " bytes of shared memory for"), entry);
  }
}

int Kernel::registers() const { return function_attribute(*gpu_, function_, api::kRegisters); }

int Kernel::local_bytes() const { return function_attribute(*gpu_, function_, api::kLocalBytes); }

int Kernel::blocks_per_multiprocessor() const {
  int blocks = 0;
  check(on(*gpu_).cuOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, function_, threads_, shared_bytes_),
        "finding the occupancy of", entry_);
  return blocks;
}

Event::Event(Gpu& gpu) : gpu_(&gpu) {
  void* event = nullptr;
  check(on(gpu).cuEventCreate(&event, 0), "creating an event");
  event_ = gpu.own(event, driver().cuEventDestroy);
}

void Event::wait() const { check(on(*gpu_).cuEventSynchronize(event_.get()), "waiting for the GPU"); }

float Event::milliseconds_since(const Event& start) const {
  float milliseconds = 0;
  check(on(*gpu_).cuEventElapsedTime(&milliseconds, start.event_.get(), event_.get()),
        "reading the GPU's clock");
  return milliseconds;
}

Stream::Stream(Gpu& gpu) : gpu_(&gpu), blas_(std::make_shared<Handle>()) {
  void* stream = nullptr;
  check(on(gpu).cuStreamCreate(&stream, api::kNonBlockingStream), "creating a stream");
  stream_ = gpu.own(stream, driver().cuStreamDestroy);
}

Stream::Stream(Gpu& gpu, int multiprocessors) : Stream(gpu) {
  if (multiprocessors >= gpu.properties().multiprocessors) return;
  const api::Driver& calls = on(gpu);
  if (calls.cuGreenCtxStreamCreate == nullptr)
    throw DeviceError("using only some of a GPU's multiprocessors needs a driver for CUDA 12.5 or later");
  const std::string doing = concat("setting ", multiprocessors, " multiprocessors apart");
  const int device = device_at(gpu.index());
  api::Resource all;
  api::Resource some;
  unsigned groups = 1;
  void* description = nullptr;
  void* context = nullptr;
  void* stream = nullptr;
  check(calls.cuDeviceGetDevResource(device, &all, api::kMultiprocessorResource), doing);
  check(calls.cuDevSmResourceSplitByCount(&some, &groups, &all, nullptr, api::kSplitFinely, multiprocessors),
        doing);
  check(calls.cuDevResourceGenerateDesc(&description, &some, 1), doing);
  check(calls.cuGreenCtxCreate(&context, description, device, api::kWithDefaultStream), doing);
  green_context_ = gpu.own(context, calls.cuGreenCtxDestroy);
  check(calls.cuGreenCtxStreamCreate(&stream, context, api::kNonBlockingStream, 0), doing);
  stream_ = gpu.own(stream, calls.cuStreamDestroy);
}

void Stream::launch(const Kernel& kernel, Grid grid, const void* argument) const {
  const api::LaunchAttribute overlap{.id = api::kOverlapPrevious, .value = {1}};
  const api::LaunchConfig config{.grid = {grid.x, grid.y, 1},
                                 .block = {static_cast<unsigned>(kernel.threads_), 1, 1},
                                 .shared_bytes = static_cast<unsigned>(kernel.shared_bytes_),
                                 .stream = native(),
                                 .attributes = grid.overlaps_previous ? &overlap : nullptr,
                                 .attribute_count = grid.overlaps_previous ? 1U : 0U};
  void* arguments = const_cast<void*>(argument);
  check(on(*gpu_).cuLaunchKernelEx(&config, kernel.function_, &arguments, nullptr), "launching",
        kernel.entry_);
}

void Stream::copy_to_device(void* to, const void* from, std::size_t bytes) const {
  if (bytes > 0) check(on(*gpu_).cuMemcpyHtoDAsync(to, from, bytes, native()), "copying to the GPU");
}

void Stream::copy_to_host(void* to, const void* from, std::size_t bytes) const {
  if (bytes > 0) check(on(*gpu_).cuMemcpyDtoHAsync(to, from, bytes, native()), "copying from the GPU");
}

void Stream::copy_on_device(void* to, const void* from, std::size_t bytes) const {
  if (bytes > 0) check(on(*gpu_).cuMemcpyDtoDAsync(to, from, bytes, native()), "copying within the GPU");
}

void Stream::fill_bytes(void* to, std::uint8_t value, std::size_t bytes) const {
  if (bytes > 0) check(on(*gpu_).cuMemsetD8Async(to, value, bytes, native()), "filling GPU memory");
}

void Stream::signal(const Event& event) const {
  check(on(*gpu_).cuEventRecord(event.event_.get(), native()), "queueing an event");
}

void Stream::follow(const Event& event) const {
  check(on(*gpu_).cuStreamWaitEvent(native(), event.event_.get(), 0), "queueing a wait for an event");
}

void Stream::poll(int (*query)(void*), void* object) const {
  while (watch_ && query(object) == api::kNotReady) {
    watch_();
    std::this_thread::yield();
  }
}

void Stream::wait() const {
  poll(on(*gpu_).cuStreamQuery, native());
  check(driver().cuStreamSynchronize(native()), "waiting for the GPU");
}

void Stream::wait(const Event& event) const {
  poll(on(*gpu_).cuEventQuery, event.event_.get());
  event.wait();
}

Recording Stream::record(const std::function<void()>& enqueue) const {
  check(on(*gpu_).cuStreamBeginCapture(native(), api::kRelaxedCapture), "starting to record a graph");
  void* graph = nullptr;
  try {
    enqueue();
  } catch (...) {
    if (driver().cuStreamEndCapture(native(), &graph) == 0) driver().cuGraphDestroy(graph);
    throw;
  }
  check(on(*gpu_).cuStreamEndCapture(native(), &graph), "recording a graph");
  const Handle owned_graph = gpu_->own(graph, driver().cuGraphDestroy);
  void* executable = nullptr;
  check(driver().cuGraphInstantiateWithFlags(&executable, graph, 0), "instantiating a graph");
  return {gpu_->own(executable, driver().cuGraphExecDestroy)};
}

void Stream::replay(const Recording& recording) const {
  check(on(*gpu_).cuGraphLaunch(recording.executable.get(), native()), "replaying a graph");
}

}  // namespace nvmatrix
