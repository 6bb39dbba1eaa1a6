#include "cudaconv/cuda/codegen/kernel_text.h"

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "nvmatrix/text.h"

namespace cudaconv::cuda {

using nvmatrix::concat;

constexpr int kMemories = static_cast<int>(Memory::muon) + 1;

// A part costs as much again as one slight stage, and so does joining them.
constexpr int kMostEffortInOnePart = 8;
constexpr int kEffortOfPart = 3;

std::string KernelText::declare(const std::string& members) {
  const auto [entry, is_new] = declared_.try_emplace(members, static_cast<int>(structs_.size()));
  if (is_new) structs_.push_back(members);
  return concat('@', entry->second);
}

std::string KernelText::type_of(const Array& array) {
  if (array.memory == Memory::shared) return concat("InShared<", array.offset, ">");
  // A kernel that runs out of slots counts from one in the same memory, and so is bound to its net.
  const bool crowded = slots_.size() + kMemories >= kernels::kMostSlots;
  auto slot =
      std::find_if(slots_.begin() + (crowded ? 0 : first_slot_), slots_.end(), [&](const Array& held) {
        return held.memory == array.memory &&
               (crowded || (held.offset == array.offset && array.memory != Memory::none));
      });
  if (slot == slots_.end()) slot = slots_.insert(slot, array);
  return concat("InGlobal<", slot - slots_.begin() - first_slot_, ", ", array.offset - slot->offset, ">");
}

void KernelText::line(std::string_view statement) { stages_.back().text += concat("  ", statement, "\n"); }

void KernelText::end_stage(Effort effort) {
  stages_.back().effort = static_cast<int>(effort);
  stages_.emplace_back();
}

void KernelText::stamp(int index, int block) {
  if (target_.stamps) line(concat("block.stamp(", index, ", ", block, ");"));
}

void KernelText::wait_for_previous_kernel(int stamping_block) {
  if (target_.hopper) {
    // In this order, a kernel that starts can count on all but the one just before it having ended.
    line("wait_for_previous_kernel();");
    line("let_next_kernel_start();");
  }
  stamp(0, stamping_block);
}

void KernelText::producers(const std::vector<std::string>& statements, int registers) {
  if (statements.empty()) return;
  threads_ = kThreads + kernels::kProducerThreads;
  line("if (is_producer()) {");
  line(concat("  give_up_registers<", registers, ">();"));
  for (const std::string& statement : statements) line("  " + statement);
  line("  return exit_thread();");
  line("}");
  line(concat("take_registers<", registers, ">();"));
  end_stage(statements.size() > 1 ? Effort::product : Effort::slight);
}

void KernelText::add_problem(Problem problem, const std::function<std::string()>& declare_struct) {
  first_slot_ = static_cast<int>(slots_.size());
  const std::string name = declare_struct();
  const std::string place = concat(", At<", problem_blocks_, ", ", first_slot_, ">");
  if (problem.waits == true && !first_waiting_block_) first_waiting_block_ = problem_blocks_;
  problem_blocks_ += problem.blocks;
  const auto like = std::ranges::find_if(problems_, [&](const LikeProblems& known) {
    return known.name == name && known.problem == problem && !target_.stamps;
  });
  if (like != problems_.end()) {
    like->places += place;
  } else {
    problems_.push_back({std::move(problem), name, place});
  }
}

std::string KernelText::LikeProblems::test() const {
  return concat("if (const auto own = find_problem<", problem.blocks, places, ">(block); own.is_found) ");
}

std::vector<std::string> KernelText::producers_of_problems() const {
  std::vector<std::string> statements;
  for (const LikeProblems& like : problems_) {
    if (like.problem.producer.empty()) continue;
    statements.push_back(
        concat(like.test(), like.problem.producer, "<", like.name, ">(own.block, own.number);"));
  }
  return statements;
}

void KernelText::solve_problems(bool timed) {
  for (const LikeProblems& like : problems_) {
    line(like.test() + "{");
    line(concat("  ", like.problem.function, "<", like.name, ">(own.block, own.number",
                like.problem.waits.has_value() ? ", [&] {" : ");"));
    if (like.problem.waits == true) wait_for_previous_kernel(first_waiting_block_.value_or(0));
    if (like.problem.waits.has_value()) line("  });");
    if (timed && target_.stamps)
      line(concat("  block.stamp(", 2 + (&like - problems_.data()), ", block.item);"));
    line("  return exit_thread();");
    line("}");
    end_stage(like.problem.effort);
  }
}

int KernelText::effort() const {
  int sum = 0;
  for (const Lines& stage : stages_) sum += stage.effort;
  return sum;
}

std::vector<std::string> KernelText::parts() const {
  int left = effort();
  const bool is_parted = left > kMostEffortInOnePart && !target_.debug;
  std::vector<std::string> parts(1);
  for (int taken = 0; const Lines& stage : stages_) {
    if (is_parted && taken >= kEffortOfPart && left > 1) {
      parts.emplace_back();
      taken = 0;
    }
    parts.back() += stage.text;
    taken += stage.effort;
    left -= stage.effort;
  }
  return parts;
}

// Numbers the structs afresh and declares only those that `text` needs, so that no other part shows in it.
std::string KernelText::with_names(std::string_view text, std::vector<int>& named,
                                   std::string& declarations) const {
  std::string result;
  for (std::size_t at = 0; (at = text.find('@')) != std::string_view::npos;) {
    result += text.substr(0, at);
    int number = 0;
    text.remove_prefix(std::from_chars(&text[at + 1], text.data() + text.size(), number).ptr - text.data());
    if (std::ranges::find(named, number) == named.end()) {
      const std::string members = with_names(structs_[number], named, declarations);
      declarations += concat("struct S", named.size(), " {\n", members, "};\n");
      named.push_back(number);
    }
    result += concat("S", std::ranges::find(named, number) - named.begin());
  }
  return result.append(text);
}

void KernelText::finish(std::string_view kind, Launch& launch, int residents) const {
  constexpr std::string_view kAllowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
  launch.name = concat(kind, "_", launch.layers.front().substr(0, 40), "_kernel");
  std::ranges::replace_if(
      launch.name, [&](char c) { return kAllowed.find(c) == std::string_view::npos; }, '_');
  // A debugger's breakpoints go by it. Elsewhere a layer's name would keep equal layers from sharing a
  // kernel.
  const std::string entry = target_.debug ? launch.name : concat(kind, "_kernel");
  launch.threads = threads_;
  launch.slots = slots_;
  launch.source = {entry, "", effort()};
  const std::vector<std::string> bodies = parts();
  for (const std::string& body : bodies) {
    const bool is_last = &body == &bodies.back();
    // Or the optimiser might count on shared memory being unused before a part and after it.
    const std::string_view fence = bodies.size() > 1 ? "  keep_memory();\n" : "";
    std::vector<int> named;
    std::string declarations;
    const std::string calls = with_names(body, named, declarations);
    launch.source.text +=
        concat(target_.precision == Element::fp16 ? "#define CUDACONV_FP16\n" : "",
               "#include \"cudaconv/cuda/kernels/all.cuh\"\n\nnamespace cudaconv::kernels {\n", declarations,
               "}\n\nextern \"C\" __global__ void __launch_bounds__(", threads_, ", ", residents, ") ", entry,
               "(const cudaconv::kernels::Parameters<",
               is_last ? std::max<std::size_t>(slots_.size(), 1) : kernels::kMostSlots,
               "> parameters) {\n  using namespace cudaconv::kernels;\n", "  const Block<",
               launch.by_case ? launch.blocks : 1, ", ", target_.minibatch,
               "> block(parameters.arguments, parameters.slots", launch.pieces > 1 ? ", true" : "", ");\n",
               fence, calls, fence, "}\n", is_last ? "" : nvmatrix::kNextPart);
  }
}

std::string dims_type(const Shape& shape) {
  return concat("Dims<", shape.channels, ", ", shape.height, ", ", shape.width, ">");
}

std::string joined(const std::vector<std::string>& parts) {
  std::string text;
  for (const std::string& part : parts) text += (&part == parts.data() ? "" : ", ") + part;
  return text;
}

}  // namespace cudaconv::cuda
