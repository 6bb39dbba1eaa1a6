#include "cudaconv/cuda/launches.h"

#include <algorithm>
#include <set>
#include <utility>

#include "cudaconv/cuda/kernel_text.h"
#include "cudaconv/cuda/kernels/arguments.cuh"
#include "cudaconv/cuda/updates.h"

namespace cudaconv::cuda {
namespace {

using nvmatrix::concat;

constexpr std::int64_t kMostBlocksPerCase = 1024;
constexpr int kPorterRegisters = 24;
constexpr int kTiledPorterRegisters = 40;

std::string title(const Stage& stage) {
  std::string text = concat(joined(stage.layers), ": ", stage.head.function);
  if (stage.direction == Direction::backward) text += " backward";
  for (const Call& link : stage.links) text += " + " + link.function;
  return text;
}

bool overlap(const Buffer& a, const Buffer& b) {
  return a.offset < b.offset + b.bytes && b.offset < a.offset + a.bytes;
}

class Writer {
 public:
  Writer(const Program& program, const Placement& placement, const Group& group, const WeightJobs& weights)
      : program_(program),
        placement_(placement),
        group_(group),
        residents_(group.residents),
        weights_(weights),
        target_(weights.target),
        text_(weights.target) {}

  Launch write() {
    for (int time = 0; time < length(); ++time) describe(stage(time), tiling(time));
    const Kind kind = stage(0).kind;
    if (works_by_case(kind)) {
      write_chain();
    } else if (is_job(kind)) {
      write_jobs();
    } else if (kind == Kind::across_cases) {
      write_across();
    } else if (kind == Kind::rank_sum) {
      return rank_sum_launch(
          {.offset = stage(0).head.arrays[0].offset, .floats = stage(0).geometry.out.channels},
          launch_.layers);
    } else if (kind != Kind::blas) {
      write_alone();
    } else {
      write_blas();
    }
    launch_.threads = text_.threads();
    // A kernel that starts early must not put two of its blocks on one multiprocessor and leave others idle.
    const std::int64_t blocks = std::int64_t{launch_.blocks} * (launch_.by_case ? target_.minibatch : 1);
    if (target_.hopper && blocks <= target_.multiprocessors) {
      launch_.shared_bytes = std::max(launch_.shared_bytes, target_.shared_bytes / 2 + 1024);
    }
    return std::move(launch_);
  }

 private:
  [[nodiscard]] int length() const { return static_cast<int>(group_.stages.size()); }
  [[nodiscard]] const Stage& stage(int time) const { return program_.stages[group_.stages[time]]; }
  [[nodiscard]] const Tiling& tiling(int time) const { return placement_.tilings[group_.stages[time]]; }

  void describe(const Stage& stage, const Tiling& tiling) {
    for (const std::string& layer : stage.layers) {
      if (std::ranges::find(launch_.layers, layer) == launch_.layers.end()) launch_.layers.push_back(layer);
    }
    launch_.stages.push_back(title(stage) + (tiling.team > 1 ? " (wgmma)" : "") + tiling.note);
    launch_.flops += stage.flops * target_.minibatch;
    if (stage.flops > 0 && stage.direction != Direction::weights) {
      launch_.bytes += static_cast<double>(stage.geometry.weights()) * (target_.tensor_cores() ? 2 : 4);
    }
  }

  std::int64_t in_arena(const Buffer& buffer) {
    if (counted_.insert(&buffer).second) launch_.bytes += static_cast<double>(buffer.bytes);
    return buffer.offset;
  }

  Members members_of(const Call& call, int time) {
    Members members = call.members;
    for (const Read& read : call.reads) {
      const Tile tile(program_, read, target_);
      const Resident* resident = residents_.find(tile, time);
      members.type(read.name, resident != nullptr
                                  ? tile_type(program_, tile, target_, Memory::shared, resident->offset)
                                  : tile_type(program_, tile, target_, Memory::arena,
                                              in_arena(placement_.tiles.at(tile)), read.flattened));
    }
    for (const Array& array : call.arrays) {
      const bool streamed = array.memory == Memory::packed && residents_.find(Ring{}, time) != nullptr;
      const Resident* resident =
          streamed ? nullptr : residents_.find(ArrayId{array.memory, array.offset}, time);
      members.type(array.name, resident != nullptr ? array_type(Memory::shared, resident->offset)
                                                   : array_type(array.memory, array.offset));
    }
    return members;
  }

