#include "cudaconv/cpu/memory.h"

#include <algorithm>
#include <fstream>
#include <limits>
#include <new>
#include <optional>
#include <string>

#ifdef _WIN32
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>
#elif defined(__linux__)
#include <sys/mman.h>
#endif

#include "nvmatrix/error.h"
#include "nvmatrix/text.h"

namespace cudaconv::cpu {
namespace {

constexpr std::size_t kCacheLine = 64;
constexpr std::size_t kHugePage = std::size_t{2} << 20U;

#ifndef _WIN32
// The number after the word `key`, or with no key the number that the file starts with.
std::optional<std::size_t> number_in(const char* path, const std::string& key = {}) {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  std::size_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

// Only anonymous memory counts as used, since the kernel drops cached files before it refuses more.
std::size_t left_in_container(std::optional<std::size_t> limit, std::optional<std::size_t> used) {
  return limit ? *limit - std::min(*limit, used.value_or(0)) : std::numeric_limits<std::size_t>::max();
}
#endif

}  // namespace

std::size_t free_bytes() {
#ifdef _WIN32
  MEMORYSTATUSEX status{};
  status.dwLength = sizeof(status);
  return GlobalMemoryStatusEx(&status) != 0 ? status.ullAvailPhys
                                            : std::numeric_limits<std::size_t>::max() / 2;
#else
  constexpr std::size_t kUnknownKilobytes = std::size_t{1} << 50U;
  return std::min({number_in("/proc/meminfo", "MemAvailable:").value_or(kUnknownKilobytes) * 1024,
                   left_in_container(number_in("/sys/fs/cgroup/memory.max"),
                                     number_in("/sys/fs/cgroup/memory.stat", "anon")),
                   left_in_container(number_in("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
                                     number_in("/sys/fs/cgroup/memory/memory.stat", "total_rss"))});
#endif
}

std::shared_ptr<void> allocate(std::size_t bytes) {
  const bool is_large = bytes >= 2 * kHugePage;
  const std::align_val_t alignment{is_large ? kHugePage : kCacheLine};
  // The system would grant more than it has, and end the process once the pages were touched.
  void* memory = is_large && bytes > free_bytes() ? nullptr : ::operator new(bytes, alignment, std::nothrow);
  if (memory == nullptr) {
    throw nvmatrix::OutOfMemory(nvmatrix::concat(bytes / 1000000, " MB of memory are needed and ",
                                                 free_bytes() / 1000000, " MB are free"));
  }
#ifdef __linux__
  if (is_large) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return {memory, [alignment](void* block) { ::operator delete(block, alignment); }};
}

}  // namespace cudaconv::cpu
