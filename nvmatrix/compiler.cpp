#include "nvmatrix/compiler.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "nvmatrix/cuda_api.h"
#include "nvmatrix/embedded_headers.h"
#include "nvmatrix/error.h"
#include "nvmatrix/kernel_cache.h"
#include "nvmatrix/ptx_text.h"
#include "nvmatrix/text.h"
#include "nvmatrix/thread_pool.h"

namespace nvmatrix {
namespace {

using api::nvrtc;

// Changes with the layout of the cache's files.
constexpr std::string_view kCacheFormat = "1";

struct Cache {
  std::filesystem::path folder;
  std::uintmax_t most_bytes = 0;
};

Cache& cache() {
  static Cache chosen;
  return chosen;
}

std::atomic<std::uintmax_t>& untrimmed_bytes() {
  static std::atomic<std::uintmax_t> written = 0;
  return written;
}

// With this many threads, NVRTC's parser is still mostly free.
constexpr int kThreadsInOneProcess = 3;
// Each takes a few hundred MB.
constexpr int kMostThreads = 24;

std::function<Helper(const std::string&, const std::vector<Source>&)>& helper_starter() {
  static std::function<Helper(const std::string&, const std::vector<Source>&)> starter;
  return starter;
}

Helper start_helper() {
  std::vector<Source> headers;
  for (const EmbeddedHeader& header : embedded_headers()) headers.push_back({header.path, header.text});
  return helper_starter()(nvrtc().path, headers);
}

constexpr auto is_made = [](const auto& unit) -> bool { return unit->is_made; };

void check(int status, std::string_view doing) {
  if (status != 0) throw DeviceError(concat(nvrtc().nvrtcGetErrorString(status), " while ", doing));
}

// What NVRTC is asked for.
struct Target {
  // With `specific`, it has the instructions that later GPUs lack.
  Target(int capability, bool specific, bool to_cubin, bool line_info) : cubin(to_cubin) {
    flags.push_back(
        concat("--gpu-architecture=", cubin ? "sm_" : "compute_", capability, specific ? "a" : ""));
    if (cubin) flags.emplace_back("--ptxas-options=-v");
    if (line_info) flags.emplace_back("-lineinfo");
    // NVRTC's own cache would start the driver, and its hits come without ptxas's report.
    if (nvrtc_version() >= 12090) flags.emplace_back("--no-cache");
    // Its declarations of textures and of the runtime would cost each compilation 8 ms.
    if (nvrtc_version() >= 12040) flags.emplace_back("--minimal");
    digest.add(kCacheFormat).add(nvrtc().path).add(concat(nvrtc_version()));
    for (const std::string& flag : flags) digest.add(flag);
    for (const EmbeddedHeader& header : embedded_headers()) digest.add(header.path).add(header.text);
  }

