// The driver calls that nvmatrix/cuda_api.h lists, for one GPU.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <memory>
#include <ratio>
#include <string_view>

#include "nvmatrix/cuda_api.h"
#include "nvmatrix/text.h"
#include "tests/emulator/block.h"
#include "tests/emulator/stream.h"

namespace emulator {
namespace {

using namespace nvmatrix::api;
using nvmatrix::concat;

constexpr int kNotFound = 500;
constexpr int kNotWhileCapturing = 900;

long setting(const char* name, long otherwise) {
  const char* text = std::getenv(concat("EMULATED_", name).c_str());
  return text == nullptr ? otherwise : std::strtol(text, nullptr, 10);
}

int capability() { return static_cast<int>(setting("CAPABILITY", 90)); }
int shared_limit() { return static_cast<int>(setting("SHARED_BYTES", 232448)); }
std::size_t total_bytes() { return static_cast<std::size_t>(setting("MEMORY_MIB", 8192)) << 20U; }

struct Function {
  std::string name;
  Entry entry;
  int shared_limit = 48 << 10U;
};

struct Module {
  int file;
  void* library;
  std::list<Function> functions;
};

struct Event {
  std::shared_ptr<Stream> stream;
  std::uint64_t position = 0;
  bool captured = false;
  std::shared_ptr<std::chrono::steady_clock::time_point> time;
};

std::map<void*, std::shared_ptr<Stream>>& streams() {
  static auto& all = *new std::map<void*, std::shared_ptr<Stream>>;
  return all;
}

template <typename Object>
Object& as(void* handle) {
  return *static_cast<Object*>(handle);
}

template <typename Object>
int destroy(void* handle) {
  return guarded([&] { delete static_cast<Object*>(handle); });
}

void require(bool condition, int status, std::string_view message) {
  if (!condition) throw Failure(status, std::string(message));
}

void run_everything() {
  for (const auto& [handle, stream] : streams()) stream->run(stream->submitted);
}

int release_when_idle(Space space, void* memory) {
  return guarded([&] {
    run_everything();
    release(space, memory);
  });
}

// ---- The device ----

int cuGetErrorName(int, const char** name) { return *name = "EMULATED_ERROR", 0; }
int cuGetErrorString(int, const char** text) { return *text = last_failure().c_str(), 0; }
int cuInit(unsigned) { return setting("GPUS", 1) > 0 ? 0 : kNoDevice; }
int cuDeviceGetCount(int* count) { return *count = static_cast<int>(setting("GPUS", 1)), 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetName(char* name, int size, int) { return std::snprintf(name, size, "Emulated GPU"), 0; }
int cuDeviceTotalMem(std::size_t* bytes, int) { return *bytes = total_bytes(), 0; }
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = &streams(), 0; }
int cuCtxSetCurrent(void*) { return 0; }

int cuPointerGetAttribute(void* value, int attribute, const void* memory) {
  return guarded([&] {
    require(attribute == kDeviceOrdinal, kInvalidValue, "only a pointer's device is known");
    require_device_memory(memory, 1);
    *static_cast<int*>(value) = 0;
  });
}

int cuDeviceGetAttribute(int* value, int attribute, int) {
  const std::map<int, int> values = {{kMultiprocessors, setting("MULTIPROCESSORS", 132)},
                                     {kClockRate, setting("CLOCK_KHZ", 1980000)},
                                     {kHasWatchdog, setting("WATCHDOG", 0)},
                                     {kMemoryClockRate, 2619000},
                                     {kMemoryBusBits, 5120},
                                     {kL2Bytes, 50 << 20},
                                     {kCapabilityMajor, capability() / 10},
                                     {kCapabilityMinor, capability() % 10},
                                     {kSharedBytesPerBlock, shared_limit()}};
  return *value = values.at(attribute), 0;
}

// ---- Green contexts, which change only the speed ----

int cuDeviceGetDevResource(int, Resource*, int) { return 0; }
int cuDevSmResourceSplitByCount(Resource*, unsigned*, const Resource*, Resource*, unsigned, unsigned) {
  return 0;
}
int cuDevResourceGenerateDesc(void**, Resource*, unsigned) { return 0; }
int cuGreenCtxCreate(void**, void*, int, unsigned) { return 0; }
int cuGreenCtxDestroy(void*) { return 0; }
int cuStreamCreate(void** stream, unsigned flags);
int cuGreenCtxStreamCreate(void** stream, void*, unsigned flags, int) {
  return cuStreamCreate(stream, flags);
}

// ---- Memory ----

int cuMemGetInfo(std::size_t* free, std::size_t* total) {
  *total = total_bytes();
  return guarded([&] { *free = *total - device_bytes_in_use(); });
}

int cuMemAlloc(void** memory, std::size_t bytes) {
  return guarded([&] {
    require(bytes <= total_bytes() - device_bytes_in_use(), kOutOfMemory, "out of memory");
    *memory = allocate(Space::device, bytes);
  });
}

int cuMemHostAlloc(void** memory, std::size_t bytes, unsigned) {
  return guarded([&] { *memory = allocate(Space::pinned, bytes); });
}

int cuMemFree(void* memory) { return release_when_idle(Space::device, memory); }
int cuMemFreeHost(void* memory) { return release_when_idle(Space::pinned, memory); }

int cuMemcpyHtoDAsync(void* to, const void* from, std::size_t bytes, void* stream) {
  return guarded([&] {
    require_device_memory(to, bytes);
    require(space_of(from, 1) != Space::device, kInvalidValue, "the source is not on the host");
    if (space_of(from, bytes) == Space::pinned || as<Stream>(stream).capture) {
      as<Stream>(stream).submit([=] { std::memcpy(to, from, bytes); });
    } else {
      const std::string_view source(static_cast<const char*>(from), bytes);
      as<Stream>(stream).submit(
          [to, staged = std::string(source)] { staged.copy(static_cast<char*>(to), staged.size()); });
    }
  });
}

int cuMemcpyDtoHAsync(void* to, const void* from, std::size_t bytes, void* handle) {
  return guarded([&] {
    require_device_memory(from, bytes);
    require(space_of(to, 1) != Space::device, kInvalidValue, "the target is not on the host");
    auto& stream = as<Stream>(handle);
    stream.submit([=] { std::memcpy(to, from, bytes); });
    if (space_of(to, bytes) == Space::pageable && !stream.capture) stream.wait(stream.submitted);
  });
}

int cuMemcpyDtoDAsync(void* to, const void* from, std::size_t bytes, void* stream) {
  return guarded([&] {
    require_device_memory(to, bytes);
    require_device_memory(from, bytes);
    as<Stream>(stream).submit([=] { std::memmove(to, from, bytes); });
  });
}

int cuMemsetD8Async(void* to, unsigned char value, std::size_t bytes, void* stream) {
  return guarded([&] {
    require_device_memory(to, bytes);
    as<Stream>(stream).submit([=] { std::memset(to, value, bytes); });
  });
}

// ---- Kernels. An image is a shared library, preceded by its size. ----

int cuModuleLoadData(void** module, const void* image) {
  return guarded([&] {
    ssize_t size = 0;
    std::memcpy(&size, image, sizeof size);
    const int file = memfd_create("kernel", MFD_CLOEXEC);
    require(write(file, static_cast<const char*>(image) + sizeof size, size) == size, kInvalidValue,
            "a bad image");
    void* library = dlopen(concat("/proc/", getpid(), "/fd/", file).c_str(), RTLD_NOW);
    if (library == nullptr) throw Failure(kInvalidValue, dlerror());
    *module = new Module{file, library};
  });
}

int cuModuleUnload(void* handle) {
  return guarded([&] {
    run_everything();
    const std::unique_ptr<Module> module(static_cast<Module*>(handle));
    dlclose(module->library);
    close(module->file);
  });
}

int cuModuleGetFunction(void** function, void* module, const char* name) {
  return guarded([&] {
    void* entry = dlsym(as<Module>(module).library, concat("emulated_", name).c_str());
    require(entry != nullptr, kNotFound, "the module has no such kernel");
    *function = &as<Module>(module).functions.emplace_back(name, as<Entry>(entry));
  });
}

// Registers are not emulated; 32 is the most that never limits occupancy.
int cuFuncGetAttribute(int* value, int attribute, void*) {
  return *value = attribute == kRegisters ? 32 : 0, 0;
}

int cuFuncSetAttribute(void* function, int attribute, int value) {
  return guarded([&] {
    require(attribute == kDynamicSharedLimit && value <= shared_limit(), kInvalidValue,
            "too much shared memory");
    as<Function>(function).shared_limit = value;
  });
}

int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, void*, int threads, std::size_t shared) {
  return *blocks =
             std::min({32, 2048 / threads, (shared_limit() + 1024) / (static_cast<int>(shared) + 1024)}),
         0;
}

int cuLaunchKernelEx(const LaunchConfig* config, void* handle, void** arguments, void**) {
  return guarded([&] {
    const auto& function = as<Function>(handle);
    Launch launch{function.name,
                  function.entry,
                  {config->grid[0], config->grid[1], 1},
                  config->block[0],
                  config->shared_bytes};
    require(launch.grid.x >= 1 && launch.grid.y >= 1 && launch.grid.y <= 65535, kInvalidValue, "a bad grid");
    require(launch.threads >= 1 && launch.threads <= 1024, kInvalidValue, "a bad number of threads");
    require(static_cast<int>(launch.shared_bytes) <= function.shared_limit, kInvalidValue,
            "too much shared memory");
    require(config->attribute_count == 0 || capability() >= 90, kInvalidValue,
            "overlap needs capability 9.0");
    launch.argument.resize(function.entry.argument_bytes / sizeof(std::max_align_t) + 1);
    std::memcpy(launch.argument.data(), arguments[0], function.entry.argument_bytes);
    as<Stream>(config->stream).submit([launch] { run_grid(launch); });
  });
}

// ---- Streams, events and graphs ----

int cuStreamCreate(void** handle, unsigned) {
  return guarded([&] {
    const auto stream = std::make_shared<Stream>();
    *handle = stream.get();
    streams().emplace(*handle, stream);
  });
}

int cuStreamDestroy(void* stream) {
  return guarded([&] {
    as<Stream>(stream).run(as<Stream>(stream).submitted);
    streams().erase(stream);
  });
}

int cuStreamSynchronize(void* stream) {
  return guarded([&] {
    require(!as<Stream>(stream).capture, kNotWhileCapturing, "the stream is being recorded");
    as<Stream>(stream).wait(as<Stream>(stream).submitted);
  });
}

// Work runs only when it is waited for, so every other query finds it unfinished.
int cuStreamQuery(void*) {
  thread_local bool unfinished = false;
  unfinished = !unfinished;
  return unfinished ? kNotReady : 0;
}
int cuEventQuery(void*) { return cuStreamQuery(nullptr); }

int cuEventCreate(void** event, unsigned) { return *event = new Event, 0; }
int cuEventDestroy(void* event) { return destroy<Event>(event); }

int cuEventRecord(void* event, void* handle) {
  return guarded([&] {
    const std::shared_ptr<Stream>& stream = streams().at(handle);
    const auto time = std::make_shared<std::chrono::steady_clock::time_point>();
    stream->submit([time] { *time = std::chrono::steady_clock::now(); });
    const bool captured = stream->capture != nullptr;
    as<Event>(event) = {stream, captured ? stream->capture->of(stream.get()).works.size() : stream->submitted,
                        captured, time};
  });
}

int cuStreamWaitEvent(void* handle, void* event_handle, unsigned) {
  return guarded([&] {
    auto& stream = as<Stream>(handle);
    const Event event = as<Event>(event_handle);
    if (!event.stream) return;
    if (!event.captured) {
      require(!stream.capture, kNotWhileCapturing, "a recording cannot wait for work outside it");
      stream.submit([event] { event.stream->wait(event.position); });
      return;
    }
    Graph* graph = event.stream->capture.get();
    require(graph != nullptr, kInvalidValue, "the event was signalled in a recording that has ended");
    if (!stream.capture) graph->branches.push_back({&stream});
    stream.capture = event.stream->capture;
    if (graph->branches[0].stream == &stream) graph->of(event.stream.get()).joined = event.position;
    stream.submit([graph, from = event.stream.get(), count = event.position] { graph->run(from, count); });
  });
}

int cuEventSynchronize(void* handle) {
  return guarded([&] {
    const auto& event = as<Event>(handle);
    require(!event.captured, kNotWhileCapturing, "the event was signalled inside a recording");
    if (event.stream) event.stream->wait(event.position);
  });
}

int cuEventElapsedTime(float* milliseconds, void* start, void* end) {
  return guarded([&] {
    const auto time_of = [](const Event& event) {
      require(event.time && !event.captured && event.time->time_since_epoch().count() != 0, kNotReady,
              "an event has not been waited for");
      return *event.time;
    };
    *milliseconds =
        std::chrono::duration<float, std::milli>(time_of(as<Event>(end)) - time_of(as<Event>(start))).count();
  });
}

int cuStreamBeginCapture(void* stream, int) {
  return guarded([&] {
    require(!as<Stream>(stream).capture, kNotWhileCapturing, "the stream is being recorded already");
    as<Stream>(stream).capture = std::make_shared<Graph>(Graph{{{&as<Stream>(stream)}}});
  });
}

using Executable = std::shared_ptr<Graph>;

int cuStreamEndCapture(void* stream, void** graph) {
  return guarded([&] {
    const Executable capture = as<Stream>(stream).capture;
    if (!capture) throw Failure(kInvalidValue, "the stream is not being recorded");
    for (const Graph::Branch& branch : capture->branches) branch.stream->capture.reset();
    for (const Graph::Branch& branch : capture->branches) {
      require(branch.stream == stream || branch.joined == branch.works.size(), kNotWhileCapturing,
              "the recording does not wait for a stream that joined it");
    }
    *graph = new Executable(capture);
  });
}

int cuGraphInstantiateWithFlags(void** executable, void* graph, unsigned long long) {
  return *executable = new Executable(as<Executable>(graph)), 0;
}

int cuGraphDestroy(void* graph) { return destroy<Executable>(graph); }
int cuGraphExecDestroy(void* executable) { return destroy<Executable>(executable); }

int cuGraphLaunch(void* executable, void* stream) {
  return guarded([&] {
    require(!as<Stream>(stream).capture, kNotWhileCapturing, "a graph cannot be replayed inside a recording");
    as<Stream>(stream).submit([graph = as<Executable>(executable)] {
      for (Graph::Branch& branch : graph->branches) branch.done = 0;
      graph->run(graph->branches[0].stream, graph->branches[0].works.size());
    });
  });
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" int cuDriverGetVersion(int* version) {
  return *version = static_cast<int>(setting("DRIVER", 13000)), 0;
}

extern "C" int cuGetProcAddress_v2(const char* name, void** address, int, std::uint64_t, int*) {
#define EMULATOR_ROW(call, ...) {#call, reinterpret_cast<void*>(static_cast<decltype(Driver::call)>(call))},
  const std::map<std::string_view, void*> calls = {NVMATRIX_DRIVER_CALLS(EMULATOR_ROW)
                                                       NVMATRIX_GREEN_CALLS(EMULATOR_ROW)};
  return *address = calls.at(name), 0;
}
#pragma GCC visibility pop

}  // namespace emulator
