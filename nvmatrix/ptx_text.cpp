#include "nvmatrix/ptx_text.h"

#include <algorithm>
#include <cstddef>
#include <set>
#include <span>
#include <string>
#include <string_view>

#include "nvmatrix/error.h"
#include "nvmatrix/text.h"

namespace nvmatrix {
namespace {

constexpr std::string_view kNameCharacters =
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_$";

// Removes the start of `text`, up to the end of `mark`, and returns it.
std::string_view take_through(std::string_view& text, std::string_view mark) {
  const std::size_t at = text.find(mark);
  if (at == std::string_view::npos) throw DeviceError(concat("NVRTC's PTX lacks '", mark, "'"));
  const std::string_view taken = text.substr(0, at + mark.size());
  text.remove_prefix(taken.size());
  return taken;
}

std::string_view take_header(std::string_view& module) { return take_through(module, ".address_size 64\n"); }

// Of the variable or function that a line outside any function declares. Empty for other lines.
std::string_view declared_name(std::string_view line) {
  if (!line.starts_with('.') || line.starts_with(".extern") || line.starts_with(".pragma")) return {};
  const std::size_t results = line.find(") ");
  line = line.substr(0, line.find_first_of("[=;(\n", results == std::string_view::npos ? 0 : results));
  line = line.substr(0, line.find_last_of(kNameCharacters) + 1);
  return line.substr(line.find_last_not_of(kNameCharacters) + 1);
}

std::string renamed(std::string_view text, const std::set<std::string_view>& names, std::string_view suffix) {
  std::string result;
  while (!names.empty() && !text.empty()) {
    const std::string_view word =
        text.substr(0, std::max<std::size_t>(text.find_first_not_of(kNameCharacters), 1));
    result.append(word).append(names.contains(word) ? suffix : "");
    text.remove_prefix(word.size());
  }
  return result.append(text);
}

// With each return as a jump to `label`, which follows it. Its registers and labels stay its own.
std::string as_block(std::string_view body, const std::string& label) {
  std::string block = "{\n";
  while (!body.empty()) {
    const std::string_view line = take_through(body, "\n");
    if (line.ends_with("\tret;\n") || line.ends_with(" ret;\n")) {
      block.append(line.substr(0, line.rfind("ret;"))).append("bra " + label + ";\n");
    } else {
      block.append(line);
    }
  }
  return block + label + ":\n}\n";
}

struct Module {
  explicit Module(std::string_view text) : header(take_header(text)) {
    constexpr std::string_view kEntry = ".visible .entry ";
    const std::string_view before = take_through(text, kEntry);
    signature = concat(kEntry, take_through(text, "\n{\n"));
    // A blank line follows its last brace, and inline assembly's braces end at a comment.
    body = take_through(text, "\n\n}\n");
    body.remove_suffix(2);
    others = concat(before.substr(0, before.size() - kEntry.size()), text, "\n");
  }

  std::string_view header;
  std::string signature;
  std::string_view body;
  std::string others;  // variables, and functions that were not inlined
};

}  // namespace

std::string join_kernels(std::span<const std::string_view> modules) {
  std::set<std::string> externs;
  std::string definitions;
  std::string blocks;
  for (std::size_t index = 0; index < modules.size(); ++index) {
    const Module module(modules[index]);
    std::set<std::string_view> names;
    std::string kept;
    for (std::string_view rest = module.others; !rest.empty();) {
      const std::string_view line = take_through(rest, "\n");
      const std::string_view name = declared_name(line);
      if (line.starts_with(".extern .shared") && !externs.emplace(line).second) continue;
      // Every constant of a class has become a variable, which no instruction reads.
      if (line.starts_with(".global") && module.body.find(name) == std::string_view::npos &&
          module.others.find(name) == module.others.rfind(name))
        continue;
      if (!name.empty()) names.insert(name);
      kept.append(line);
    }
    const std::string suffix = concat("_of_part_", index);
    definitions += renamed(kept, names, suffix);
    blocks += as_block(renamed(module.body, names, suffix), "end" + suffix);
  }
  const Module last(modules.back());
  return concat(last.header, definitions, last.signature, blocks, "\tret;\n\n}\n");
}

// NVRTC has no call that assembles PTX, but it hands inline assembly to its ptxas as it is. So the text ends
// the kernel that holds it, and at last begins a function for the rest of that kernel to end.
std::string as_inline_assembly(std::string_view module) {
  take_header(module);
  return concat("extern \"C\" __global__ void holder() { asm volatile(R\"ptx(ret;\n}\n", module,
                ".func rest_of_holder()\n{\n)ptx\"); }\n");
}

}  // namespace nvmatrix
