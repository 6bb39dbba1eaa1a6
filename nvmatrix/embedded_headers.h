// The project's .cuh files, which the build copies into the library.
#pragma once

#include <span>

namespace nvmatrix {

struct EmbeddedHeader {
  const char* path;  // from the repository's root
  const char* text;
};

std::span<const EmbeddedHeader> embedded_headers();

}  // namespace nvmatrix