  bool cubin;
  std::vector<std::string> flags = {"-std=c++20", "-default-device"};
  Digest digest;  // of everything but the source that the result depends on
};

int nearest_known(int capability) {
  int nearest = 0;
  for (const int known : nvrtc_capabilities()) {
    if (known <= capability) nearest = std::max(nearest, known);
  }
  if (nearest == 0) {
    throw DeviceError(concat("NVRTC ", nvrtc_version() / 1000, " cannot compile for compute capability ",
                             capability / 10, ".", capability % 10));
  }
  return nearest;
}

std::vector<char> fetch(void* program, int (*measure)(void*, std::size_t*), int (*read)(void*, char*)) {
  std::size_t size = 0;
  check(measure(program, &size), "measuring NVRTC's output");
  std::vector<char> bytes(size + 1);
  check(read(program, bytes.data()), "reading NVRTC's output");
  return bytes;
}

Binary run_nvrtc(const Source& source, const Target& target, const Helper& helper) {
  if (std::optional<Binary> made = helper ? helper(source, target.flags, target.cubin) : std::nullopt)
    return std::move(*made);
  std::vector<const char*> texts;
  std::vector<const char*> paths;
  for (const EmbeddedHeader& header : embedded_headers()) {
    texts.push_back(header.text);
    paths.push_back(header.path);
  }
  std::vector<const char*> flags(target.flags.size());
  std::ranges::transform(target.flags, flags.begin(), [](const std::string& flag) { return flag.c_str(); });

  void* program = nullptr;
  check(nvrtc().nvrtcCreateProgram(&program, source.text.c_str(), source.name.c_str(),
                                   static_cast<int>(texts.size()), texts.data(), paths.data()),
        concat("preparing the kernel ", source.name));
  const std::unique_ptr<void*, int (*)(void**)> owner(&program, nvrtc().nvrtcDestroyProgram);
  const int status = nvrtc().nvrtcCompileProgram(program, static_cast<int>(flags.size()), flags.data());
  std::string log = fetch(program, nvrtc().nvrtcGetProgramLogSize, nvrtc().nvrtcGetProgramLog).data();
  check(status, concat("compiling the kernel ", source.name, ":\n", log));
  return {.image = target.cubin ? fetch(program, nvrtc().nvrtcGetCUBINSize, nvrtc().nvrtcGetCUBIN)
                                : fetch(program, nvrtc().nvrtcGetPTXSize, nvrtc().nvrtcGetPTX),
          .log = std::move(log)};
}

std::vector<std::string> parts_of(std::string_view text) {
  std::vector<std::string> parts;
  for (std::size_t end = 0; (end = text.find(kNextPart)) != std::string_view::npos;) {
    parts.emplace_back(text.substr(0, end));
    text.remove_prefix(end + kNextPart.size());
  }
  parts.emplace_back(text);
  return parts;
}

}  // namespace

void set_kernel_cache(std::filesystem::path folder, std::uintmax_t most_bytes) {
  cache() = {std::move(folder), most_bytes};
  untrimmed_bytes() = most_bytes;
}

void set_helpers(std::function<Helper(const std::string&, const std::vector<Source>&)> start) {
  helper_starter() = std::move(start);
}

int nvrtc_version() {
  int major = 0;
  int minor = 0;
  check(nvrtc().nvrtcVersion(&major, &minor), "asking for NVRTC's version");
  return 1000 * major + 10 * minor;
}

std::vector<int> nvrtc_capabilities() {
  int count = 0;
  check(nvrtc().nvrtcGetNumSupportedArchs(&count), "counting NVRTC's architectures");
  std::vector<int> capabilities(count);
  check(nvrtc().nvrtcGetSupportedArchs(capabilities.data()), "listing NVRTC's architectures");
  return capabilities;
}

// A kernel, or a part of one. Whichever thread first asks for it makes it.
struct Compilation::Unit {
  // The same one for as long as it is held. `through` compiles its parts, unless NVRTC is to take it whole.
  static std::shared_ptr<Unit> of(const Source& source, const Target& target, const Target* through) {
    Digest digest = target.digest;
    if (through != nullptr) digest.add(through->digest.hex());
    const std::string key = digest.add(source.name).add(source.text).hex();
    const std::filesystem::path file = cache().folder.empty() ? "" : cache().folder / key;

    static std::recursive_mutex registry;
    static std::map<std::pair<std::string, std::filesystem::path>, std::weak_ptr<Unit>> held;
    const std::scoped_lock lock(registry);
    std::erase_if(held, [](const auto& entry) { return entry.second.expired(); });
    std::weak_ptr<Unit>& entry = held[{key, file}];
    std::shared_ptr<Unit> unit = entry.lock();
    if (unit) return unit;
    entry = unit = std::make_shared<Unit>(source, target, file);
    if (unit->is_made || through == nullptr) return unit;
    for (std::string& text : parts_of(source.text))
      unit->parts.push_back(of({source.name, std::move(text)}, *through, nullptr));
    return unit;
  }

  Unit(Source given, Target wanted, std::filesystem::path path)
      : source(std::move(given)),
        target(std::move(wanted)),
        file(std::move(path)),
        binary(file.empty() ? std::nullopt : read_cached(file)),
        is_made(binary.has_value()) {}

  const Binary& made(const Helper& helper = {}) {
    const std::scoped_lock lock(making);
    if (!binary) {
      binary = parts.empty() ? run_nvrtc(source, target, helper) : assembled(helper);
      if (!file.empty()) write_cached(file, *binary);
      untrimmed_bytes() += binary->image.size();
      is_made = true;
    }
    return *binary;
  }

  [[nodiscard]] Binary assembled(const Helper& helper) const {
    std::vector<std::string_view> modules;
    std::string log;
    for (const std::shared_ptr<Unit>& part : parts) {
      modules.emplace_back(part->made(helper).image.data());
      log += part->made().log;
    }
    const std::string ptx = join_kernels(modules);
    Binary whole = target.cubin ? run_nvrtc({source.name, as_inline_assembly(ptx)}, target, helper)
                                : Binary{.image = {ptx.c_str(), ptx.c_str() + ptx.size() + 1}};
    whole.log.insert(0, log);
    return whole;
  }

