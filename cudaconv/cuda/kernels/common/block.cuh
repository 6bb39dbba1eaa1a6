// A thread's view of its block: whom it shares a stage's work with, and which case they work on.
//
// A stage is a function `stage<S>(block)`. S is a struct of constants and tile types, written by the planner.
#pragma once

#include "cudaconv/cuda/kernels/common/arguments.cuh"
#include "cudaconv/cuda/kernels/common/ptx.cuh"

#define CUDACONV_INLINE __device__ __forceinline__

namespace cudaconv::kernels {

CUDACONV_INLINE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
CUDACONV_INLINE constexpr int floor_div(int a, int b) { return a >= 0 ? a / b : -ceil_div(-a, b); }
CUDACONV_INLINE constexpr int least(int a, int b) { return a < b ? a : b; }
CUDACONV_INLINE constexpr int most(int a, int b) { return a > b ? a : b; }
CUDACONV_INLINE constexpr int clamped(int i, int count) { return least(most(i, 0), count - 1); }
CUDACONV_INLINE constexpr bool inside(int i, int count) {
  return static_cast<unsigned>(i) < static_cast<unsigned>(count);
}

// For indices known not to be negative, where the unsigned forms take fewer instructions.
CUDACONV_INLINE constexpr int over(int i, int n) {
  return static_cast<int>(static_cast<unsigned>(i) / static_cast<unsigned>(n));
}
CUDACONV_INLINE constexpr int modulo(int i, int n) {
  return static_cast<int>(static_cast<unsigned>(i) % static_cast<unsigned>(n));
}

template <bool First, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};

template <class... Items>
struct Each {
  template <class F>
  CUDACONV_INLINE static void visit([[maybe_unused]] F function) {
    (function(Items{}), ...);
  }
};

CUDACONV_INLINE int lane_index() { return modulo(thread_index(), 32); }
CUDACONV_INLINE int warp_index() { return over(thread_index(), 32); }

CUDACONV_INLINE bool is_producer() { return thread_index() >= kThreads; }
// With this many a loop is seen to run once, or a fixed number of times.
CUDACONV_INLINE void assume_no_producer() { assume(inside(thread_index(), kThreads)); }
// Producer warps take no part.
CUDACONV_INLINE void sync_block() { sync_first_threads<kThreads>(); }

CUDACONV_INLINE float sum_over_warp(float value) {
#pragma unroll
  for (int mask = 16; mask > 0; mask /= 2) value += from_lane_xor(value, mask);
  return value;
}

CUDACONV_INLINE float max_over_warp(float value) {
#pragma unroll
  for (int mask = 16; mask > 0; mask /= 2) value = larger(value, from_lane_xor(value, mask));
  return value;
}

// Along one axis, tap t of output o reads input start + o * stride + t * dilation.
template <int Size, int Stride, int Start, int Dilation>
struct Axis {
  static constexpr int size = Size;
  static constexpr int stride = Stride;
  static constexpr int start = Start;
  static constexpr int dilation = Dilation;

  CUDACONV_INLINE static int input(int output, int tap) { return output * Stride + Start + tap * Dilation; }

  // The output that reads `input` at `tap`, or a negative number.
  CUDACONV_INLINE static int output(int input, int tap) {
    const int scaled = input - Start - tap * Dilation;
    if constexpr (Stride == 1) return scaled;
    return scaled >= 0 && modulo(scaled, Stride) == 0 ? over(scaled, Stride) : -1;
  }
};

// `Blocks` blocks share a case; a chain of stages has one.
template <int Blocks, int Minibatch>
struct Block {
  static constexpr int minibatch = Minibatch;
  static constexpr int threads = kThreads;
  static constexpr int warps = kThreads / 32;
  static constexpr int workers = kThreads * Blocks;
  static constexpr bool grid_stride = false;  // see totals.cuh

  const Arguments& arguments;
  char* const* slots;
  int item;  // the case's place in the rank's share, or in a kernel that spans cases the block's number
  // Copies, so that whatever a kernel needs of these is asked for at once.
  PassState pass;
  const void* first_sources[2];

  CUDACONV_INLINE Block(const Arguments& given, char* const* given_slots, bool in_pieces = false)
      : arguments(given),
        slots(given_slots),
        item(block_x() + (in_pieces ? given.first_block : 0)),
        pass(*given.pass),
        first_sources{given.sources[0], given.sources[1]} {}

  CUDACONV_INLINE const void* source(int slot) const {
    return slot < 2 ? first_sources[slot] : arguments.sources[slot];
  }

  // Minibatches of the batch.
  CUDACONV_INLINE long long earlier() const { return pass.first_minibatch + arguments.minibatch; }
  CUDACONV_INLINE unsigned long long step() const { return pass.first_step + earlier(); }

  // A case's place in the whole minibatch, by which its random draws are keyed.
  CUDACONV_INLINE int draw_item(int own) const { return arguments.first_item + own; }
  // Its place in the batch, and among this rank's cases of the batch.
  CUDACONV_INLINE long long place(int own) const { return earlier() * arguments.whole + draw_item(own); }
  CUDACONV_INLINE long long row(int own) const { return earlier() * arguments.share + own; }

  CUDACONV_INLINE static int worker() { return thread_index() + (Blocks > 1 ? block_y() * kThreads : 0); }

  // Where several blocks stamp, the last to do so counts.
  CUDACONV_INLINE void stamp(int index, int stamping_item = 0) const {
    if (arguments.stamps != nullptr && item == stamping_item && worker() == 0)
      arguments.stamps[index] = nanoseconds();
  }
};

// Where the blocks and the slots of one problem of a grouped kernel start.
template <int FirstBlock, int FirstSlot>
struct At {
  static constexpr int block = FirstBlock;
  static constexpr int slot = FirstSlot;
};

template <class B>
struct OwnProblem {
  bool is_found;
  int number;  // of the block, within its problem
  B block;     // with that problem's slots
};

// Among like problems of `Blocks` blocks each, which so share their code.
template <int Blocks, class First, class... Later, class B>
CUDACONV_INLINE OwnProblem<B> find_problem(const B& block) {
  int first = First::block;
  int slot = First::slot;
  ((first = block.item >= Later::block ? Later::block : first), ...);
  ((slot = block.item >= Later::block ? Later::slot : slot), ...);
  OwnProblem<B> own{inside(block.item - first, Blocks), block.item - first, block};
  own.block.slots += slot;
  return own;
}

}  // namespace cudaconv::kernels
