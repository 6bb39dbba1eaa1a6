// Runs the compiler and addr2line.
#pragma once

#include <array>
#include <cstdio>
#include <string>

namespace emulator {

inline std::string shell_word(const std::string& word) {
  std::string text = "'";
  for (const char letter : word) text += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
  return text + "'";
}

struct ShellResult {
  bool succeeded = false;
  std::string output;
};

inline ShellResult run_shell(const std::string& command) {
  FILE* pipe = popen((command + " 2>&1").c_str(), "re");  // NOLINT(bugprone-command-processor)
  if (pipe == nullptr) return {.output = "cannot start a shell"};
  ShellResult result;
  std::array<char, 4096> chunk{};
  while (std::fgets(chunk.data(), chunk.size(), pipe) != nullptr) result.output += chunk.data();
  result.succeeded = pclose(pipe) == 0;
  return result;
}

}  // namespace emulator
