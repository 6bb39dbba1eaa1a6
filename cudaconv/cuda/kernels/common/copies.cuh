// Copies to shared memory that all of a block's threads share, a vector each at a time. They serve where
// there are no bulk copies. Turing has no cp.async either, so there a vector waits in registers on its way.
#pragma once

#include "cudaconv/cuda/kernels/common/block.cuh"

namespace cudaconv::kernels {

// What does not exist is not read, and may leave anything at `to`.
struct Copied {
  int to;
  const char* from;
  bool exists = true;
};

template <int Count, int Length>
struct Runs {
  static constexpr int rounds = ceil_div(Count * Length, kThreads);

  // Calls copy(first + round, locate(run, vector)) for this thread's vector of each round.
  template <class Locate, class Copy>
  CUDACONV_INLINE static void visit(int first, Locate locate, Copy copy) {
    const int thread = modulo(afresh(thread_index()), kThreads);
#pragma unroll
    for (int round = 0; round < rounds; ++round) {
      const int number = round * kThreads + thread;
      if (number < Count * Length) copy(first + round, locate(over(number, Length), modulo(number, Length)));
    }
  }
};

CUDACONV_INLINE Words<4> load_vector(const char* from) { return *reinterpret_cast<const Words<4>*>(from); }
CUDACONV_INLINE void store_vector(int to, const Words<4>& vector) {
  *reinterpret_cast<Words<4>*>(shared_memory() + to) = vector;
}

// Starts copying locate(number) for each number below `Count`, as one group for wait_for_copies.
template <int Count, class Locate>
CUDACONV_INLINE void start_copies(Locate locate) {
  constexpr int rounds = ceil_div(Count, kThreads);
  if constexpr (kHasAsyncCopies) {
    // A loop would wait for each copy to have read its address, before it could work out the next.
    constexpr int together = least(rounds, 8);
#pragma unroll(together)
    for (int round = 0; round < Count / kThreads; ++round) {
      const Copied own = locate(round * kThreads + thread_index());
      copy_async(own.to, own.from);
    }
    if (const int last = Count / kThreads * kThreads + thread_index(); Count % kThreads > 0 && last < Count)
      copy_async(locate(last).to, locate(last).from);
    commit_copies();
  } else {
    constexpr int together = ceil_div(rounds, ceil_div(rounds, 16));
#pragma unroll 1
    for (int first = 0; first < rounds; first += together) {
      // Loading the last vector again costs less than a branch, which would keep the loads apart.
      const auto own = [&](int k) {
        return locate(least((first + k) * kThreads + thread_index(), Count - 1));
      };
      Words<4> held[together];
#pragma unroll
      for (int k = 0; k < together; ++k) held[k] = load_vector(own(k).from);
#pragma unroll
      for (int k = 0; k < together; ++k) {
        if ((first + k) * kThreads + thread_index() < Count) store_vector(own(k).to, held[k]);
      }
    }
  }
}

// Brings each turn's operands to one of `Depth` buffers, while earlier turns multiply. `Loads` has `rounds`,
// has_turn(turn), and for_each_vector(turn, copy), which visits Runs of that many rounds in all.
template <class Loads, int Depth>
struct CopiedTurns {
  Words<4> held[kHasAsyncCopies ? 1 : Loads::rounds] = {};

  CUDACONV_INLINE void open(const Loads& loads) {
#pragma unroll 1
    for (int turn = 0; turn < (kHasAsyncCopies ? Depth - 1 : 1); ++turn) start(loads, turn);
  }

  CUDACONV_INLINE void acquire(const Loads& loads, int turn) {
    if constexpr (kHasAsyncCopies) {
      wait_for_copies<Depth - 2>();
    } else {
      loads.for_each_vector(turn, [&](int round, const Copied& own) { store_vector(own.to, held[round]); });
    }
    sync_block();
    start(loads, turn + (kHasAsyncCopies ? Depth - 1 : 1));
  }

  CUDACONV_INLINE void start(const Loads& loads, int turn) {
    if (loads.has_turn(turn)) {
      loads.for_each_vector(turn, [&](int round, const Copied& own) {
        if (!own.exists) return;
        if constexpr (kHasAsyncCopies) {
          copy_async(own.to, own.from);
        } else {
          held[round] = load_vector(own.from);
        }
      });
    }
    commit_copies();
  }
};

}  // namespace cudaconv::kernels
