#include "cudaconv/cuda/plan/shared_layout.h"

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <span>
#include <utility>
#include <variant>
#include <vector>

#include "cudaconv/cuda/kernels/common/arguments.cuh"
#include "cudaconv/cuda/model/estimates.h"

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
    shared_.early_stages = early_stages;
    shared_.early_fetches =
        target.hopper && chain[0] > 0 && program.stages[chain[0] - 1].kind == Kind::per_channel;
  }

  SharedLayout place() {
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
    if (!shared_.all.empty() || target_.tensor_cores()) shared_.bytes = static_cast<int>(packed_end());
    for (SharedBuffer& buffer : shared_.all) {
      buffer.first_barrier = shared_.barriers;
      shared_.barriers += buffer.barriers;
    }
    return std::move(shared_);
  }

 private:
  [[nodiscard]] const Stage& stage_at(int time) const { return program_.stages[chain_[time]]; }

  void note(int time) {
    const Stage& stage = stage_at(time);
    if (stage.blocks > 0) {
      if (stage.kind != Kind::convolve) return;
      shared_.all.push_back(
          {{Band(stage.geometry, stage.direction, stage.blocks).bytes, time, time}, Scratch{}, false, time});
    }
    if (stage.kind == Kind::weight_gradient_of_case) {
      const int bytes = tile_gradient_of_case(stage.geometry, stage.sums.size() > 1, target_)
                            .value_or(Tiling{})
                            .shared_bytes;
      shared_.all.push_back({{bytes, time, time}, Scratch{}, false, time});
    }
    if (stage.totals_array) {
      const int planes =
          stage.kind == Kind::convolve ? planes_of(program_.values[stage.head.result].shape.channels) : 1;
      shared_.all.push_back({{std::int64_t{kWarps} * 64 * planes, time, time}, Scratch{}, false, time});
    }
    if (stage.coefficients) {
      const int end = static_cast<int>(chain_.size()) - 1;
      shared_.all.push_back({{coefficient_floats(stage.geometry.out.channels) * 4, time, end},
                             ArrayId{stage.coefficients->memory, stage.coefficients->offset},
                             false,
                             time});
      shared_.all.push_back({{kThreads * 16, time, time}, Scratch{}, false, time});
    }
    const bool multiplies = stage.kind == Kind::convolve || stage.kind == Kind::weight_gradient_of_case;
    const auto add = [&](const Content& content, std::int64_t bytes, int made, bool of_head,
                         bool repeatedly) {
      const Need need = repeatedly ? Need::read_repeatedly : Need::read_once;
      uses_.push_back({content, bytes, time, made,
                       bytes <= kTinyBytes     ? Need::tiny
                       : of_head && multiplies ? Need::operand
                                               : need});
    };
    stage.for_each_operand([&](const Operand& operand, bool of_head) {
      if (const auto* array = std::get_if<Array>(&operand)) {
        if (array->fetch_bytes > 0)
          add(ArrayId{array->memory, array->offset}, array->fetch_bytes, -1, of_head, false);
      } else if (const Read read = std::get<Read>(operand);
                 read.layout == Layout::by_case && stage.blocks == 0) {
        const Tile tile(program_, read);
        const auto made = std::ranges::find(chain_, program_.values[read.value].producer);
        add(tile, Strides(program_, tile).of_case,
            made == chain_.end() ? -1 : static_cast<int>(made - chain_.begin()), of_head, of_head);
      }
    });
  }

  [[nodiscard]] bool covered(const Use& use) const {
    return shared_.find(use.content, use.time) != nullptr ||
           (is_convolution_weights(use) && shared_.find(Ring{}, use.time) != nullptr);
  }
  [[nodiscard]] int barriers() const {
    return std::accumulate(shared_.all.begin(), shared_.all.end(), 0,
                           [](int sum, const SharedBuffer& buffer) { return sum + buffer.barriers; });
  }

  std::int64_t packed_end() {
    std::vector<Buffer*> buffers;
    buffers.reserve(shared_.all.size());
    for (SharedBuffer& buffer : shared_.all) buffers.push_back(&buffer);
    return pack_buffers(buffers, kFirstByte, kAlignment);
  }

  // Undoes the change if there is then no room.
  template <class F>
  bool attempt(F change) {
    std::vector<SharedBuffer> before = shared_.all;
    change(shared_.all);
    if (barriers() <= kMostBarriers && packed_end() <= target_.shared_bytes) return true;
    shared_.all = std::move(before);
    return false;
  }

  // The last copy of it that is there before `time`.
  static SharedBuffer* latest(std::vector<SharedBuffer>& all, const Content& content, int time) {
    SharedBuffer* found = nullptr;
    for (SharedBuffer& buffer : all) {
      if (buffer.content != content || buffer.first >= time) continue;
      if (found == nullptr || buffer.last > found->last) found = &buffer;
    }
    return found;
  }

  // Prolongs a copy that is there already, or has the producer write one.
  bool keep(const Use& use) {
    if (use.made < 0 && latest(shared_.all, use.content, use.time) == nullptr) return false;
    return attempt([&](std::vector<SharedBuffer>& all) {
      SharedBuffer* held = latest(all, use.content, use.time);
      if (held == nullptr)
        held = &all.emplace_back(SharedBuffer{{use.bytes, use.made}, use.content, false, use.made});
      held->last = std::max(held->last, use.time);
      held->first_use = std::min(held->first_use, use.time);
    });
  }

  void serve(const Use& use) {
    const int earliest = use.made >= 0 ? use.made + 1 : shared_.early_stages;
    int start = use.time;
    for (double lead = kGlobalLatency + static_cast<double>(use.bytes) / target_.rates.global;
         lead > 0 && start > earliest;) {
      lead -= cycles_on_chip(program_, stage_at(--start), target_);
    }
    if (use.need == Need::tiny) start = std::min(start, earliest);
    // What starts with the chain may be under way before the kernel before has ended.
    if (start == 1 && earliest == 0 && stage_at(0).coefficients) start = 0;
    const SharedBuffer* held = latest(shared_.all, use.content, use.time);
    const int left = held != nullptr ? held->last : use.made;
    if ((use.need == Need::tiny || left + 1 >= start) && keep(use)) return;
    // A fetch that nothing overlaps is no better than one direct read.
    const int latest_start =
        use.need == Need::read_once && (use.time > 0 || !shared_.early_fetches) ? use.time - 1 : use.time;
    for (; start <= latest_start; ++start) {
      const SharedBuffer fetch{
          {use.bytes, start, use.time}, use.content, true, use.time, target_.hopper && use.made < 0 ? 1 : 0};
      if (attempt([&](std::vector<SharedBuffer>& all) { all.push_back(fetch); })) return;
    }
  }

  [[nodiscard]] bool is_convolution_weights(const Use& use) const {
    const Stage& stage = stage_at(use.time);
    return stage.kind == Kind::convolve &&
           use.content == Content{ArrayId{Memory::packed, stage.weights().offset}};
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
      for (int start = std::max(use.time - 1, shared_.early_stages); start <= use.time; ++start) {
        const SharedBuffer ring{{depth * bytes, start, use.time}, Ring{}, false, use.time, depth};
        if (attempt([&](std::vector<SharedBuffer>& all) { all.push_back(ring); })) return;
      }
    }
  }

  void offer_exchange(int time) {
    const SharedBuffer* ring = shared_.find(Ring{}, time);
    // Each of a ring's buffers must then always go to the same warpgroup.
    if (stage_at(time).kind != Kind::convolve || !target_.warpgroups ||
        (ring != nullptr && ring->barriers % 2 != 0))
      return;
    for (std::int64_t room = target_.shared_bytes; room > 0; --room) {
      room = shared_.tile(program_, stage_at(time), time, target_, room).shared_bytes;
      const SharedBuffer exchange{{room, time, time}, Exchange{}, false, time};
      if (room == 0 || attempt([&](std::vector<SharedBuffer>& all) { all.push_back(exchange); })) return;
    }
  }

  // Keeps what would be fetched again, where there is room left.
  void spare_fetches() {
    for (const Use& use : uses_) {
      const SharedBuffer* found = shared_.find(use.content, use.time);
      if (found == nullptr || !found->fetched || found->first_use != use.time) continue;
      const SharedBuffer fetch = *found;
      const auto index = found - shared_.all.data();
      if (use.made < 0 && latest(shared_.all, use.content, fetch.first) == nullptr) continue;
      attempt([&](std::vector<SharedBuffer>& all) {
        all.erase(all.begin() + index);
        SharedBuffer* held = latest(all, use.content, fetch.first);
        if (held == nullptr)
          held = &all.emplace_back(SharedBuffer{{use.bytes, use.made}, use.content, false, use.made});
        held->last = std::max(held->last, fetch.last);
        held->first_use = std::min(held->first_use, fetch.first_use);
      });
    }
  }

  const Program& program_;
  std::span<const int> chain_;
  const Target& target_;
  std::vector<Use> uses_;
  SharedLayout shared_;
};

}  // namespace

