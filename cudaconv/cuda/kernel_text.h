// The source of one kernel: structs of constants, and a list of calls. The bodies are all in kernels/.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cudaconv/cuda/members.h"
#include "cudaconv/cuda/target.h"
#include "nvmatrix/compiler.h"

namespace cudaconv::cuda {

class KernelText {
 public:
  explicit KernelText(const Target& target) : target_(target) {}

  // Returns the struct's name.
  std::string declare(const Members& members);
  void line(std::string_view statement);
  void stamp(int index);
  // From here on, the kernel sees all that the one before it wrote.
  // The next kernel's blocks may then take their places, and wait in turn.
  void wait_for_previous_kernel();
  // The next `blocks` blocks call `function`.
  void job(std::string_view function, std::string_view members, int blocks, bool timed);
  // Adds porters, who keep this many registers, and run `statements` and no more.
  void porters(const std::vector<std::string>& statements, int registers);

  [[nodiscard]] int threads() const { return threads_; }
  [[nodiscard]] int job_blocks() const { return job_blocks_; }
  // The kernel is named after what it does and the first of its layers.
  [[nodiscard]] nvmatrix::Source finish(std::string_view kind, const std::vector<std::string>& layers,
                                        int blocks_per_case = 1) const;

 private:
  const Target& target_;
  std::string declarations_;
  std::string body_;
  int threads_ = kThreads;
  int declared_ = 0;
  int job_blocks_ = 0;
  int timed_jobs_ = 0;
};

// "a, b, c"
std::string joined(const std::vector<std::string>& parts);

}  // namespace cudaconv::cuda
