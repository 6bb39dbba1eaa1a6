#include "cudaconv/cuda/kernel_text.h"

#include <algorithm>

namespace cudaconv::cuda {

using nvmatrix::concat;

std::string KernelText::declare(const Members& members) {
  std::string name = concat("S", declared_++);
  declarations_ += members.as_struct(name);
  return name;
}

void KernelText::line(std::string_view statement) { body_ += concat("  ", statement, "\n"); }

void KernelText::stamp(int index) {
  if (target_.stamps) line(concat("block.stamp(", index, ");"));
}

void KernelText::wait_for_previous_kernel() {
  if (target_.hopper) {
    // In this order, a kernel that starts can count on all but the one just before it having ended.
    line("wait_for_previous_kernel();");
    line("let_next_kernel_start();");
  }
  stamp(0);
}

void KernelText::job(std::string_view function, std::string_view members, int blocks, bool timed) {
  line(concat("if (block.item < ", job_blocks_ + blocks, ") {"));
  line(concat("  ", function, "<", members, ">(block, block.item - ", job_blocks_, ");"));
  if (timed && target_.stamps) line(concat("  block.stamp(", 2 + timed_jobs_++, ", block.item);"));
  line("  return;");
  line("}");
  job_blocks_ += blocks;
}

void KernelText::porters(const std::vector<std::string>& statements, int registers) {
  if (statements.empty()) return;
  threads_ = kThreads + kernels::kPorterThreads;
  line("if (is_porter()) {");
  line(concat("  give_up_registers<", registers, ">();"));
  for (const std::string& statement : statements) line("  " + statement);
  line("  return;");
  line("}");
  line(concat("take_registers<", registers, ">();"));
}

nvmatrix::Source KernelText::finish(std::string_view kind, const std::vector<std::string>& layers,
                                    int blocks_per_case) const {
  std::string name = concat(kind, "_", layers.front().substr(0, 40));
  constexpr std::string_view kAllowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
  std::ranges::replace_if(name, [&](char c) { return kAllowed.find(c) == std::string_view::npos; }, '_');
  name += "_kernel";
  return {
      name,
      concat("#include \"cudaconv/cuda/kernels/stages.cuh\"\n\nnamespace cudaconv::kernels {\n",
             declarations_, "}\n\nextern \"C\" __global__ void __launch_bounds__(", threads_, ", 1) ", name,
             "(const cudaconv::kernels::Arguments arguments) {\n  using namespace cudaconv::kernels;\n",
             "  const Block<", blocks_per_case, ", ", target_.minibatch, "> block(arguments);\n", body_,
             "}\n")};
}

std::string joined(const std::vector<std::string>& parts) {
  std::string text;
  for (const std::string& part : parts) text += (&part == parts.data() ? "" : ", ") + part;
  return text;
}

}  // namespace cudaconv::cuda
