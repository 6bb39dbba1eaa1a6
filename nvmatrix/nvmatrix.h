// A float32 matrix on the CPU or a GPU. Copies of an NVMatrix are views of the same storage.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

namespace nvmatrix {

struct Device {
  int gpu = -1;  // negative for the CPU

  [[nodiscard]] bool is_gpu() const { return gpu >= 0; }
  bool operator==(const Device&) const = default;
};

// Every operation has finished when it returns. operations.h has the arithmetic.
class NVMatrix {
 public:
  NVMatrix() = default;
  // Zeros, row-major, aligned to 64 bytes or more. Throws OutOfMemory.
  NVMatrix(std::int64_t rows, std::int64_t columns, Device device);

  [[nodiscard]] std::int64_t rows() const { return rows_; }
  [[nodiscard]] std::int64_t columns() const { return columns_; }
  [[nodiscard]] std::int64_t size() const { return rows_ * columns_; }
  // In elements. One of the two is 1.
  [[nodiscard]] std::int64_t row_stride() const { return row_stride_; }
  [[nodiscard]] std::int64_t column_stride() const { return column_stride_; }
  [[nodiscard]] std::string shape_text() const;
  [[nodiscard]] Device device() const { return device_; }
  // A device pointer on a GPU.
  [[nodiscard]] float* data() const { return data_; }

  // Row-major, without gaps.
  [[nodiscard]] bool is_dense() const;
  [[nodiscard]] bool shares_storage_with(const NVMatrix& other) const { return storage_ == other.storage_; }
  // Whether both are the same view; values are not compared.
  bool operator==(const NVMatrix&) const = default;

  // A view of rows [top, bottom) and columns [left, right).
  [[nodiscard]] NVMatrix slice(std::int64_t top, std::int64_t bottom, std::int64_t left,
                               std::int64_t right) const;
  [[nodiscard]] NVMatrix transposed() const;
  // The same values row by row: a view if this matrix is dense, otherwise a copy.
  [[nodiscard]] NVMatrix reshaped(std::int64_t rows, std::int64_t columns) const;
  // Dense, with storage of its own.
  [[nodiscard]] NVMatrix copy(Device device) const;

  // From and to dense row-major host memory.
  void copy_from(std::span<const float> values) const;
  void copy_to(std::span<float> values) const;

 private:
  std::shared_ptr<void> storage_;
  float* data_ = nullptr;
  std::int64_t rows_ = 0;
  std::int64_t columns_ = 0;
  std::int64_t row_stride_ = 0;
  std::int64_t column_stride_ = 1;
  Device device_;
};

}  // namespace nvmatrix
