#include "cudaconv/cuda/residents.h"

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "cudaconv/cuda/estimates.h"
#include "cudaconv/cuda/kernels/arguments.cuh"

namespace cudaconv::cuda {
namespace {

constexpr int kMostBarriers = 96;
constexpr int kFirstByte = kernels::kZeroBytes + kMostBarriers * kernels::kBarrierBytes;
// Larger weights would crowd out the values, and take too long to fetch in advance.
constexpr std::int64_t kMostHeldWeights = 104'000;
// Enough to be under way for the time that a copy takes.
constexpr std::int64_t kRingBytes = 62'000;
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
        // A kernel of its own has no earlier stage to hide a long fetch behind.
        if (use.bytes > (stage_at(use.time).blocks > 0 ? kRingBytes : kMostHeldWeights)) stream(use);
      }
      for (const Use& use : uses_) {
        if (use.made >= 0 && use.time - use.made <= kNearStages && !covered(use)) keep(use);
      }
      for (const Use& use : uses_) {
        if (!covered(use)) serve(use);
        if (!covered(use)) stream(use);
      }
      for (int time = 0; std::cmp_less(time, chain_.size()); ++time) offer_exchange(time);
      spare_fetches();
    }
    if (!residents_.all.empty() || target_.tensor_cores()) residents_.bytes = static_cast<int>(packed_end());
    for (Resident& resident : residents_.all) {
      resident.first_barrier = residents_.barriers;
      residents_.barriers += resident.barriers;
    }
    return std::move(residents_);
  }

 private:
  [[nodiscard]] const Stage& stage_at(int time) const { return program_.stages[chain_[time]]; }

  void note(int time) {
    const Stage& stage = stage_at(time);
    if (stage.blocks > 0) {
      if (stage.kind != Kind::convolve) return;
      residents_.all.push_back(
          {{Band(stage.geometry, stage.direction, stage.blocks).bytes, time, time}, Scratch{}, false, time});
    }
    if (stage.kind == Kind::gradient_of_case) {
      const int bytes = tile_gradient_of_case(stage.geometry, stage.sums.size() > 1, target_)
                            .value_or(Tiling{})
                            .shared_bytes;
      residents_.all.push_back({{bytes, time, time}, Scratch{}, false, time});
    }
    const bool multiplies = stage.kind == Kind::convolve || stage.kind == Kind::gradient_of_case;
    for_each_call(stage, [&](const Call& call) {
      const bool is_head = &call == &stage.head;
      const auto add = [&](const Content& content, std::int64_t bytes, int made, bool repeatedly) {
        const Need need = repeatedly ? Need::read_repeatedly : Need::read_once;
        uses_.push_back({content, bytes, time, made,
                         bytes <= kTinyBytes     ? Need::tiny
                         : is_head && multiplies ? Need::operand
                                                 : need});
      };
      for (const Read& read : call.reads) {
        if (read.layout != Layout::by_case || stage.blocks > 0) continue;
        const Tile tile(program_, read, target_);
        const auto made = std::ranges::find(chain_, program_.values[read.value].producer);
        add(tile, Strides(program_, tile, target_).of_case,
            made == chain_.end() ? -1 : static_cast<int>(made - chain_.begin()), is_head);
      }
      for (const Array& array : call.arrays) {
        if (array.fetch_bytes > 0) add(ArrayId{array.memory, array.offset}, array.fetch_bytes, -1, false);
      }
    });
  }

  [[nodiscard]] bool covered(const Use& use) const {
    return residents_.find(use.content, use.time) != nullptr ||
           (is_convolution_weights(use) && residents_.find(Ring{}, use.time) != nullptr);
  }
  [[nodiscard]] int barriers() const {
    return std::accumulate(residents_.all.begin(), residents_.all.end(), 0,
                           [](int sum, const Resident& resident) { return sum + resident.barriers; });
  }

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
    if (barriers() <= kMostBarriers && packed_end() <= target_.shared_bytes) return true;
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
      if (held == nullptr)
        held = &all.emplace_back(Resident{{use.bytes, use.made}, use.content, false, use.made});
      held->last = std::max(held->last, use.time);
      held->first_use = std::min(held->first_use, use.time);
    });
  }

  void serve(const Use& use) {
    const int earliest = use.made >= 0 ? use.made + 1 : residents_.early_stages;
    int start = use.time;
    for (double lead = kGlobalLatency + static_cast<double>(use.bytes) / kGlobalBytesPerCycle;
         lead > 0 && start > earliest;) {
      lead -= cycles_on_chip(program_, stage_at(--start));
    }
    if (use.need == Need::tiny) start = std::min(start, earliest);
    const Resident* held = latest(residents_.all, use.content, use.time);
    const int left = held != nullptr ? held->last : use.made;
    if ((use.need == Need::tiny || left + 1 >= start) && keep(use)) return;
    // A fetch that nothing overlaps is no better than one direct read.
    const int latest_start = use.need == Need::read_once ? use.time - 1 : use.time;
    for (; start <= latest_start; ++start) {
      const Resident fetch{
          {use.bytes, start, use.time}, use.content, true, use.time, target_.hopper && use.made < 0 ? 1 : 0};
      if (attempt([&](std::vector<Resident>& all) { all.push_back(fetch); })) return;
    }
  }

  [[nodiscard]] bool is_convolution_weights(const Use& use) const {
    const Stage& stage = stage_at(use.time);
    return stage.kind == Kind::convolve &&
           use.content == Content{ArrayId{Memory::packed, stage.head.arrays[0].offset}};
  }

  // Gives a convolution's weights a ring, unless reading them directly is as fast.
  void stream(const Use& use) {
    const Stage& stage = stage_at(use.time);
    if (!is_convolution_weights(use) || !stage.can_stream) return;
    const int band = Band(stage.geometry, stage.direction, std::max(stage.blocks, 1)).rows;
    const auto cycles = [&](Supply supply) {
      return tile_convolution(stage.geometry, stage.direction, band, true, supply, target_).cycles;
    };
    if (cycles(Supply::ring) >= cycles(Supply::global)) return;
    const std::int64_t bytes = step_bytes(stage.geometry, stage.direction);
    for (const int depth : {8, 6, 4, 3}) {
      if (depth > 3 && depth * bytes > kRingBytes) continue;
      for (int start = std::max(use.time - 1, residents_.early_stages); start <= use.time; ++start) {
        const Resident ring{{depth * bytes, start, use.time}, Ring{}, false, use.time, depth};
        if (attempt([&](std::vector<Resident>& all) { all.push_back(ring); })) return;
      }
    }
  }

  void offer_exchange(int time) {
    const Resident* ring = residents_.find(Ring{}, time);
    // Each of a ring's buffers must then always go to the same team.
    if (stage_at(time).kind != Kind::convolve || !target_.teams ||
        (ring != nullptr && ring->barriers % 2 != 0))
      return;
    for (std::int64_t room = target_.shared_bytes; room > 0; --room) {
      room = residents_.tile(program_, stage_at(time), time, target_, room).shared_bytes;
      const Resident exchange{{room, time, time}, Exchange{}, false, time};
      if (room == 0 || attempt([&](std::vector<Resident>& all) { all.push_back(exchange); })) return;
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
        if (held == nullptr)
          held = &all.emplace_back(Resident{{use.bytes, use.made}, use.content, false, use.made});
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

Tiling Residents::tile(const Program& program, const Stage& stage, int time, const Target& target,
                       std::int64_t room) const {
  const bool held = find(ArrayId{Memory::packed, stage.head.arrays[0].offset}, time) != nullptr;
  const Supply supply = find(Ring{}, time) != nullptr ? Supply::ring : held ? Supply::shared : Supply::global;
  const bool shared_input =
      stage.blocks > 0 || find(Tile(program, stage.head.reads[0], target), time) != nullptr;
  const Band band(stage.geometry, stage.direction, std::max(stage.blocks, 1));
  Tiling tiling =
      tile_convolution(stage.geometry, stage.direction, band.rows, shared_input, supply, target, room);
  tiling.members.number("input_rows", stage.blocks > 0 ? band.input_rows : 0);
  return tiling;
}

std::int64_t Residents::exchange_room(int time) const {
  const Resident* exchange = find(Exchange{}, time);
  return exchange != nullptr ? exchange->bytes : 0;
}

Residents place_residents(const Program& program, std::span<const int> chain, int early_stages,
                          const Target& target) {
  return Placer(program, chain, early_stages, target).place();
}

}  // namespace cudaconv::cuda
