#include "cudaconv/cuda/codegen/launches.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "cudaconv/cuda/codegen/kernel_text.h"
#include "cudaconv/cuda/codegen/members.h"
#include "cudaconv/cuda/codegen/stage_structs.h"
#include "cudaconv/cuda/kernels/common/arguments.cuh"
#include "cudaconv/cuda/model/estimates.h"
#include "nvmatrix/text.h"

namespace cudaconv::cuda {
namespace {

using nvmatrix::concat;

constexpr std::int64_t kMostBlocksPerCase = 1024;
constexpr int kProducerRegisters = 24;
constexpr int kTiledProducerRegisters = 40;

std::string title(const Stage& stage) {
  std::string text = concat(joined(stage.layers), ": ", stage.function());
  if (stage.direction == Direction::backward) text += " backward";
  for (const EpilogueOp& op : stage.epilogue) text += concat(" + ", name_in(op.function));
  return text;
}

Effort effort_of(const Stage& stage) {
  if (stage.kind == Kind::weight_gradient_tiled) return Effort::tiled_gradient;
  if (stage.kind == Kind::convolve_tiled || stage.kind == Kind::convolve_planes) return Effort::tiled;
  return stage.flops > 0 ? Effort::product : Effort::slight;
}

bool overlap(const Buffer& a, const Buffer& b) {
  return a.offset < b.offset + b.size && b.offset < a.offset + a.size;
}

class Writer {
 public:
  Writer(const Program& program, const Placement& placement, const Group& group, const Target& target)
      : program_(program),
        placement_(placement),
        group_(group),
        shared_(group.shared),
        target_(target),
        text_(target),
        structs_(program, placement, group, text_) {}

  Launch write() {
    for (int time = 0; time < length(); ++time) describe(stage(time), tiling(time));
    if (const auto* sum = std::get_if<calls::SumOverRanks>(&stage(0).head.function))
      return rank_sum_launch({sum->values, sum->floats}, launch_.layers);
    switch (scope_of(stage(0).kind)) {
      case Scope::of_case:
        write_chain();
        break;
      case Scope::minibatch:
        stage(0).kind == Kind::cublas ? write_blas() : write_alone();
        break;
      case Scope::grouped:
        write_grouped();
    }
    // A kernel that starts early must not put two of its blocks on one multiprocessor and leave others idle.
    const std::int64_t blocks = std::int64_t{launch_.blocks} * (launch_.by_case ? target_.minibatch : 1);
    if (target_.hopper && blocks <= target_.multiprocessors && stage(0).kind != Kind::per_channel) {
      launch_.shared_bytes = std::max(launch_.shared_bytes, target_.shared_bytes / 2 + 1024);
    }
    launch_.bytes += structs_.bytes();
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
    launch_.stages.push_back(title(stage) + (tiling.product_warps > 1 ? " (wgmma)" : "") + tiling.note);
    launch_.seconds += seconds_at_most(stage, target_);
    if (target_.has_watchdog) launch_.pieces = 1 + static_cast<int>(launch_.seconds / kMostLaunchSeconds);
    launch_.flops += stage.flops * target_.minibatch;
    if (stage.flops > 0 && stage.direction != Direction::weights) {
      launch_.bytes += static_cast<double>(stage.geometry.weights()) *
                       bytes_of(target_.tensor_cores() ? target_.precision : Element::fp32);
    }
  }

  void start_fetch(const SharedBuffer& buffer) {
    const bool reuses_memory = std::ranges::any_of(shared_.all, [&](const SharedBuffer& gone) {
      return gone.last < buffer.first && overlap(gone, buffer);
    });
    const auto* tile = std::get_if<Tile>(&buffer.content);
    const auto* array = std::get_if<ArrayId>(&buffer.content);
    Members members(text_);
    members.add("bytes", buffer.size).add("bulk", buffer.barriers > 0).add("reuses_memory", reuses_memory);
    members.add("barrier", buffer.first_barrier).add("to", Array{Memory::shared, buffer.offset});
    members.add("from", tile != nullptr ? structs_.in_arena(*tile) : Array{array->first, array->second});
    members.add("case_stride", tile != nullptr ? buffer.size : 0);
    text_.line(concat("start_fetch<", members.declare(), ">(block);"));
    fetches_.push_back(&buffer);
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
    bool needed =
        stage(time - 1).coefficients || std::ranges::any_of(stage(time).reads(), is_recent, &Read::value);
    for (const SharedBuffer& born : shared_.all) {
      if (born.first != time) continue;
      const auto* tile = std::get_if<Tile>(&born.content);
      needed |= born.fetched && tile != nullptr && is_recent(tile->value);
      needed |= std::ranges::any_of(shared_.all, [&](const SharedBuffer& gone) {
        return since <= gone.last && gone.last < time && overlap(gone, born);
      });
    }
    return needed;
  }

