// Bringing operands into shared memory ahead of their use.
#pragma once

#include "cudaconv/cuda/kernels/common/copies.cuh"
#include "cudaconv/cuda/kernels/common/tile.cuh"

namespace cudaconv::kernels {

CUDACONV_INLINE constexpr int full_barrier(int pair) { return kZeroBytes + pair * kBarrierBytes; }
CUDACONV_INLINE constexpr int empty_barrier(int pair) { return full_barrier(pair) + kBarrierBytes / 2; }

// Sets up the zeros, and `Pairs` pairs of barriers for buffers that `Fillers` threads announce.
template <int Pairs, int Fillers = 1, class B>
CUDACONV_INLINE void prepare_shared_memory(const B&) {
  if (thread_index() < kZeroBytes / 4) reinterpret_cast<Word*>(shared_memory())[thread_index()] = 0;
  if constexpr (Pairs > 0) {
    // Lanes would take turns at it, but warps work side by side.
    const int warp = uniform(warp_index());
    if (warp < least(Pairs, B::warps) && is_elected()) {
#pragma unroll 1
      for (int pair = warp; pair < Pairs; pair += B::warps) {
        init_barrier(full_barrier(pair), Fillers);
        init_barrier(empty_barrier(pair), B::threads);
      }
      fence_bulk_copies();
    }
  }
  sync_all_threads();
}

// Starts copying S::bytes from S::From, at S::case_stride for each case, to S::To.
template <class S, class B>
CUDACONV_INLINE void start_fetch(const B& block) {
  const char* from = S::From::base(block) + block.item * S::case_stride;
  if constexpr (S::bulk) {
    // Warps take turns, so that several fetches start side by side. Those must not become a table of jumps.
    if (afresh(warp_index()) == S::barrier % B::warps && is_elected()) {
      if constexpr (S::reuses_memory) fence_bulk_copies();
      arrive_announcing(full_barrier(S::barrier), S::bytes);
      copy_bulk(S::To::offset, from, S::bytes, full_barrier(S::barrier));
    }
  } else {
    start_copies<S::bytes / 16>(
        [&](int vector) { return Copied{S::To::offset + vector * 16, from + vector * 16}; });
  }
}

// `Depth` buffers that producer warps fill in turn, with the barriers from pair `FirstPair`. Every other warp
// opens the ring, and then acquires and releases every turn; none of those waits for another. Working out a
// copy takes hundreds of cycles, during which a warp that multiplies would leave its tensor core idle.
template <int FirstPair, int Depth>
struct Ring {
  CUDACONV_INLINE static int slot(int turn) { return modulo(turn, Depth); }

  // Once the warp has no other use for the buffers' memory.
  CUDACONV_INLINE static void open() {
#pragma unroll
    for (int pair = FirstPair; pair < FirstPair + Depth; ++pair) arrive(empty_barrier(pair), 1);
  }

  // Returns the barrier for the copies that then fill the buffer.
  CUDACONV_INLINE static int reclaim(int turn) {
    wait_for_phase(empty_barrier(FirstPair + slot(turn)), over(turn, Depth));
    return full_barrier(FirstPair + slot(turn));
  }

  CUDACONV_INLINE static void acquire(int turn) {
    wait_for_phase(full_barrier(FirstPair + slot(turn)), over(turn, Depth));
  }

  // Every thread arrives, since compute-sanitizer does not let one lane speak for its warp. Where only one
  // warpgroup in `Ways` ever uses a buffer, it arrives for the others too.
  template <int Ways = 1>
  CUDACONV_INLINE static void release(int turn) {
    arrive(empty_barrier(FirstPair + slot(turn)), Ways);
  }
};

}  // namespace cudaconv::kernels