  void add_stores(ValueId value, std::vector<std::string>& links) {
    const auto store = [&](const Tile& tile, Memory memory, std::int64_t offset) {
      links.push_back(concat("Store<", tile_type(program_, tile, target_, memory, offset), ">"));
    };
    for (const Resident& resident : residents_.all) {
      const auto* tile = std::get_if<Tile>(&resident.content);
      if (tile != nullptr && tile->value == value && !resident.fetched)
        store(*tile, Memory::shared, resident.offset);
    }
    for (const auto& [tile, buffer] : placement_.tiles) {
      if (tile.value == value) store(tile, Memory::arena, in_arena(buffer));
    }
  }

  std::string declare_stage(int time) {
    const Stage& own = stage(time);
    Members members = members_of(own.head, time).append(tiling(time).members);
    std::vector<std::string> links;
    const char* list = "Next";
    // Stores wait for the links that only observe, whose loads could not overtake them.
    ValueId unstored = own.head.result;
    for (const Call& link : own.links) {
      if (link.result != kNoValue) add_stores(std::exchange(unstored, link.result), links);
      if (link.function == kPoolLink) {
        members.type(std::exchange(list, "AfterPooling"),
                     concat("Then<", joined(std::exchange(links, {})), ">"));
      } else {
        links.push_back(concat(link.function, "<", text_.declare(members_of(link, time)), ">"));
      }
    }
    add_stores(unstored, links);
    members.type(list, concat("Then<", joined(links), ">")).number("totals", own.totals);
    if (own.winners != kNoValue) {
      links.clear();
      add_stores(own.winners, links);
      members.type("Winners", concat("Then<", joined(links), ">"));
    }
    if (is_job(own.kind)) members.flag("updates", own.updates);
    if (own.updates)
      members.type("Update", text_.declare(updating_in_job(weights_, own.sums[0].param, text_, launch_)));
    for (int i = own.updates ? 1 : 0; std::cmp_less(i, own.sums.size()); ++i) {
      members.type(own.sums[i].name,
                   array_type(Memory::arena, in_arena(placement_.sums.at({group_.stages[time], i}))));
    }
    if (own.kind == Kind::convolve || own.kind == Kind::gradient_of_case) {
      const auto or_none = [](const Resident* resident) {
        return resident != nullptr ? *resident : Resident{};
      };
      const Resident ring = or_none(residents_.find(Ring{}, time));
      members.number("scratch", or_none(residents_.find(Scratch{}, time)).offset)
          .number("exchange", or_none(residents_.find(Exchange{}, time)).offset)
          .number("ring", ring.offset)
          .number("depth", ring.barriers)
          .number("first_barrier", ring.first_barrier);
    }
    return text_.declare(members);
  }

  void start_fetch(const Resident& resident) {
    Members members = Members().number("bytes", resident.bytes).flag("bulk", resident.barriers > 0);
    members.flag("reuses_memory", std::ranges::any_of(residents_.all, [&](const Resident& gone) {
                   return gone.last < resident.first && overlap(gone, resident);
                 }));
    members.number("barrier", resident.first_barrier).type("To", array_type(Memory::shared, resident.offset));
    if (const auto* tile = std::get_if<Tile>(&resident.content)) {
      members.type("From", array_type(Memory::arena, in_arena(placement_.tiles.at(*tile))))
          .number("case_stride", resident.bytes);
    } else {
      const auto& [memory, offset] = std::get<ArrayId>(resident.content);
      members.type("From", array_type(memory, offset)).number("case_stride", 0);
    }
    text_.line(concat("start_fetch<", text_.declare(members), ">(block);"));
    fetches_.push_back(&resident);
  }

  // Returns whether a barrier must follow, as each thread then knows only of its own share.
  bool wait_for_fetches(int time, std::size_t from) {
    int later_copies = 0;
    bool waits = false;
    for (std::size_t i = fetches_.size(); i-- > from;) {
      const bool wanted = fetches_[i]->first_use == time;
      if (fetches_[i]->barriers > 0) {
        if (wanted) text_.line(concat("wait_for_phase(full_barrier(", fetches_[i]->first_barrier, "), 0);"));
      } else {
        if (wanted && !std::exchange(waits, true))
          text_.line(concat("wait_for_copies<", later_copies, ">();"));
        ++later_copies;
      }
    }
    return waits;
  }

