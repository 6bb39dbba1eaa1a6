#include "cudaconv/cuda/residents.h"

#include <algorithm>
#include <cstdint>

#include "cudaconv/cuda/kernels/arguments.cuh"
#include "cudaconv/cuda/tiling.h"

namespace cudaconv::cuda {
namespace {

constexpr int kMostFetches = 64;
constexpr int kFirstByte = kernels::kZeroBytes + kMostFetches * kernels::kBarrierBytes;
constexpr int kTinyBytes = 1024;
// A value that is read this soon after it is made is not worth a trip to global memory.
constexpr int kNearStages = 2;

// The order in which room is given out.
enum class Need : std::uint8_t { tiny, operand, read_repeatedly, read_once };

struct Use {
  Content content;
  std::int64_t bytes;
  int time;
  int made;  // or -1, if before the chain
  Need need;
};

double estimated_cycles(const Program& program, const Stage& stage) {
  if (stage.kind == Kind::convolve || stage.kind == Kind::gradient_of_case) {
    return 400 + stage.flops / 4096 * kProductCycles / 4 * 1.3;
  }
  std::int64_t cells = cells_of(program.values[stage.head.result].shape);
  for (const Read& read : stage.head.reads) cells = std::max(cells, cells_of(program.values[read.value].shape));
  return 300 + 0.5 * static_cast<double>(cells);
}

class Placer {
 public:
  Placer(const Program& program, std::span<const int> chain, int early_stages, const Target& target)
      : program_(program), chain_(chain), target_(target) {
    residents_.early_stages = early_stages;
  }

  Residents place() {
    for (int time = 0; std::cmp_less(time, chain_.size()); ++time) note(time);
    if (target_.chained) {
      std::ranges::stable_sort(uses_, {}, &Use::need);
      for (const Use& use : uses_) {
        if (use.made >= 0 && use.time - use.made <= kNearStages && !covered(use)) keep(use);
      }
      for (const Use& use : uses_) {
        if (!covered(use)) serve(use);
      }
      spare_fetches();
    }
    if (!residents_.all.empty() || target_.tensor_cores()) residents_.bytes = static_cast<int>(packed_end());
    residents_.barriers = target_.hopper ? fetches() : 0;
    return std::move(residents_);
  }

 private:
  void note(int time) {
    const Stage& stage = program_.stages[chain_[time]];
    if (stage.kind == Kind::gradient_of_case) {
      const int bytes = tile_gradient_of_case(stage.geometry, stage.sums.size() > 1, target_).value_or(Tiling{}).shared_bytes;
      residents_.all.push_back({{bytes, time, time}, Scratch{}, false, time});
    }
    const bool multiplies = stage.kind == Kind::convolve || stage.kind == Kind::gradient_of_case;
    for_each_call(stage, [&](const Call& call) {
      const bool is_head = &call == &stage.head;
      const auto add = [&](const Content& content, std::int64_t bytes, int made, bool repeatedly) {
        const Need need = repeatedly ? Need::read_repeatedly : Need::read_once;
        uses_.push_back({content, bytes, time, made, bytes <= kTinyBytes ? Need::tiny : is_head && multiplies ? Need::operand : need});
      };
      for (const Read& read : call.reads) {
        if (read.layout != Layout::by_case) continue;
        const Tile tile(program_, read, target_);
        const auto made = std::ranges::find(chain_, program_.values[read.value].producer);
        add(tile, Strides(program_, tile, target_).of_case, made == chain_.end() ? -1 : static_cast<int>(made - chain_.begin()),
            is_head);
      }
      for (const Array& array : call.arrays) {
        if (array.fetch_bytes > 0) add(ArrayId{array.memory, array.offset}, array.fetch_bytes, -1, false);
      }
    });
  }

  [[nodiscard]] bool covered(const Use& use) const { return residents_.find(use.content, use.time) != nullptr; }
  [[nodiscard]] int fetches() const { return static_cast<int>(std::ranges::count_if(residents_.all, &Resident::fetched)); }

