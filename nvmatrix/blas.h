// Float32 matrix products on raw row-major memory: c = alpha * op(a) * op(b) + beta * c.
#pragma once

#include <cstdint>
#include <string>

namespace nvmatrix {

class Stream;

struct Operand {
  const float* data;
  std::int64_t row_stride;  // of the matrix as stored
  bool transposed = false;
};

struct Product {
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t depth;
  Operand a;
  Operand b;
  float* c;
  std::int64_t c_row_stride;
  float alpha = 1;
  float beta = 0;
};

// A product's sizes as both libraries take them. Throws std::invalid_argument if one does not fit.
struct BlasSizes {
  explicit BlasSizes(const Product& product);

  int rows;
  int columns;
  int depth;
  int a_stride;
  int b_stride;
  int c_stride;
};

// On the calling thread alone; callers spread work over a ThreadPool.
void multiply_on_cpu(const Product& product);

// Names the library behind multiply_on_cpu, with its version and the processor it chose code for.
std::string describe_cpu_blas();

// True float32 through cuBLAS, with a handle and workspace per stream. May be recorded in a graph once the
// stream has made one product outside a recording.
void multiply_on_gpu(const Stream& stream, const Product& product);

// 12040 for 12.4.
int cublas_version();

}  // namespace nvmatrix
