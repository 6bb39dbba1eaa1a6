// Run-time compilation with NVRTC, behind a disk cache. Needs no GPU and no driver.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace nvmatrix {

// C++20 source. It may include any .cuh file of the project by its path from the repository's root, since
// the build embeds them all.
//
// A long kernel comes in parts, with kNextPart between them. Each is a whole source with a kernel of that
// name, and their bodies run in turn. They are optimised side by side and cached one by one, and then
// assembled as one kernel, which is declared as the last part is.
struct Source {
  std::string name;
  std::string text;
  int effort = 0;  // the greatest are begun first
};

inline constexpr std::string_view kNextPart = "\n// ---- The next part ----\n\n";

struct CompileOptions {
  int capability = 0;                  // 90 compiles for sm_90a
  bool line_info = false;              // only for whole kernels, with the instructions of `capability`
  int oldest_capability = capability;  // whose instructions it may use
};

// A cubin, or PTX for a GPU newer than NVRTC.
struct Binary {
  std::vector<char> image;
  std::string log;  // includes ptxas's report of registers and spills
};

// 12040 for 12.4.
int nvrtc_version();
// Those that it makes cubins for.
std::vector<int> nvrtc_capabilities();

// Without a folder nothing is cached. A damaged or unwritable cache costs only a recompile. It keeps the
// `most_bytes` that were used last.
void set_kernel_cache(std::filesystem::path folder, std::uintmax_t most_bytes);

// NVRTC parses one source at a time in a process, so many cores need more processes. A Helper is one of
// those. It returns nothing for a source that it could not compile, for whatever reason.
using Helper =
    std::function<std::optional<Binary>(const Source&, const std::vector<std::string>& flags, bool cubin)>;

// `start` gets NVRTC's path, and the headers by theirs. Any thread may call it.
void set_helpers(std::function<Helper(const std::string& nvrtc, const std::vector<Source>& headers)> start);

// Compiles whatever the cache lacks, in the background and on every core. While it lives, others share its
// work and its results.
class Compilation {
 public:
  Compilation(const std::vector<Source>& sources, const CompileOptions& options);
  ~Compilation() { cancel(); }
  Compilation(const Compilation&) = delete;
  Compilation& operator=(const Compilation&) = delete;

  // Of the distinct kernels that the cache lacked.
  [[nodiscard]] int kernels() const;
  [[nodiscard]] int finished_kernels() const;
  // Returns whether `binaries` will not have to wait.
  [[nodiscard]] bool wait_for(double seconds) const;
  // Waits, and throws if a kernel does not compile.
  [[nodiscard]] std::vector<Binary> binaries() const;
  // Waits only for what the threads have begun.
  void cancel();

 private:
  struct Unit;
  void work(bool helped, const std::filesystem::path& folder, std::uintmax_t most_bytes);

  std::vector<std::shared_ptr<Unit>> wanted_;
  std::vector<std::shared_ptr<Unit>> missing_;
  std::vector<std::pair<Unit*, Unit*>> queue_;  // a kernel, and itself or one of its parts
  std::atomic<std::size_t> next_ = 0;
  std::atomic<bool> cancelled_ = false;
  std::atomic<int> busy_ = 0;
  std::vector<std::future<void>> workers_;
};

inline std::vector<Binary> compile(const std::vector<Source>& sources, const CompileOptions& options) {
  return Compilation(sources, options).binaries();
}

}  // namespace nvmatrix
