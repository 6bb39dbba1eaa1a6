// What the steps of a schedule become on the CPU: Works, which read tensors and write at most one.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "cudaconv/cpu/kernels.h"
#include "cudaconv/runtime/engine.h"

namespace cudaconv::cpu {

using TensorId = int;
inline constexpr TensorId kNoTensor = -1;

// Some cases of a tensor. Each is padded_size(shape) floats long.
struct Cases {
  float* data = nullptr;
  Index stride = 0;

  float* operator[](Index i) const { return data + i * stride; }
};

struct Minibatch {
  const Kernels& kernels;
  const Batch& batch;
  const Pass& pass;
  std::span<const StepRule> rules;
  const ParamStore& store;
  float* results;  // a row for each of this rank's places
  float* arena;
  std::uint64_t step;
  Index first_place;  // in the batch, of this rank's first case
  Index cases;        // this rank's, which may be none
  const Ranks* ranks = nullptr;
  Index all_cases = 0;   // over the ranks
  Index first_item = 0;  // this rank's first place in the whole minibatch, by which random draws are keyed
  Index first_row = 0;   // how many cases this rank has had in earlier minibatches
  bool profiling = false;

  // For a Work of one task with a phase to itself. Every rank must make the same calls.
  void sum_over_ranks(std::span<float> values) const {
    if (ranks != nullptr) ranks->sum(values);
  }
};

// What one call of a Work acts on.
struct Frame {
  const Minibatch& minibatch;
  const Kernels& kernels;
  std::span<const Cases> in;
  Cases out;
  Index first;  // the first case's place in this rank's share of the minibatch
  Index cases;
  Index task;  // for a piece, its lane
  float* workspace;

  [[nodiscard]] float* weights(Index offset) const {
    return minibatch.store.weights_for(minibatch.pass.goal.mode).data() + offset;
  }
};

struct Work {
  std::string name;
  std::vector<TensorId> reads;
  std::function<void(const Frame&)> run;
  bool in_place = false;  // whether the output may take the memory of reads[0]
  // With 0 it runs on pieces of the minibatch. Otherwise each task sees all of it.
  Index tasks = 0;
  Index workspace = 0;  // floats
  double flops = 0;     // for each case
  double param_bytes = 0;
  bool alone = false;  // in its phase, although it reads no tensor

  std::vector<std::string> layers;
  TensorId writes = kNoTensor;
};

// Where in the arena a Param's gradient is added up: one copy for each lane, or one in all if no piece adds
// to it. The update leaves them at zero.
struct GradientSums {
  Index offset = 0;
  Index copies = 0;
  Index stride = 0;

  [[nodiscard]] float* of(const Frame& frame, Index copy) const {
    return frame.minibatch.arena + offset + copy * stride;
  }
};

// A Work that calls function(frame, i) for each case i.
template <class Function>
Work per_case(std::string name, std::vector<TensorId> reads, Function function) {
  return {std::move(name), std::move(reads), [function = std::move(function)](const Frame& frame) {
            for (Index i = 0; i < frame.cases; ++i) function(frame, i);
          }};
}

inline Work in_place(Work work) {
  work.in_place = true;
  return work;
}

inline Work with_workspace(Index floats, Work work) {
  work.workspace = floats;
  return work;
}

}  // namespace cudaconv::cpu
