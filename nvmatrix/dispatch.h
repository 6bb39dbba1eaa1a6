// Does NVMatrix's work on either device. Everything has finished when it returns.
#pragma once

#include <cstddef>
#include <memory>

#include "nvmatrix/blas.h"
#include "nvmatrix/elements.cuh"
#include "nvmatrix/nvmatrix.h"

namespace nvmatrix {

std::shared_ptr<void> allocate_zeros(Device device, std::size_t bytes);
void copy_from_host(Device device, void* to, const void* from, std::size_t bytes);
void copy_to_host(Device device, void* to, const void* from, std::size_t bytes);
void run(Device device, const Task& task);
void run(Device device, const Product& product);

}  // namespace nvmatrix