  std::int64_t packed_end() {
    std::vector<Buffer*> buffers;
    buffers.reserve(residents_.all.size());
    for (Resident& resident : residents_.all) buffers.push_back(&resident);
    return pack_buffers(buffers, kFirstByte);
  }

  // Undoes the change if there is then no room.
  template <class F>
  bool attempt(F change) {
    std::vector<Resident> before = residents_.all;
    change(residents_.all);
    if (fetches() <= kMostFetches && packed_end() <= target_.shared_bytes) return true;
    residents_.all = std::move(before);
    return false;
  }

  // The last copy of it that is there before `time`.
  static Resident* latest(std::vector<Resident>& all, const Content& content, int time) {
    Resident* found = nullptr;
    for (Resident& resident : all) {
      if (resident.content != content || resident.first >= time) continue;
      if (found == nullptr || resident.last > found->last) found = &resident;
    }
    return found;
  }

  // Prolongs a copy that is there already, or has the producer write one.
  bool keep(const Use& use) {
    if (use.made < 0 && latest(residents_.all, use.content, use.time) == nullptr) return false;
    return attempt([&](std::vector<Resident>& all) {
      Resident* held = latest(all, use.content, use.time);
      if (held == nullptr) held = &all.emplace_back(Resident{{use.bytes, use.made}, use.content, false, use.made});
      held->last = std::max(held->last, use.time);
      held->first_use = std::min(held->first_use, use.time);
    });
  }

  void serve(const Use& use) {
    const int earliest = use.made >= 0 ? use.made + 1 : residents_.early_stages;
    int start = use.time;
    for (double lead = kGlobalLatency + static_cast<double>(use.bytes) / kGlobalBytesPerCycle; lead > 0 && start > earliest;) {
      lead -= estimated_cycles(program_, program_.stages[chain_[--start]]);
    }
    const Resident* held = latest(residents_.all, use.content, use.time);
    const int left = held != nullptr ? held->last : use.made;
    if ((use.need == Need::tiny || left + 1 >= start) && keep(use)) return;
    // A fetch that nothing overlaps is no better than one direct read.
    const int latest_start = use.need == Need::read_once ? use.time - 1 : use.time;
    for (; start <= latest_start; ++start) {
      const Resident fetch{{use.bytes, start, use.time}, use.content, true, use.time};
      if (attempt([&](std::vector<Resident>& all) { all.push_back(fetch); })) return;
    }
  }

  // Keeps what would be fetched again, where there is room left.
  void spare_fetches() {
    for (const Use& use : uses_) {
      const Resident* found = residents_.find(use.content, use.time);
      if (found == nullptr || !found->fetched || found->first_use != use.time) continue;
      const Resident fetch = *found;
      const auto index = found - residents_.all.data();
      if (use.made < 0 && latest(residents_.all, use.content, fetch.first) == nullptr) continue;
      attempt([&](std::vector<Resident>& all) {
        all.erase(all.begin() + index);
        Resident* held = latest(all, use.content, fetch.first);
        if (held == nullptr) held = &all.emplace_back(Resident{{use.bytes, use.made}, use.content, false, use.made});
        held->last = std::max(held->last, fetch.last);
        held->first_use = std::min(held->first_use, fetch.first_use);
      });
    }
  }

  const Program& program_;
  std::span<const int> chain_;
  const Target& target_;
  std::vector<Use> uses_;
  Residents residents_;
};

}  // namespace

const Resident* Residents::find(const Content& content, int time) const {
  const auto found = std::ranges::find_if(all, [&](const Resident& resident) {
    return resident.content == content && resident.first_use <= time && time <= resident.last;
  });
  return found == all.end() ? nullptr : &*found;
}

Residents place_residents(const Program& program, std::span<const int> chain, int early_stages, const Target& target) {
  return Placer(program, chain, early_stages, target).place();
}

}  // namespace cudaconv::cuda
