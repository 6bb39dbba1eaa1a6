// What is done to PTX between NVRTC's optimiser and its assembler.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace nvmatrix {

// Each module has one kernel, all of the same name. The result's kernel runs their bodies in turn, and is
// declared as the last one is.
std::string join_kernels(std::span<const std::string_view> modules);

// C++ that NVRTC compiles to what the module defines, and to one empty kernel.
std::string as_inline_assembly(std::string_view module);

}  // namespace nvmatrix
