// The host's memory.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

namespace cudaconv::cpu {

// What this process could still use without swapping or passing a limit: its container's, its batch job's
// or that of `ulimit -v`.
std::size_t free_bytes();

// The same, from the /proc and /sys in the folder `root`. A file that is missing sets no limit.
std::size_t free_bytes_on_linux(const std::string& root);

// Uninitialised and aligned to a cache line. Throws OutOfMemory.
std::shared_ptr<void> allocate(std::size_t bytes);

}  // namespace cudaconv::cpu