  // Whether the stage at `time`, or a fetch that starts then, collides with those since the last barrier.
  [[nodiscard]] bool needs_barrier(int since, int time) const {
    const auto is_recent = [&](ValueId value) {
      return program_.values[value].producer >= group_.stages[since];
    };
    bool needed = false;
    for_each_call(stage(time), [&](const Call& call) {
      needed |= std::ranges::any_of(call.reads, is_recent, &Read::value);
    });
    for (const Resident& born : residents_.all) {
      if (born.first != time) continue;
      const auto* tile = std::get_if<Tile>(&born.content);
      needed |= born.fetched && tile != nullptr && is_recent(tile->value);
      needed |= std::ranges::any_of(residents_.all, [&](const Resident& gone) {
        return since <= gone.last && gone.last < time && overlap(gone, born);
      });
    }
    return needed;
  }

  // Also waits for those that the stage at `time` needs. `names` are the stages' structs.
  void start_copies(int time, const std::vector<std::string>& names) {
    std::vector<const Resident*> starting;
    for (const Resident& resident : residents_.all) {
      if (resident.first == time) starting.push_back(&resident);
    }
    std::ranges::stable_sort(starting, {}, &Resident::first_use);
    const std::size_t started = fetches_.size();
    for (const Resident* resident : starting) {
      if (resident->fetched) start_fetch(*resident);
      if (resident->content == Content{Ring{}})
        text_.line(concat("open_ring<", names[resident->last], ">(block);"));
    }
    const bool banded = stage(time).kind == Kind::convolve && stage(time).blocks > 0;
    if (banded) text_.line(concat("fetch_band<", names[time], ">(block);"));
    if (wait_for_fetches(time, started) || banded) text_.line("sync_block();");
  }

  void write_chain() {
    launch_.by_case = true;
    launch_.shared_bytes = residents_.bytes;
    launch_.early_stages = residents_.early_stages;
    if (stage(0).blocks > 0) {
      launch_.blocks = stage(0).blocks;
    } else if (length() == 1 && residents_.all.empty() &&
               (stage(0).kind == Kind::cells || stage(0).kind == Kind::plain)) {
      const std::int64_t cells = cells_of(program_.values[stage(0).head.result].shape);
      launch_.blocks = static_cast<int>(std::min(ceil_div(cells, kThreads), kMostBlocksPerCase));
    }
    if (residents_.bytes > 0) text_.line(concat("prepare_shared_memory<", residents_.barriers, ">(block);"));
    std::vector<std::string> names(length());
    for (int time = 0; time < length(); ++time) names[time] = declare_stage(time);
    std::vector<std::string> carrying;
    for (int time = 0; time < length(); ++time) {
      if (residents_.find(Ring{}, time) != nullptr)
        carrying.push_back(concat("carry_weights<", names[time], ">(block);"));
    }
    text_.porters(carrying, kPorterRegisters);
    for (int time = 0, since = 0; time < length(); ++time) {
      if (time == residents_.early_stages) {
        if (time > 0) text_.stamp(1 + time);
        text_.wait_for_previous_kernel();
      }
      if (wait_for_fetches(time, 0) || (time > 0 && needs_barrier(since, time))) {
        text_.line("sync_block();");
        since = time;
      }
      start_copies(time, names);
      if (time != residents_.early_stages) text_.stamp(1 + time);
      text_.line(concat("cudaconv::kernels::", stage(time).head.function,
                        tiling(time).team > 1 ? "_in_teams<" : "<", names[time], ">(block);"));
    }
    text_.stamp(1 + length());
    launch_.source =
        text_.finish(length() > 1 ? "chain" : stage(0).head.function, launch_.layers, launch_.blocks);
  }

  void write_across() {
    text_.wait_for_previous_kernel();
    text_.line(concat(stage(0).head.function, "<", declare_stage(0), ">(block);"));
    launch_.blocks = tiling(0).blocks;
    launch_.shared_bytes = tiling(0).shared_bytes;
    launch_.source =
        text_.finish(stage(0).direction == Direction::forward ? "forward" : "backward", launch_.layers);
  }

