#include "cudaconv/cpu/plan.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <utility>

#include "cudaconv/passes/arena.h"
#include "nvmatrix/error.h"
#include "nvmatrix/text.h"

namespace cudaconv::cpu {
namespace {

using nvmatrix::concat;

// A piece should about fit a core's second-level cache, yet have cases enough to fill a tile at a corner of
// the image, where no two pixels are clipped alike.
constexpr Index kPieceFloats = Index{384} << 10U;
constexpr Index kSmallestPiece = 2;
constexpr Index kLargestPiece = 32;
constexpr double kMostFloats = 0x1p58;

std::vector<Phase> find_phases(const std::vector<Work>& works) {
  const auto is_on_params = [](const Work& work) {
    return work.tasks > 0 && work.reads.empty() && !work.alone;
  };
  std::vector<Phase> phases;
  for (std::size_t i = 0; i < works.size(); ++i) {
    const bool joins = i > 0 && ((works[i].tasks == 0 && works[i - 1].tasks == 0) ||
                                 (is_on_params(works[i]) && is_on_params(works[i - 1])));
    if (!joins) phases.push_back({i, i, 0});
    ++phases.back().end;
    phases.back().tasks += works[i].tasks;
  }
  return phases;
}

// Tensors that overwrite each other in turn share the memory of the first, their owner.
struct Lives {
  std::vector<TensorId> owners;
  Arena<TensorId> all;  // for one case, in floats

  explicit Lives(const Program& program) {
    Arena<TensorId> tensors;
    for (int time = 0; std::cmp_less(time, program.works.size()); ++time) {
      const Work& work = program.works[time];
      for (const TensorId tensor : work.reads) tensors.use(tensor, program.strides[tensor], time, time);
      if (work.writes != kNoTensor) tensors.use(work.writes, program.strides[work.writes], time, time);
    }
    for (const auto& [tensor, life] : tensors.buffers) {
      const Work& work = program.works[life.first];
      const bool overwrites = work.in_place && tensors.buffers.at(work.reads[0]).last == life.first &&
                              std::ranges::count(work.reads, work.reads[0]) == 1;
      owners.push_back(overwrites ? owners[work.reads[0]] : tensor);
      all.use(owners.back(), life.size, life.first, life.last);
    }
  }
};

// The most floats of one case that a phase of pieces has in use together.
Index busiest_moment(const Program& program, const std::vector<TensorId>& owners) {
  Index most = 1;
  for (const Work& work : program.works) {
    if (work.tasks > 0) continue;
    Index floats = work.writes == kNoTensor ? 0 : program.strides[work.writes];
    for (const TensorId tensor : work.reads) {
      const bool is_output = work.writes != kNoTensor && owners[tensor] == owners[work.writes];
      if (!is_output) floats += program.strides[tensor];
    }
    most = std::max(most, floats);
  }
  return most;
}

}  // namespace

Plan::Plan(const Graph& graph, const Goal& goal, int minibatch, int threads, bool with_ranks)
    : program(lower(graph, goal, minibatch, threads, with_ranks)),
      phases(find_phases(program.works)),
      minibatch(minibatch),
      threads(threads) {
  const Lives lives(program);
  Arena<TensorId> whole;
  Arena<TensorId> scratch;
  for (const auto& [tensor, life] : lives.all.buffers) {
    const auto first =
        std::ranges::upper_bound(phases, static_cast<std::size_t>(life.first), {}, &Phase::end);
    const auto last = std::ranges::upper_bound(phases, static_cast<std::size_t>(life.last), {}, &Phase::end);
    if (first == last && first->tasks == 0) {
      scratch.buffers[tensor] = life;
    } else {
      // Lanes do not keep step within a phase, so a buffer of the whole minibatch is taken for whole phases.
      whole.use(tensor, life.size, static_cast<int>(first->first), static_cast<int>(last->end) - 1);
    }
  }
  const Index shared_floats = whole.pack(0, kSlack);
  const Index piece_floats = scratch.pack(0, kSlack);

  const Index fitting = kPieceFloats / busiest_moment(program, lives.owners);
  piece =
      static_cast<Index>(std::bit_floor<std::uint64_t>(std::clamp(fitting, kSmallestPiece, kLargestPiece)));
  piece = std::min(piece, ceil_div<Index>(minibatch, threads));
  Index workspace = 0;
  for (const Work& work : program.works) workspace = std::max(workspace, work.workspace);
  if (static_cast<double>(shared_floats + piece_floats + workspace) * 2 * minibatch > kMostFloats) {
    throw nvmatrix::OutOfMemory("the net needs more memory than can be addressed");
  }

  scratch_offset = program.param_floats + shared_floats * minibatch;
  scratch_floats = piece_floats * piece;
  workspace_offset = scratch_offset + std::min(threads, minibatch) * scratch_floats;
  workspace_floats = round_up(workspace, kSlack) + kSlack;
  for (const TensorId owner : lives.owners) {
    places.push_back(scratch.buffers.contains(owner)
                         ? Place{true, scratch.buffers[owner].offset * piece}
                         : Place{false, program.param_floats + whole.buffers[owner].offset * minibatch});
  }
}

std::string Plan::describe() const {
  std::string text = concat("arena of ", ceil_div(static_cast<Index>(arena_bytes()), 1024), " KiB\n");
  for (const Phase& phase : phases) {
    text += phase.tasks == 0 ? concat("in pieces of up to ", piece, " cases:\n")
                             : concat("in ", phase.tasks, " tasks:\n");
    for (std::size_t i = phase.first; i < phase.end; ++i) {
      const Work& work = program.works[i];
      for (const std::string& layer : work.layers)
        text += concat(&layer == work.layers.data() ? "  " : ", ", layer);
      text += concat(": ", work.name, "\n");
    }
  }
  return text;
}

}  // namespace cudaconv::cpu
