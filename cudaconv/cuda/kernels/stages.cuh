// All that a kernel may call.
#pragma once

#include "cudaconv/cuda/kernels/across_cases.cuh"
#include "cudaconv/cuda/kernels/batch_norm.cuh"
#include "cudaconv/cuda/kernels/convolve.cuh"
#include "cudaconv/cuda/kernels/convolve_floats.cuh"
#include "cudaconv/cuda/kernels/convolve_in_teams.cuh"
#include "cudaconv/cuda/kernels/convolve_tiled.cuh"
#include "cudaconv/cuda/kernels/costs.cuh"
#include "cudaconv/cuda/kernels/dense.cuh"
#include "cudaconv/cuda/kernels/input.cuh"
#include "cudaconv/cuda/kernels/neurons.cuh"
#include "cudaconv/cuda/kernels/plain.cuh"
#include "cudaconv/cuda/kernels/rearrange.cuh"
#include "cudaconv/cuda/kernels/update.cuh"
#include "cudaconv/cuda/kernels/weight_gradient.cuh"
#include "cudaconv/cuda/kernels/weight_gradient_tiled.cuh"
#include "cudaconv/cuda/kernels/windows.cuh"