  void write_alone() {
    const Stage& own = stage(0);
    const std::string name = declare_stage(0);
    if (own.kind == Kind::tiled) {
      prepare_rings(kernels::kPorters);
      if (target_.teams) text_.porters({concat("carry_tiles<", name, ">(block);")}, kTiledPorterRegisters);
    }
    text_.wait_for_previous_kernel();
    if (own.kind == Kind::sweep) {
      text_.line(concat("const auto sweep = begin_sweep<", name, ">(block);"));
      text_.line(concat("cudaconv::kernels::", own.head.function, "<", name, ">(sweep);"));
      text_.line(concat("end_sweep<", name, ">(sweep);"));
    } else {
      text_.line(concat(own.head.function, "<", name, ">(block);"));
    }
    launch_.without_cases = own.without_cases;
    launch_.blocks = tiling(0).blocks;
    launch_.shared_bytes = tiling(0).shared_bytes;
    launch_.source =
        text_.finish(own.direction == Direction::backward ? "backward" : own.head.function, launch_.layers);
  }

  void prepare_rings(int fillers) {
    text_.line(concat("prepare_shared_memory<", target_.teams ? kernels::kDeepestRing : 0, ", ", fillers,
                      ">(block);"));
  }

  void write_jobs() {
    const bool tiled = stage(0).kind == Kind::tiled_job;
    for (int time = 0; time < length(); ++time)
      launch_.shared_bytes = std::max(launch_.shared_bytes, tiling(time).shared_bytes);
    if (launch_.shared_bytes > 0) prepare_rings(tiled ? kernels::kPorters : 1);
    std::vector<std::string> names(length());
    std::vector<std::string> carrying;
    for (int time = 0, first = 0; time < length(); first += tiling(time++).blocks) {
      names[time] = declare_stage(time);
      if (!target_.teams || (!tiled && stage(time).kind != Kind::spatial_job)) continue;
      carrying.push_back(concat("if (inside(block.item - ", first, ", ", tiling(time).blocks,
                                tiled ? ")) carry_runs<" : ")) carry_bands<", names[time],
                                ">(block, block.item - ", first, ");"));
    }
    text_.porters(carrying, tiled ? kTiledPorterRegisters : kPorterRegisters);
    text_.wait_for_previous_kernel();
    for (int time = 0; time < length(); ++time) {
      text_.job(stage(time).head.function, names[time], tiling(time).blocks, true);
      launch_.stages[time] += concat(" on ", tiling(time).blocks, " blocks");
    }
    launch_.blocks = text_.job_blocks();
    launch_.source = text_.finish("gradients", launch_.layers);
  }

  void write_blas() {
    const Stage& own = stage(0);
    const Read result{.value = own.head.result, .layout = Layout::rows};
    const bool of_weights = own.direction == Direction::weights;
    const bool backward = own.direction == Direction::backward;
    const Tile input(program_, backward ? result : own.head.reads[0], target_);
    const Tile output(program_, own.direction == Direction::forward ? result : own.head.reads.back(),
                      target_);
    launch_.blas = {.backward = backward,
                    .of_weights = of_weights,
                    .inputs = own.geometry.in.size(),
                    .outputs = own.geometry.out.size(),
                    .input_offset = in_arena(placement_.tiles.at(input)),
                    .input_stride = Strides(program_, input, target_).of_case / 4,
                    .output_offset = in_arena(placement_.tiles.at(output)),
                    .output_stride = Strides(program_, output, target_).of_case / 4,
                    .weights_offset = of_weights ? in_arena(placement_.sums.at({group_.stages[0], 0}))
                                                 : own.head.arrays[0].offset};
    launch_.source.name = "cuBLAS";
  }

  const Program& program_;
  const Placement& placement_;
  const Group& group_;
  const Residents& residents_;
  const WeightJobs& weights_;
  const Target& target_;
  KernelText text_;
  Launch launch_;
  std::vector<const Resident*> fetches_;  // in the order of their starts
  std::set<const Buffer*> counted_;
};

}  // namespace

Launch write_launch(const Program& program, const Placement& placement, const Group& group,
                    const WeightJobs& weights) {
  return Writer(program, placement, group, weights).write();
}

}  // namespace cudaconv::cuda