const SharedBuffer* SharedLayout::find(const Content& content, int time) const {
  const auto found = std::ranges::find_if(all, [&](const SharedBuffer& buffer) {
    return buffer.content == content && buffer.first_use <= time && time <= buffer.last;
  });
  return found == all.end() ? nullptr : &*found;
}

Tiling SharedLayout::tile(const Program& program, const Stage& stage, int time, const Target& target,
                          std::int64_t room) const {
  const bool held = find(ArrayId{Memory::packed, stage.weights().offset}, time) != nullptr;
  const Supply supply = find(Ring{}, time) != nullptr ? Supply::ring : held ? Supply::shared : Supply::global;
  const bool shared_input = stage.blocks > 0 || find(Tile(program, stage.input()), time) != nullptr;
  const Band band(stage.geometry, stage.direction, std::max(stage.blocks, 1));
  Tiling tiling =
      tile_convolution(stage.geometry, stage.direction, band.rows, shared_input, supply, target, room);
  if (auto* shape = std::get_if<StripShape>(&tiling.shape); shape != nullptr && stage.blocks > 0)
    shape->input_rows = band.input_rows;
  if (supply != Supply::shared)
    tiling.note = supply == Supply::ring ? ", weights streamed" : ", weights read in place";
  return tiling;
}

std::int64_t SharedLayout::exchange_room(int time) const {
  const SharedBuffer* exchange = find(Exchange{}, time);
  return exchange != nullptr ? exchange->size : 0;
}

SharedLayout lay_out_shared_memory(const Program& program, std::span<const int> chain, int early_stages,
                                   const Target& target) {
  return Placer(program, chain, early_stages, target).place();
}

}  // namespace cudaconv::cuda
