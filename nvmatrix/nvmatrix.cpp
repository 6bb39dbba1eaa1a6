#include "nvmatrix/nvmatrix.h"

#include <algorithm>
#include <new>

#include "nvmatrix/error.h"
#include "nvmatrix/text.h"

namespace nvmatrix {

NVMatrix::NVMatrix(std::int64_t rows, std::int64_t columns, Device device)
    : rows_(rows), columns_(columns), row_stride_(columns), device_(device) {
  if (device.is_gpu()) throw DeviceError("this build has no GPU backend");
  constexpr std::align_val_t kAlignment{64};
  const auto bytes = static_cast<std::size_t>(rows * columns) * sizeof(float);
  void* memory = ::operator new(bytes, kAlignment, std::nothrow);
  if (memory == nullptr) throw OutOfMemory(concat("cannot allocate ", bytes >> 20U, " MiB of main memory"));
  storage_.reset(memory, [](void* block) { ::operator delete(block, kAlignment); });
  data_ = static_cast<float*>(memory);
  std::fill_n(data_, rows * columns, 0.0F);
}

NVMatrix NVMatrix::slice(std::int64_t top, std::int64_t bottom, std::int64_t left, std::int64_t right) const {
  NVMatrix view = *this;
  view.data_ += top * row_stride_ + left * column_stride_;
  view.rows_ = bottom - top;
  view.columns_ = right - left;
  return view;
}

void NVMatrix::copy_from(std::span<const float> values) const {
  for (std::int64_t row = 0; row < rows_; ++row) {
    std::copy_n(values.data() + row * columns_, columns_, data_ + row * row_stride_);
  }
}

void NVMatrix::copy_to(std::span<float> values) const {
  for (std::int64_t row = 0; row < rows_; ++row) {
    std::copy_n(data_ + row * row_stride_, columns_, values.data() + row * columns_);
  }
}

}  // namespace nvmatrix
