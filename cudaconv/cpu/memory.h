// The host's memory.
#pragma once

#include <cstddef>
#include <memory>

namespace cudaconv::cpu {

// What this process could still use without swapping or passing its container's limit.
std::size_t free_bytes();

// Uninitialised and aligned to a cache line. Throws OutOfMemory.
std::shared_ptr<void> allocate(std::size_t bytes);

}  // namespace cudaconv::cpu