  Source source;
  Target target;
  std::filesystem::path file;
  std::vector<std::shared_ptr<Unit>> parts;
  std::mutex making;
  std::optional<Binary> binary;
  std::atomic<bool> is_made;
  std::atomic<bool> is_queued = false;
};

Compilation::Compilation(const std::vector<Source>& sources, const CompileOptions& options) {
  const int own = nearest_known(options.capability);
  const int oldest = nearest_known(options.oldest_capability);
  const bool cubin = own == options.capability;
  const Target target(own, cubin && own == 90, cubin, options.line_info);
  const Target to_ptx(oldest, cubin && oldest == 90, false, options.line_info);
  for (const Source& source : sources) {
    const bool is_whole = oldest == own && source.text.find(kNextPart) == std::string::npos;
    const std::shared_ptr<Unit>& unit =
        wanted_.emplace_back(Unit::of(source, target, is_whole ? nullptr : &to_ptx));
    if (!unit->is_made && std::ranges::find(missing_, unit) == missing_.end()) missing_.push_back(unit);
  }
  // So that no core is left alone with a long one.
  std::ranges::stable_sort(missing_, std::greater(), [](const std::shared_ptr<Unit>& unit) {
    return std::pair(unit->source.effort, unit->source.text.size());
  });
  for (const std::shared_ptr<Unit>& kernel : missing_) {
    if (kernel->is_queued.exchange(true)) continue;
    const std::size_t before = queue_.size();
    for (const std::shared_ptr<Unit>& part : kernel->parts) {
      if (!part->is_made) queue_.emplace_back(kernel.get(), part.get());
    }
    if (queue_.size() == before) queue_.emplace_back(kernel.get(), kernel.get());
  }
  const auto wanted = std::max(static_cast<int>(queue_.size()), missing_.empty() ? 0 : 1);
  const int threads = std::min({wanted, available_cores(), kMostThreads});
  for (busy_ = threads; std::ssize(workers_) < threads;) {
    const bool helped = std::ssize(workers_) >= kThreadsInOneProcess && helper_starter();
    workers_.push_back(std::async(std::launch::async,
                                  [this, helped, in = cache()] { work(helped, in.folder, in.most_bytes); }));
  }
}

// A failure ends the work. `binaries` meets it again, and so throws it.
void Compilation::work(bool helped, const std::filesystem::path& folder, std::uintmax_t most_bytes) {
  try {
    const Helper helper = helped ? start_helper() : Helper();
    for (std::size_t turn = 0; !cancelled_ && (turn = next_++) < queue_.size();) {
      const auto [kernel, unit] = queue_[turn];
      unit->made(helper);
      if (std::ranges::all_of(kernel->parts, is_made)) kernel->made(helper);
    }
    if (--busy_ > 0) return;
    // The last thread waits for those that another Compilation has in hand.
    for (const std::shared_ptr<Unit>& kernel : missing_) {
      if (!cancelled_) kernel->made();
    }
    // Listing a full cache takes as long as compiling a small kernel.
    if (!folder.empty() && untrimmed_bytes() > most_bytes / 16) {
      untrimmed_bytes() = 0;
      trim_cache(folder, most_bytes);
    }
  } catch (const std::exception&) {
    cancelled_ = true;
  }
}

int Compilation::kernels() const { return static_cast<int>(missing_.size()); }

int Compilation::finished_kernels() const {
  return static_cast<int>(std::ranges::count_if(missing_, is_made));
}

bool Compilation::wait_for(double seconds) const {
  const auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  return std::ranges::all_of(
      workers_, [&](const auto& worker) { return worker.wait_until(end) == std::future_status::ready; });
}

std::vector<Binary> Compilation::binaries() const {
  for (const std::future<void>& worker : workers_) worker.wait();
  std::vector<Binary> all;
  all.reserve(wanted_.size());
  for (const std::shared_ptr<Unit>& unit : wanted_) all.push_back(unit->made());
  return all;
}

void Compilation::cancel() {
  cancelled_ = true;
  for (const std::future<void>& worker : workers_) worker.wait();
}

}  // namespace nvmatrix