  // Whether this stage and the next read inputs, and nothing has to come between them.
  [[nodiscard]] bool reads_with_next(int since, int time) const {
    const int next = time + 1;
    return next < length() && is_any_of<calls::ReadInput>(stage(time).head.function) &&
           is_any_of<calls::ReadInput>(stage(next).head.function) && next != shared_.early_stages &&
           !needs_barrier(since, next) &&
           std::ranges::none_of(
               shared_.all,
               [&](const SharedBuffer& buffer) { return buffer.fetched && buffer.first_use == next; });
  }

  // Whether it may be filled while the kernel before still runs, since that writes nothing of it.
  [[nodiscard]] bool starts_early(const SharedBuffer& buffer) const {
    if (!target_.hopper || buffer.first > 0 || &group_ == placement_.groups.data()) return false;
    const auto* tile = std::get_if<Tile>(&buffer.content);
    const auto* array = std::get_if<ArrayId>(&buffer.content);
    return std::ranges::none_of((&group_ - 1)->stages, [&](int id) {
      if (tile != nullptr) return program_.values[tile->value].producer == id;
      const auto* norm = std::get_if<calls::BatchStatistics>(&program_.stages[id].head.function);
      return norm != nullptr && array != nullptr &&
             *array == ArrayId{norm->coefficients.memory, norm->coefficients.offset};
    });
  }

  // `names` are the stages' structs.
  void start_copies(int time, const std::vector<std::string>& names, bool early) {
    std::vector<const SharedBuffer*> starting;
    for (const SharedBuffer& buffer : shared_.all) {
      if (buffer.first == time && starts_early(buffer) == early) starting.push_back(&buffer);
    }
    std::ranges::stable_sort(starting, {}, &SharedBuffer::first_use);
    for (const SharedBuffer* buffer : starting) {
      if (buffer->fetched) start_fetch(*buffer);
      if (buffer->content == Content{Ring{}})
        text_.line(concat("open_ring<", names[buffer->last], ">(block);"));
    }
  }

  void write_chain() {
    launch_.by_case = true;
    launch_.shared_bytes = shared_.bytes;
    launch_.early_stages = shared_.early_stages;
    if (stage(0).blocks > 0) {
      launch_.blocks = stage(0).blocks;
    } else if (length() == 1 && shared_.all.empty() &&
               (stage(0).kind == Kind::vectors || stage(0).kind == Kind::convolve_plainly)) {
      const std::int64_t vectors = vectors_of(program_.values[stage(0).head.result].shape);
      launch_.blocks = static_cast<int>(std::min(ceil_div(vectors, kThreads), kMostBlocksPerCase));
    }
    if (shared_.bytes > 0) text_.line(concat("prepare_shared_memory<", shared_.barriers, ">(block);"));
    std::vector<std::string> names(length());
    for (int time = 0; time < length(); ++time) names[time] = structs_.declare(time);
    std::vector<std::string> producing;
    for (int time = 0; time < length(); ++time) {
      if (shared_.find(Ring{}, time) != nullptr)
        producing.push_back(concat("produce_weights<", names[time], ">(block);"));
    }
    text_.producers(producing, kProducerRegisters);
    start_copies(0, names, true);
    bool is_put_off = false;
    for (int time = 0, since = 0; time < length(); ++time) {
      text_.line("assume_no_producer();");
      if (time == shared_.early_stages) {
        if (time > 0) text_.stamp(1 + time);
        text_.wait_for_previous_kernel();
      }
      if (time > 0 && (wait_for_fetches(time, 0) || needs_barrier(since, time))) {
        text_.line("sync_block();");
        since = time;
      }
      const std::size_t started = time > 0 ? fetches_.size() : 0;
      start_copies(time, names, false);
      const bool banded = stage(time).kind == Kind::convolve && stage(time).blocks > 0;
      if (banded) text_.line(concat("fetch_band<", names[time], ">(block);"));
      if (wait_for_fetches(time, started) || banded) text_.line("sync_block();");
      if (time != shared_.early_stages) text_.stamp(1 + time);

      if (std::exchange(is_put_off, false)) {
        text_.line(concat("read_inputs<", names[time - 1], ", ", names[time], ">(block);"));
      } else if (reads_with_next(since, time)) {
        is_put_off = true;
      } else {
        text_.line(concat("cudaconv::kernels::", stage(time).function(),
                          tiling(time).product_warps > 1 ? "_in_warpgroups<" : "<", names[time],
                          ">(block);"));
      }
      text_.end_stage(effort_of(stage(time)));
    }
    text_.stamp(1 + length());
    text_.finish(length() > 1 ? "chain" : stage(0).function(), launch_);
  }

