// The few entry points of NVIDIA's libraries that we call, declared here so that building needs no toolkit.
// tests/engine/test_cuda_api.py holds each signature, constant and layout against the real headers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace nvmatrix::api {

// The driver hands out each call as it was in this CUDA version, which is also the oldest that we support.
inline constexpr int kDriverApiVersion = 12000;
// That of the calls for green contexts, which an older driver may lack.
inline constexpr int kGreenApiVersion = 12050;

inline constexpr int kOutOfMemory = 2;             // CUDA_ERROR_OUT_OF_MEMORY
inline constexpr int kNoDevice = 100;              // CUDA_ERROR_NO_DEVICE
inline constexpr int kNotReady = 600;              // CUDA_ERROR_NOT_READY
inline constexpr int kClockRate = 13;              // CU_DEVICE_ATTRIBUTE_CLOCK_RATE
inline constexpr int kMultiprocessors = 16;        // CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
inline constexpr int kHasWatchdog = 17;            // CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT
inline constexpr int kMemoryClockRate = 36;        // CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE
inline constexpr int kMemoryBusBits = 37;          // CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH
inline constexpr int kL2Bytes = 38;                // CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE
inline constexpr int kCapabilityMajor = 75;        // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
inline constexpr int kCapabilityMinor = 76;        // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
inline constexpr int kSharedBytesPerBlock = 97;    // CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
inline constexpr int kLocalBytes = 3;              // CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES
inline constexpr int kRegisters = 4;               // CU_FUNC_ATTRIBUTE_NUM_REGS
inline constexpr int kDynamicSharedLimit = 8;      // CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
inline constexpr int kDeviceOrdinal = 9;           // CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
inline constexpr int kNonBlockingStream = 1;       // CU_STREAM_NON_BLOCKING
inline constexpr int kRelaxedCapture = 2;          // CU_STREAM_CAPTURE_MODE_RELAXED
inline constexpr int kOverlapPrevious = 6;         // CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
inline constexpr int kMultiprocessorResource = 1;  // CU_DEV_RESOURCE_TYPE_SM
inline constexpr int kSplitFinely = 1;             // CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING
inline constexpr int kWithDefaultStream = 1;       // CU_GREEN_CTX_DEFAULT_STREAM
inline constexpr int kBlasOutOfMemory = 3;         // CUBLAS_STATUS_ALLOC_FAILED
inline constexpr int kBlasPlain = 0;               // CUBLAS_OP_N
inline constexpr int kBlasTransposed = 1;          // CUBLAS_OP_T
inline constexpr int kNcclFloat = 7;               // ncclFloat32
inline constexpr int kNcclSum = 0;                 // ncclSum

// CUlaunchAttribute, whose value is a union of 64 bytes. We set only members that are an int.
struct LaunchAttribute {
  int id = 0;
  alignas(8) std::array<int, 16> value{};
};

// CUlaunchConfig.
struct LaunchConfig {
  std::array<unsigned, 3> grid{};
  std::array<unsigned, 3> block{};
  unsigned shared_bytes = 0;
  void* stream = nullptr;
  const LaunchAttribute* attributes = nullptr;
  unsigned attribute_count = 0;
};

// CUdevResource, into which we never look.
struct Resource {
  std::array<unsigned, 36> words{};
};

// ncclUniqueId.
struct NcclId {
  std::array<char, 128> bytes{};
};

// Each call returns a status, which is 0 for success. Handles and device addresses are passed as pointers.
// clang-format off
#define NVMATRIX_DRIVER_CALLS(CALL) \
  CALL(cuGetErrorName, int status, const char** name) \
  CALL(cuGetErrorString, int status, const char** text) \
  CALL(cuInit, unsigned flags) \
  CALL(cuDeviceGetCount, int* count) \
  CALL(cuDeviceGet, int* device, int index) \
  CALL(cuDeviceGetName, char* name, int size, int device) \
  CALL(cuDeviceGetAttribute, int* value, int attribute, int device) \
  CALL(cuDeviceTotalMem, std::size_t* bytes, int device) \
  CALL(cuDevicePrimaryCtxRetain, void** context, int device) \
  CALL(cuCtxSetCurrent, void* context) \
  CALL(cuMemGetInfo, std::size_t* free, std::size_t* total) \
  CALL(cuMemAlloc, void** memory, std::size_t bytes) \
  CALL(cuMemFree, void* memory) \
  CALL(cuPointerGetAttribute, void* value, int attribute, const void* memory) \
  CALL(cuMemHostAlloc, void** memory, std::size_t bytes, unsigned flags) \
  CALL(cuMemFreeHost, void* memory) \
  CALL(cuMemcpyHtoDAsync, void* to, const void* from, std::size_t bytes, void* stream) \
  CALL(cuMemcpyDtoHAsync, void* to, const void* from, std::size_t bytes, void* stream) \
  CALL(cuMemcpyDtoDAsync, void* to, const void* from, std::size_t bytes, void* stream) \
  CALL(cuMemsetD8Async, void* to, unsigned char value, std::size_t bytes, void* stream) \
  CALL(cuModuleLoadData, void** module, const void* image) \
  CALL(cuModuleUnload, void* module) \
  CALL(cuModuleGetFunction, void** function, void* module, const char* name) \
  CALL(cuFuncGetAttribute, int* value, int attribute, void* function) \
  CALL(cuFuncSetAttribute, void* function, int attribute, int value) \
  CALL(cuOccupancyMaxActiveBlocksPerMultiprocessor, int* blocks, void* function, int threads, std::size_t shared) \
  CALL(cuLaunchKernelEx, const LaunchConfig* config, void* function, void** arguments, void** extra) \
  CALL(cuEventCreate, void** event, unsigned flags) \
  CALL(cuEventDestroy, void* event) \
  CALL(cuEventRecord, void* event, void* stream) \
  CALL(cuEventQuery, void* event) \
  CALL(cuEventSynchronize, void* event) \
  CALL(cuEventElapsedTime, float* milliseconds, void* start, void* end) \
  CALL(cuStreamCreate, void** stream, unsigned flags) \
  CALL(cuStreamDestroy, void* stream) \
  CALL(cuStreamQuery, void* stream) \
  CALL(cuStreamSynchronize, void* stream) \
  CALL(cuStreamWaitEvent, void* stream, void* event, unsigned flags) \
  CALL(cuStreamBeginCapture, void* stream, int mode) \
  CALL(cuStreamEndCapture, void* stream, void** graph) \
  CALL(cuGraphInstantiateWithFlags, void** executable, void* graph, unsigned long long flags) \
  CALL(cuGraphDestroy, void* graph) \
  CALL(cuGraphExecDestroy, void* executable) \
  CALL(cuGraphLaunch, void* executable, void* stream)

