// A stream does its work as late as CUDA allows, so that a missing wait changes the result.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tests/emulator/memory.h"

namespace emulator {

using Work = std::function<void()>;
using Graph = std::vector<Work>;

struct Stream {
  std::deque<Work> queue;
  std::uint64_t submitted = 0;
  std::optional<Graph> capture;
  std::optional<Failure> failure;  // until a wait reports it

  void submit(Work work);
  // Runs the first `count` pieces of work ever submitted. A failure drops all the rest.
  void run(std::uint64_t count);
  void wait(std::uint64_t count);
};

// Runs `call` under the driver's one lock, and gives the status of the Failure that it throws, or 0.
int guarded(const std::function<void()>& call);
const std::string& last_failure();

}  // namespace emulator