  void write_alone() {
    const Stage& own = stage(0);
    const std::string name = structs_.declare(0);
    if (own.kind == Kind::convolve_tiled) {
      prepare_rings(kernels::kProducerWarps -
                    (std::get<TiledShape>(tiling(0).shape).operands.staged_depth > 0 ? 1 : 0));
      if (target_.warpgroups)
        text_.producers({concat("produce_tiles<", name, ">(block);")}, kTiledProducerRegisters);
    }
    if (own.kind != Kind::multiply_across) text_.wait_for_previous_kernel();
    if (own.kind == Kind::multiply_across) {
      text_.line(concat("multiply_across<", name, ">(block, [&] {"));
      text_.wait_for_previous_kernel();
      text_.line("});");
    } else if (own.kind == Kind::grid_stride) {
      text_.line(concat("const auto strider = begin_grid_stride<", name, ">(block);"));
      text_.line(concat("cudaconv::kernels::", own.function(), "<", name, ">(strider);"));
      text_.line(concat("end_grid_stride<", name, ">(strider);"));
    } else {
      text_.line(concat(own.function(), "<", name, ">(block);"));
    }
    text_.end_stage(effort_of(own));

    launch_.without_cases = own.without_cases;
    launch_.blocks = tiling(0).blocks;
    launch_.shared_bytes = tiling(0).shared_bytes;
    text_.finish(own.direction == Direction::backward ? "backward" : own.function(), launch_,
                 tiling(0).residents);
  }

  void prepare_rings(int fillers) {
    text_.line(concat("prepare_shared_memory<", target_.warpgroups ? kernels::kDeepestRing : 0, ", ", fillers,
                      ">(block);"));
  }

  void write_grouped() {
    const bool tiled = stage(0).kind == Kind::weight_gradient_tiled;
    for (int time = 0; time < length(); ++time)
      launch_.shared_bytes = std::max(launch_.shared_bytes, tiling(time).shared_bytes);
    if (launch_.shared_bytes > 0) prepare_rings(tiled ? kernels::kProducerWarps : 1);
    for (int time = 0; time < length(); ++time) {
      const bool produced = target_.warpgroups && (tiled || stage(time).kind == Kind::weight_gradient);
      const std::string producer = tiled ? "produce_runs" : "produce_bands";
      text_.add_problem({std::string(stage(time).function()), produced ? producer : "", tiling(time).blocks,
                         effort_of(stage(time))},
                        [&] { return structs_.declare(time); });
      launch_.stages[time] += concat(" on ", tiling(time).blocks, " blocks");
    }
    text_.producers(text_.producers_of_problems(), tiled ? kTiledProducerRegisters : kProducerRegisters);
    text_.wait_for_previous_kernel();
    text_.solve_problems(true);
    launch_.blocks = text_.problem_blocks();
    text_.finish("gradients", launch_);
  }

  void write_blas() {
    const Stage& own = stage(0);
    const Read result{.value = own.head.result, .layout = Layout::rows};
    const Tile input(program_, own.direction == Direction::backward ? result : own.input());
    const Tile output(program_, own.direction == Direction::forward ? result : own.reads().back());
    launch_.blas = {
        own.direction,
        own.geometry.in.size(),
        own.geometry.out.size(),
        structs_.in_arena(input),
        Strides(program_, input).of_case / 4,
        structs_.in_arena(output),
        Strides(program_, output).of_case / 4,
        own.direction == Direction::weights ? structs_.in_arena(SumsId{group_.stages[0], 0}) : own.weights()};
    launch_.name = "cuBLAS";
  }

  const Program& program_;
  const Placement& placement_;
  const Group& group_;
  const SharedLayout& shared_;

  const Target& target_;
  KernelText text_;
  StageStructs structs_;
  Launch launch_;
  std::vector<const SharedBuffer*> fetches_;  // in the order of their starts
};

}  // namespace

Launch write_launch(const Program& program, const Placement& placement, const Group& group,
                    const Target& target) {
  return Writer(program, placement, group, target).write();
}

Launch write_launch(const UpdateKernel& kernel, const Target& target) {
  Launch launch{.without_cases = kernel.without_cases,
                .shared_bytes = kernel.shared_bytes,
                .layers = kernel.layers,
                .flops = kernel.flops,
                .bytes = kernel.bytes};
  KernelText text(target);
  const bool waits_late = std::holds_alternative<calls::Update>(kernel.problems.front().call);
  if (kernel.lets_next_start) text.line("let_next_kernel_start();");
  if (!waits_late) text.wait_for_previous_kernel();
  for (const auto& [call, blocks, waits] : kernel.problems) {
    text.add_problem({snake_case(name_in(call)), "", blocks, Effort::slight,
                      waits_late ? std::optional(waits) : std::nullopt},
                     [&, &fields = call] { return Members(text).fields(fields).declare(); });
  }
  text.solve_problems(false);
  launch.blocks = text.problem_blocks();
  text.finish(kernel.kind, launch);
  return launch;
}

Launch rank_sum_launch(RankSum sum, std::vector<std::string> layers) {
  const std::size_t bytes = sum.floats * sizeof(float);
  const std::string title =
      concat(joined(layers), ": sum ", bytes, " bytes over the ranks", sum.overlapped ? ", overlapped" : "");
  return {.sum = sum,
          .without_cases = true,
          .name = "NCCL",
          .layers = std::move(layers),
          .stages = {title},
          .bytes = static_cast<double>(bytes)};
}

}  // namespace cudaconv::cuda
