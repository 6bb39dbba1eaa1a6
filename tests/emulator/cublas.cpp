// The cuBLAS calls that nvmatrix/cuda_api.h lists.
#include <algorithm>
#include <cstddef>

#include "tests/emulator/stream.h"

namespace emulator {
namespace {

struct Handle {
  Stream* stream = nullptr;
};

// Column-major.
struct Operand {
  const float* data;
  std::ptrdiff_t stride;
  bool transposed;

  [[nodiscard]] float at(int row, int column) const {
    return transposed ? data[row * stride + column] : data[column * stride + row];
  }

  void check(int rows, int columns) const {
    if (transposed) std::swap(rows, columns);
    if (stride < std::max(1, rows)) throw Failure(kInvalidValue, "a leading dimension is too small");
    if (rows > 0 && columns > 0) require_device_memory(data, ((columns - 1) * stride + rows) * sizeof(float));
  }
};

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* cublasGetStatusName(int) { return last_failure().c_str(); }
int cublasGetProperty(int property, int* value) { return *value = property == 0 ? 13 : 0, 0; }
int cublasCreate_v2(void** handle) { return *handle = new Handle, 0; }
int cublasDestroy_v2(void* handle) { return delete static_cast<Handle*>(handle), 0; }

int cublasSetStream_v2(void* handle, void* stream) {
  return static_cast<Handle*>(handle)->stream = static_cast<Stream*>(stream), 0;
}

int cublasSetWorkspace_v2(void*, void* workspace, std::size_t bytes) {
  return guarded([&] { require_device_memory(workspace, bytes); });
}

int cublasSgemm_v2(void* handle, int transpose_a, int transpose_b, int m, int n, int k, const float* alpha,
                   const float* a, int lda, const float* b, int ldb, const float* beta, float* c, int ldc) {
  return guarded([&] {
    const Operand left{a, lda, transpose_a != 0};
    const Operand right{b, ldb, transpose_b != 0};
    left.check(m, k);
    right.check(k, n);
    Operand{c, ldc, false}.check(m, n);
    static_cast<Handle*>(handle)->stream->submit([=, alpha = *alpha, beta = *beta] {
      for (int column = 0; column < n; ++column) {
        for (int row = 0; row < m; ++row) {
          float sum = 0;
          for (int i = 0; i < k; ++i) sum += left.at(row, i) * right.at(i, column);
          float& out = c[static_cast<std::ptrdiff_t>(column) * ldc + row];
          out = alpha * sum + (beta == 0 ? 0 : beta * out);
        }
      }
    });
  });
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace emulator
