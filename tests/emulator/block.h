// Runs a block's threads as fibers. Each warp goes as far as it can before the next starts, and odd blocks
// take warps and lanes in reverse, so that a missing barrier changes the result.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <vector>

#include "tests/emulator/include/device.h"

namespace emulator {

inline constexpr int kWarpSize = 32;

struct Launch {
  std::string name;
  Entry entry;
  Dimensions grid;
  unsigned threads;
  unsigned shared_bytes;
  std::vector<std::max_align_t> argument;
};

// Throws Failure, naming the block, the thread and its line of source.
void run_grid(const Launch& launch);

// ---- For the instructions, which run inside a thread. `site` is an address in the kernel. ----

// What the lanes of a warp do together once all have arrived. A lane that has exited has null operands.
struct Collective {
  const char* name;
  bool needs_every_lane;
  void (*perform)(std::span<void* const, kWarpSize> operands);
};

struct AsyncCopy {
  int group;
  int offset;
  std::array<char, 16> bytes;
};

struct AsyncCopies {
  std::deque<AsyncCopy> started;
  int groups = 0;  // committed so far
};

struct BulkCopy {
  int barrier;
  int offset;
  std::vector<char> bytes;
};

AsyncCopies& thread_copies();
std::vector<BulkCopy>& block_copies();
void join_warp(const Collective& collective, void* operands, const void* site);
// Lets other threads run until the word has changed.
void wait_for_change(const std::uint64_t& word, const void* site);
[[noreturn]] void fail(std::string message, const void* site);
char* checked_shared(int offset, int bytes, int alignment, const char* instruction, const void* site);

}  // namespace emulator
