// Arithmetic on NVMatrix. The matrices of one call share a device, and `out` may overlap any of them.
// Shapes and devices that do not fit throw std::invalid_argument.
#pragma once

#include <cstdint>

#include "nvmatrix/elements.cuh"
#include "nvmatrix/nvmatrix.h"

namespace nvmatrix {

// Element by element. An input with one row or one column is repeated to fill `out`.
void apply(Operation operation, const NVMatrix& a, const NVMatrix& out);
void apply(Operation operation, const NVMatrix& a, const NVMatrix& b, const NVMatrix& out);

// One row, holding each column's sum (Operation::add), maximum or minimum. Both devices take the values
// in the same order, so they give the same bits.
NVMatrix reduce_columns(Operation operation, const NVMatrix& matrix);

// out = alpha * a * b + beta * out. With a beta of 0, `out` is not read.
void add_product(const NVMatrix& a, const NVMatrix& b, const NVMatrix& out, float alpha, float beta);

// A value depends only on the seed and on its place in the matrix, counted row by row.
void fill_uniform(const NVMatrix& out, std::uint64_t seed);  // in [0, 1)
void fill_normal(const NVMatrix& out, std::uint64_t seed);   // mean 0, deviation 1

}  // namespace nvmatrix
