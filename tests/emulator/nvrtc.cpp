// The NVRTC calls that nvmatrix/cuda_api.h lists. They compile with g++, into a shared library.
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <ios>
#include <map>
#include <sstream>
#include <string>
#include <string_view>

#include "nvmatrix/text.h"
#include "tests/emulator/shell.h"

namespace emulator {
namespace {

namespace fs = std::filesystem;
using nvmatrix::concat;

constexpr int kCompilationFailed = 6;
constexpr std::array kCapabilities = {75, 80, 86, 89, 90, 100, 120};
constexpr const char* kFlags =
    "-std=c++20 -O1 -g1 -w -pipe -shared -fPIC -nostdinc -nodefaultlibs -fvisibility=hidden -fno-exceptions "
    "-fno-gnu-unique -fno-strict-aliasing -fno-math-errno -fno-threadsafe-statics -fwrapv -fmax-errors=10 "
    "-fconstexpr-ops-limit=1000000000 -fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error";

struct Program {
  std::string text;
  std::map<std::string, std::string> headers;
  std::string log;
  std::string image;
};

Program& as_program(void* handle) { return *static_cast<Program*>(handle); }

// A kernel's name stands before the last parenthesis that opens between __global__ and its body.
std::string entries_of(std::string_view text) {
  std::string entries;
  for (auto at = text.find("__global__"); at != std::string_view::npos;
       at = text.find("__global__", at + 1)) {
    const auto end = text.rfind('(', text.find('{', at));
    const auto start = text.find_last_of(" \n)", end) + 1;
    entries += concat("\nEMULATOR_ENTRY(", text.substr(start, end - start), ")\n");
  }
  return entries;
}

// Such as sm_90a or compute_75.
std::string architecture_in(const char* const* options, int count) {
  for (int i = 0; i < count; ++i) {
    if (std::string_view(options[i]).starts_with("--gpu-architecture"))
      return std::strchr(options[i], '=') + 1;
  }
  return "sm_75";
}

constexpr std::string_view kQuoted = "\t//: ";
constexpr std::string_view kPartFor = "part for ";

// Its one kernel only quotes the source.
std::string as_ptx(const std::string& source, int capability) {
  std::string ptx = ".address_size 64\n.visible .entry quoting()\n{\n";
  std::istringstream lines(concat(kPartFor, capability, "\n", source));
  for (std::string line; std::getline(lines, line);) ptx += concat(kQuoted, line, "\n");
  return ptx + "\tret;\n\n}\n";
}

// The parts that `text` quotes, as blocks of one kernel. Each sees only its own structs and variables.
std::string unquoted(const std::string& text, int& capability) {
  std::string declarations;
  std::string signature;
  std::string blocks;
  std::string* section = nullptr;
  std::string own_names;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with(kQuoted)) continue;
    line.erase(0, kQuoted.size());
    if (line.starts_with(kPartFor)) {
      capability = std::stoi(line.substr(kPartFor.size()));
      own_names = concat("cudaconv::kernels::part_", blocks.size());
      section = &declarations;
    } else if (line.starts_with("namespace")) {
      declarations += concat("namespace ", own_names, " {\n");
    } else if (line.starts_with("extern")) {
      signature = line;
      blocks += concat("{\nusing namespace ", own_names, ";\n");
      section = &blocks;
    } else if (section != nullptr) {
      *section += line + "\n";
    }
  }
  return section == nullptr ? text : concat(declarations, signature, "\n", blocks, "}\n");
}

bool compile_in(const fs::path& folder, Program& program, int capability) {
  Dl_info self;
  dladdr(reinterpret_cast<void*>(compile_in), &self);
  const fs::path library = self.dli_fname;
  const std::string twins = shell_word((library.parent_path() / "include").string());

  for (const auto& [path, text] : program.headers) {
    fs::create_directories((folder / path).parent_path());
    std::ofstream(folder / path) << text;
  }
  fs::create_directory(folder / "source");
  std::ofstream(folder / "source/kernel.cpp") << program.text << entries_of(program.text);
  const ShellResult result = run_shell(concat("cd ", shell_word(folder.string()), " && g++ ", kFlags,
                                              " -D__CUDA_ARCH__=", 10 * capability, " -I", twins,
                                              " -I. -include prelude.cuh source/kernel.cpp ",
                                              shell_word(library.string()), " -lm -lc -lgcc -o kernel.so"));
  program.log = result.output;
  if (!result.succeeded) return false;

  const std::uintmax_t size = fs::file_size(folder / "kernel.so");
  std::ostringstream image;
  image.write(reinterpret_cast<const char*>(&size), sizeof size);
  image << std::ifstream(folder / "kernel.so", std::ios::binary).rdbuf();
  program.image = image.str();
  return true;
}

int read_out(const std::string& text, char* to) { return std::memcpy(to, text.c_str(), text.size() + 1), 0; }

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* nvrtcGetErrorString(int) { return "EMULATED_ERROR"; }
int nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 0, 0; }
int nvrtcGetNumSupportedArchs(int* count) { return *count = kCapabilities.size(), 0; }
int nvrtcGetSupportedArchs(int* capabilities) { return std::ranges::copy(kCapabilities, capabilities), 0; }

int nvrtcCreateProgram(void** handle, const char* text, const char*, int headers,
                       const char* const* header_texts, const char* const* header_names) {
  auto* program = new Program{.text = text};
  for (int i = 0; i < headers; ++i) program->headers.emplace(header_names[i], header_texts[i]);
  return *handle = program, 0;
}

int nvrtcDestroyProgram(void** program) { return delete &as_program(*program), 0; }

int nvrtcCompileProgram(void* handle, int count, const char* const* options) {
  Program& program = as_program(handle);
  const std::string architecture = architecture_in(options, count);
  int capability = std::stoi(architecture.substr(architecture.find('_') + 1));
  if (architecture.starts_with("compute")) return program.image = as_ptx(program.text, capability), 0;
  program.text = unquoted(program.text, capability);
  std::string folder = fs::temp_directory_path() / "emulated-kernel-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return kCompilationFailed;
  const bool succeeded = compile_in(folder, program, capability);
  fs::remove_all(folder);
  return succeeded ? 0 : kCompilationFailed;
}

int nvrtcGetProgramLogSize(void* program, std::size_t* bytes) {
  return *bytes = as_program(program).log.size() + 1, 0;
}
int nvrtcGetProgramLog(void* program, char* log) { return read_out(as_program(program).log, log); }
int nvrtcGetCUBINSize(void* program, std::size_t* bytes) {
  return *bytes = as_program(program).image.size() + 1, 0;
}
int nvrtcGetCUBIN(void* program, char* image) { return read_out(as_program(program).image, image); }
int nvrtcGetPTXSize(void* program, std::size_t* bytes) { return nvrtcGetCUBINSize(program, bytes); }
int nvrtcGetPTX(void* program, char* image) { return nvrtcGetCUBIN(program, image); }

}  // extern "C"
#pragma GCC visibility pop

}  // namespace emulator
