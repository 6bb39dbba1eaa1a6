// What the host hands to every kernel. Both sides compile this file.
#pragma once

#include "cudaconv/ir/enum.cuh"
#include "cudaconv/ir/step_rule.cuh"

namespace cudaconv::kernels {

// Eight warps with large tiles load less from shared memory than sixteen with small ones.
inline constexpr int kThreads = 256;
// Some kernels have four more warps, the producers, which do nothing but start bulk copies.
inline constexpr int kProducerWarps = 4;
inline constexpr int kProducerThreads = 32 * kProducerWarps;

// Shared memory starts with zeros, which stand in for pixels outside an image, and the barriers of
// bulk copies. Those come in pairs: one tells that a buffer is full, the next that every warp is done with
// it.
inline constexpr int kZeroBytes = 128;
inline constexpr int kBarrierBytes = 16;
inline constexpr int kDeepestRing = 8;
inline constexpr int kFirstBuffer = kZeroBytes + kDeepestRing * kBarrierBytes;

inline constexpr int kPartialsInFlight = 16;

// How the gradient at a pooling window reaches its pixels.
CUDACONV_ENUM(Spread, wholly, evenly, to_winner, to_ties)

// `apply_gradient` is an update that reads Arguments::gradient in place of the partial sums.
CUDACONV_ENUM(Action, update, apply_gradient, store_gradient, only_pack)

constexpr bool learns(Action action) {
  switch (action) {
    case Action::update:
    case Action::apply_gradient:
      return true;
    case Action::store_gradient:
    case Action::only_pack:
      break;
  }
  return false;
}

// Lives in device memory and is rewritten between replays, so that one recorded graph serves every batch.
struct PassState {
  unsigned long long seed;
  unsigned long long first_step;
  long long first_minibatch;  // of this replay
  long long cases;            // in the whole batch
  long long rows;             // in its matrices, which are fewer if they hold only this rank's share
  float* results;             // a row of cost values and outputs for each of this rank's cases
  unsigned long long batch_number;
  unsigned long long epoch;
  int only_share;
  int shuffle;
  int has_view;
  int view_top;
  int view_left;
  int view_mirror;
  const int* chosen_cases;
};

struct Arguments {
  char* weights;
  char* increments;
  char* gradient;
  char* squares;
  char* pending;
  char* average;

  const PassState* pass;
  const void* const* sources;
  const StepRule* rules;  // for each minibatch of the replay, and each parameter
  long long* stamps;      // when profiling: the time at which the kernel began, then one for each stage
  int minibatch;          // counted from the start of the replay
  int cases;              // this rank's, in this minibatch
  int all_cases;          // over the ranks
  // A rank has places [first_item, first_item + share) of a full minibatch, which has `whole`.
  int first_item;
  int share;
  int whole;
  int params;
  int profiling;    // then nothing may be learnt
  int first_block;  // of a kernel that is launched in pieces
};

// A kernel's parameters may take 4096 bytes.
inline constexpr int kMostSlots = 480;

// A slot holds an address, or some other number that would bind the kernel's text to one place in one net.
template <int Slots>
struct Parameters {
  Arguments arguments;
  char* slots[Slots];
};

}  // namespace cudaconv::kernels
