#include "cudaconv/cpu/plan.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <functional>
#include <utility>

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

// The memory of a tensor and of those that overwrite it in turn. Times are inclusive.
struct Buffer {
  Index stride = 0;
  std::size_t first = 0;
  std::size_t last = 0;
  bool in_scratch = false;
  Index offset = 0;  // for one case
};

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

// Returns each tensor's buffer.
std::vector<std::size_t> assign_buffers(const Program& program, std::vector<Buffer>& buffers) {
  std::vector<std::size_t> last_use(program.strides.size());
  for (std::size_t time = 0; time < program.works.size(); ++time) {
    const Work& work = program.works[time];
    for (const TensorId tensor : work.reads) last_use[tensor] = time;
    if (work.writes != kNoTensor) last_use[work.writes] = time;
  }
  std::vector<std::size_t> buffer_of(program.strides.size());
  for (std::size_t time = 0; time < program.works.size(); ++time) {
    const Work& work = program.works[time];
    if (work.writes == kNoTensor) continue;
    if (work.in_place && last_use[work.reads[0]] == time &&
        std::ranges::count(work.reads, work.reads[0]) == 1) {
      buffer_of[work.writes] = buffer_of[work.reads[0]];
    } else {
      buffer_of[work.writes] = buffers.size();
      buffers.push_back({program.strides[work.writes], time});
    }
    buffers[buffer_of[work.writes]].last = last_use[work.writes];
  }
  return buffer_of;
}

// Lanes do not keep step within a phase, so a buffer of the whole minibatch is taken for whole phases.
void choose_homes(const std::vector<Phase>& phases, std::vector<Buffer>& buffers) {
  const auto phase_at = [&](std::size_t time) {
    return std::ranges::upper_bound(phases, time, {}, &Phase::end);
  };
  for (Buffer& buffer : buffers) {
    const auto first = phase_at(buffer.first);
    const auto last = phase_at(buffer.last);
    buffer.in_scratch = first == last && first->tasks == 0;
    if (buffer.in_scratch) continue;
    buffer.first = first->first;
    buffer.last = last->end - 1;
  }
}

// Largest first, each at the lowest offset that is free while it lives. Returns the floats for one case.
Index lay_out(std::vector<Buffer>& buffers, bool in_scratch) {
  std::vector<Buffer*> waiting;
  for (Buffer& buffer : buffers) {
    if (buffer.in_scratch == in_scratch) waiting.push_back(&buffer);
  }
  std::ranges::stable_sort(waiting, std::greater(), &Buffer::stride);
  std::vector<const Buffer*> placed;  // by offset
  Index total = 0;
  for (Buffer* buffer : waiting) {
    for (const Buffer* other : placed) {
      if (other->last < buffer->first || other->first > buffer->last) continue;
      if (other->offset >= buffer->offset + buffer->stride) break;
      buffer->offset = std::max(buffer->offset, other->offset + other->stride);
    }
    placed.insert(std::ranges::upper_bound(placed, buffer->offset, {}, &Buffer::offset), buffer);
    total = std::max(total, buffer->offset + buffer->stride);
  }
  return total;
}

// The most floats of one case that a phase of pieces has in use together.
Index busiest_moment(const Program& program, const std::vector<Buffer>& buffers,
                     const std::vector<std::size_t>& buffer_of) {
  Index most = 1;
  for (const Work& work : program.works) {
    if (work.tasks > 0) continue;
    Index floats = work.writes == kNoTensor ? 0 : program.strides[work.writes];
    for (const TensorId tensor : work.reads) {
      const bool is_output = work.writes != kNoTensor && buffer_of[tensor] == buffer_of[work.writes];
      if (!is_output) floats += buffers[buffer_of[tensor]].stride;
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
  std::vector<Buffer> buffers;
  const std::vector<std::size_t> buffer_of = assign_buffers(program, buffers);
  choose_homes(phases, buffers);
  const Index shared_floats = lay_out(buffers, false);
  const Index piece_floats = lay_out(buffers, true);

  const Index fitting = kPieceFloats / busiest_moment(program, buffers, buffer_of);
  piece =
      static_cast<Index>(std::bit_floor<std::uint64_t>(std::clamp(fitting, kSmallestPiece, kLargestPiece)));
  piece = std::min(piece, divide_up(minibatch, threads));
  Index workspace = 0;
  for (const Work& work : program.works) workspace = std::max(workspace, work.workspace);
  if (static_cast<double>(shared_floats + piece_floats + workspace) * 2 * minibatch > kMostFloats) {
    throw nvmatrix::OutOfMemory("the net needs more memory than can be addressed");
  }

  scratch_offset = program.param_floats + shared_floats * minibatch;
  workspace_offset = piece_floats * piece;
  scratch_floats = workspace_offset + round_up(workspace, kSlack);
  for (const std::size_t number : buffer_of) {
    const Buffer& buffer = buffers[number];
    places.push_back({buffer.in_scratch, buffer.in_scratch
                                             ? buffer.offset * piece
                                             : program.param_floats + buffer.offset * minibatch});
  }
}

std::string Plan::describe() const {
  std::string text = concat("arena of ", divide_up(static_cast<Index>(arena_bytes()), 1024), " KiB\n");
  for (const Phase& phase : phases) {
    text += phase.tasks == 0 ? concat("in pieces of up to ", piece, " cases:\n")
                             : concat("in ", phase.tasks, " tasks:\n");
    for (std::size_t i = phase.first; i < phase.end; ++i) {
      text += concat("  ", program.works[i].layer, ": ", program.works[i].name, "\n");
    }
  }
  return text;
}

}  // namespace cudaconv::cpu
