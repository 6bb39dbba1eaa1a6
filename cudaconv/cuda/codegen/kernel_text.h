// The source of one kernel: structs of constants, and a list of calls. The bodies are all in kernels/.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "cudaconv/cuda/ir/plan.h"
#include "cudaconv/cuda/model/target.h"

namespace cudaconv::cuda {

class KernelText {
 public:
  explicit KernelText(const Target& target) : target_(target) {}

  // Returns the struct's name.
  std::string declare(const std::string& members);
  // In global memory, that of a new slot or of the one that the array has.
  std::string type_of(const Array& array);
  void line(std::string_view statement);
  void stamp(int index);
  // From here on, the kernel sees all that the one before it wrote.
  // The next kernel's blocks may then take their places, and wait in turn.
  void wait_for_previous_kernel();
  // The next `blocks` blocks call `function`.
  void problem(std::string_view function, std::string_view members, int blocks, bool timed);
  // Adds producer warps, which keep this many registers, and run `statements` and no more.
  void producers(const std::vector<std::string>& statements, int registers);

  [[nodiscard]] int problem_blocks() const { return problem_blocks_; }
  // Gives `launch` its source, slots and threads, and a name from `kind` and the first of its layers.
  // It leaves registers for `residents` blocks on a multiprocessor.
  void finish(std::string_view kind, Launch& launch, int residents = 1) const;

 private:
  const Target& target_;
  std::string declarations_;
  std::string body_;
  int threads_ = kThreads;
  std::map<std::string, std::string> declared_;
  std::vector<Array> slots_;
  int problem_blocks_ = 0;
  int timed_problems_ = 0;
};

std::string dims_type(const Shape& shape);

// "a, b, c"
std::string joined(const std::vector<std::string>& parts);

}  // namespace cudaconv::cuda
