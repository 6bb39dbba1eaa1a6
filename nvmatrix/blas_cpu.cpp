#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>

#include "nvmatrix/blas.h"
#include "nvmatrix/text.h"

#ifdef NVMATRIX_BLAS_SCIPY
#define NVMATRIX_BLAS(name) scipy_##name
#else
#define NVMATRIX_BLAS(name) name
#endif

// Declared here because distributions disagree on where the headers go, and some ship none.
extern "C" {
void NVMATRIX_BLAS(cblas_sgemm)(int order, int transpose_a, int transpose_b, int m, int n, int k, float alpha,
                                const float* a, int lda, const float* b, int ldb, float beta, float* c,
                                int ldc);
#ifdef NVMATRIX_BLAS_MKL
int MKL_Set_Num_Threads_Local(int threads);
void MKL_Get_Version_String(char* text, int size);
#else
void NVMATRIX_BLAS(openblas_set_num_threads)(int threads);
char* NVMATRIX_BLAS(openblas_get_config)();
#endif
}

namespace nvmatrix {
namespace {

constexpr int kRowMajor = 101;
constexpr int kPlain = 111;
constexpr int kTransposed = 112;

void stay_on_this_thread() {
#ifdef NVMATRIX_BLAS_MKL
  MKL_Set_Num_Threads_Local(1);
#else
  [[maybe_unused]] static const bool once = (NVMATRIX_BLAS(openblas_set_num_threads)(1), true);
#endif
}

int narrow(std::int64_t size) {
  if (!std::in_range<int>(size)) {
    throw std::invalid_argument(concat("a matrix side of ", size, " is too long for the BLAS"));
  }
  return static_cast<int>(size);
}

int narrow_stride(std::int64_t stride) { return std::max(1, narrow(stride)); }

}  // namespace

void multiply_on_cpu(const Product& product) {
  if (product.rows == 0 || product.columns == 0) return;
  stay_on_this_thread();
  const auto& [rows, columns, depth, a, b, c, c_row_stride, alpha, beta] = product;
  NVMATRIX_BLAS(cblas_sgemm)(kRowMajor, a.transposed ? kTransposed : kPlain,
                             b.transposed ? kTransposed : kPlain, narrow(rows), narrow(columns),
                             narrow(depth), alpha, a.data, narrow_stride(a.row_stride), b.data,
                             narrow_stride(b.row_stride), beta, c, narrow_stride(c_row_stride));
}

std::string describe_cpu_blas() {
#ifdef NVMATRIX_BLAS_MKL
  std::array<char, 256> text{};
  MKL_Get_Version_String(text.data(), static_cast<int>(text.size()) - 1);
  return text.data();
#else
  return NVMATRIX_BLAS(openblas_get_config)();
#endif
}

}  // namespace nvmatrix