#define NVMATRIX_GREEN_CALLS(CALL) \
  CALL(cuDeviceGetDevResource, int device, Resource* resource, int type) \
  CALL(cuDevSmResourceSplitByCount, Resource* groups, unsigned* count, const Resource* whole, Resource* rest, \
       unsigned flags, unsigned least) \
  CALL(cuDevResourceGenerateDesc, void** description, Resource* resources, unsigned count) \
  CALL(cuGreenCtxCreate, void** context, void* description, int device, unsigned flags) \
  CALL(cuGreenCtxDestroy, void* context) \
  CALL(cuGreenCtxStreamCreate, void** stream, void* context, unsigned flags, int priority)

#define NVMATRIX_NVRTC_CALLS(CALL) \
  CALL(nvrtcVersion, int* major, int* minor) \
  CALL(nvrtcGetNumSupportedArchs, int* count) \
  CALL(nvrtcGetSupportedArchs, int* capabilities) \
  CALL(nvrtcCreateProgram, void** program, const char* text, const char* name, int headers, \
       const char* const* header_texts, const char* const* header_names) \
  CALL(nvrtcDestroyProgram, void** program) \
  CALL(nvrtcCompileProgram, void* program, int count, const char* const* options) \
  CALL(nvrtcGetProgramLogSize, void* program, std::size_t* bytes) \
  CALL(nvrtcGetProgramLog, void* program, char* log) \
  CALL(nvrtcGetCUBINSize, void* program, std::size_t* bytes) \
  CALL(nvrtcGetCUBIN, void* program, char* image) \
  CALL(nvrtcGetPTXSize, void* program, std::size_t* bytes) \
  CALL(nvrtcGetPTX, void* program, char* image)

#define NVMATRIX_CUBLAS_CALLS(CALL) \
  CALL(cublasGetProperty, int property, int* value) \
  CALL(cublasCreate_v2, void** handle) \
  CALL(cublasDestroy_v2, void* handle) \
  CALL(cublasSetStream_v2, void* handle, void* stream) \
  CALL(cublasSetWorkspace_v2, void* handle, void* workspace, std::size_t bytes) \
  CALL(cublasSgemm_v2, void* handle, int transpose_a, int transpose_b, int m, int n, int k, const float* alpha, \
       const float* a, int lda, const float* b, int ldb, const float* beta, float* c, int ldc)

#define NVMATRIX_NCCL_CALLS(CALL) \
  CALL(ncclGetVersion, int* version) \
  CALL(ncclGetUniqueId, NcclId* id) \
  CALL(ncclCommInitRank, void** communicator, int count, NcclId id, int rank) \
  CALL(ncclCommGetAsyncError, void* communicator, int* status) \
  CALL(ncclCommAbort, void* communicator) \
  CALL(ncclAllReduce, const void* from, void* to, std::size_t count, int type, int operation, void* communicator, \
       void* stream)
// clang-format on

#define NVMATRIX_POINTER(name, ...) int (*name)(__VA_ARGS__) = nullptr;

struct Driver {
  int version = 0;  // 12040 for CUDA 12.4
  NVMATRIX_DRIVER_CALLS(NVMATRIX_POINTER)
  NVMATRIX_GREEN_CALLS(NVMATRIX_POINTER)
};

struct Nvrtc {
  std::string path;
  const char* (*nvrtcGetErrorString)(int status) = nullptr;
  NVMATRIX_NVRTC_CALLS(NVMATRIX_POINTER)
};

struct Cublas {
  const char* (*cublasGetStatusName)(int status) = nullptr;
  NVMATRIX_CUBLAS_CALLS(NVMATRIX_POINTER)
};

struct Nccl {
  const char* (*ncclGetErrorString)(int status) = nullptr;
  const char* (*ncclGetLastError)(void* communicator) = nullptr;
  NVMATRIX_NCCL_CALLS(NVMATRIX_POINTER)
};

struct Nvtx {
  NVMATRIX_POINTER(nvtxRangePushA, const char* name)
  NVMATRIX_POINTER(nvtxRangePop)
};

#undef NVMATRIX_POINTER

// Each loads its library at the first call, or throws DeviceError.
const Driver& driver();
const Nvrtc& nvrtc();
const Cublas& cublas();
const Nccl& nccl();
const Nvtx& nvtx();

// Throws DeviceError or OutOfMemory unless the driver's `status` is success.
void check(int status, std::string_view doing, std::string_view what = {});

}  // namespace nvmatrix::api
