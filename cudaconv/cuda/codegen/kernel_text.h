// The source of one kernel: structs of constants, and a list of calls. The bodies are all in kernels/.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cudaconv/cuda/ir/plan.h"
#include "cudaconv/cuda/model/target.h"

namespace cudaconv::cuda {

// Roughly what a call costs the optimiser, at about 40 ms each.
enum class Effort { slight = 1, product = 3, tiled_gradient = 6, tiled = 20 };

class KernelText {
 public:
  // Some of a kernel's blocks call `function`. If it has a `producer`, their producer warps call that.
  struct Problem {
    std::string function;
    std::string producer;
    int blocks;
    Effort effort;
    // If set, the function takes a third argument, and this says whether that waits for the kernel before.
    std::optional<bool> waits;

    bool operator==(const Problem&) const = default;
  };

  explicit KernelText(const Target& target) : target_(target) {}

  // Returns what stands for the struct's name in other structs and in lines.
  std::string declare(const std::string& members);
  // In global memory, that of a new slot or of the one that the array has.
  std::string type_of(const Array& array);
  void line(std::string_view statement);
  // The lines so far leave nothing in registers, so a part may end here.
  void end_stage(Effort effort);
  void stamp(int index, int block = 0);
  // From here on, the kernel sees all that the one before it wrote.
  // The next kernel's blocks may then take their places, and wait in turn.
  void wait_for_previous_kernel(int stamping_block = 0);
  // Adds producer warps, which keep this many registers, and run `statements` and no more.
  void producers(const std::vector<std::string>& statements, int registers);

  // It takes the next blocks. `declare_struct` may ask for slots. Like problems share their code.
  void add_problem(Problem problem, const std::function<std::string()>& declare_struct);
  [[nodiscard]] std::vector<std::string> producers_of_problems() const;
  void solve_problems(bool timed);
  [[nodiscard]] int problem_blocks() const { return problem_blocks_; }

  // Gives `launch` its source, slots and threads, and a name from `kind` and the first of its layers.
  // It leaves registers for `residents` blocks on a multiprocessor.
  void finish(std::string_view kind, Launch& launch, int residents = 1) const;

 private:
  struct LikeProblems {
    Problem problem;
    std::string name;
    std::string places;

    [[nodiscard]] std::string test() const;
  };
  struct Lines {
    std::string text;
    int effort = 0;
  };

  [[nodiscard]] int effort() const;
  [[nodiscard]] std::vector<std::string> parts() const;
  [[nodiscard]] std::string with_names(std::string_view text, std::vector<int>& named,
                                       std::string& declarations) const;

  const Target& target_;
  std::vector<std::string> structs_;
  std::map<std::string, int> declared_;
  std::vector<Lines> stages_{1};
  int threads_ = kThreads;
  std::vector<Array> slots_;
  int first_slot_ = 0;  // of the problem that is being declared
  std::vector<LikeProblems> problems_;
  int problem_blocks_ = 0;
  std::optional<int> first_waiting_block_;
};

std::string dims_type(const Shape& shape);

// "a, b, c"
std::string joined(const std::vector<std::string>& parts);

}  // namespace cudaconv::cuda
