// What NVMatrix's operations do to one element. The host and the GPU both compile this file.
#pragma once

#ifndef __CUDACC_RTC__
#include <math.h>  // NOLINT(modernize-deprecated-headers): device code has these names outside std.
#endif

#include "nvmatrix/random.cuh"

namespace nvmatrix {

enum class Operation : unsigned char {
  // Of two matrices. The first three also reduce.
  add,
  maximum,
  minimum,
  subtract,
  multiply,
  divide,
  power,
  equal,
  greater,
  // Of one.
  copy,
  absolute,
  exponential,
  logarithm,
  square_root,
  tanh,
};

inline constexpr int kOperations = static_cast<int>(Operation::tanh) + 1;

NVMATRIX_ANYWHERE float evaluate(Operation operation, float a, float b) {
  switch (operation) {
    case Operation::add:
      return a + b;
    case Operation::maximum:  // Unlike fmaxf, these two pass a NaN on.
      return a > b || a != a ? a : b;
    case Operation::minimum:
      return a < b || a != a ? a : b;
    case Operation::subtract:
      return a - b;
    case Operation::multiply:
      return a * b;
    case Operation::divide:
      return a / b;
    case Operation::power:
      return powf(a, b);
    case Operation::equal:
      return a == b ? 1.0F : 0.0F;
    case Operation::greater:
      return a > b ? 1.0F : 0.0F;
    case Operation::copy:
      return a;
    case Operation::absolute:
      return fabsf(a);
    case Operation::exponential:
      return expf(a);
    case Operation::logarithm:
      return logf(a);
    case Operation::square_root:
      return sqrtf(a);
    case Operation::tanh:
      return tanhf(a);
  }
  return a;
}

// A stride of 0 repeats a row or a column.
struct Strided {
  float* data;
  long long row_stride;
  long long column_stride;

  [[nodiscard]] NVMATRIX_ANYWHERE float& at(long long row, long long column) const {
    return data[row * row_stride + column * column_stride];
  }
};

enum class TaskKind : unsigned char { combine, fold, uniform, normal };

// Gives every element of `out` a value.
struct Task {
  TaskKind kind;
  Operation operation;
  long long rows;
  long long columns;
  Strided out;
  Strided a;
  Strided b;
  long long a_rows;  // fold: row r of `out` reduces rows r, r + rows, r + 2 rows, ... of `a`
  unsigned long long seed;

  // Neighbouring threads and iterations should touch neighbouring memory.
  [[nodiscard]] NVMATRIX_ANYWHERE bool walks_down_columns() const {
    return columns == 1 || (rows > 1 && out.row_stride < out.column_stride);
  }

  [[nodiscard]] NVMATRIX_ANYWHERE float combined(Operation how, long long row, long long column) const {
    return evaluate(how, a.at(row, column), b.at(row, column));
  }

  [[nodiscard]] NVMATRIX_ANYWHERE float folded(Operation how, long long row, long long column) const {
    float value = a.at(row, column);
    for (row += rows; row < a_rows; row += rows) value = evaluate(how, value, a.at(row, column));
    return value;
  }

  [[nodiscard]] NVMATRIX_ANYWHERE float drawn(long long row, long long column) const {
    const auto index = static_cast<unsigned long long>(row * columns + column);
    const RandomSequence sequence(seed, index >> 31U, 0, 0);
    const unsigned pair = 2 * static_cast<unsigned>(index);
    if (kind == TaskKind::uniform) return sequence.uniform(pair);
    // The Box-Muller transform.
    return sqrtf(-2 * logf(1 - sequence.uniform(pair))) * cosf(6.2831853F * sequence.uniform(pair + 1));
  }
};

#ifdef __CUDACC_RTC__
// The body of the one kernel, for any grid.
__device__ __forceinline__ void perform(const Task& task) {
  const long long threads = static_cast<long long>(gridDim.x) * blockDim.x;
  const bool down = task.walks_down_columns();
  long long index = static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x;
  for (; index < task.rows * task.columns; index += threads) {
    const long long row = down ? index % task.rows : index / task.columns;
    const long long column = down ? index / task.rows : index % task.columns;
    task.out.at(row, column) = task.kind == TaskKind::combine ? task.combined(task.operation, row, column)
                               : task.kind == TaskKind::fold  ? task.folded(task.operation, row, column)
                                                              : task.drawn(row, column);
  }
}
#endif

}  // namespace nvmatrix
