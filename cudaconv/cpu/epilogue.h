// The end of a Chain as a kernel takes it: y = neuron((x - centre) * factor + shift + addend), by channel.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cudaconv/cpu/work.h"

namespace cudaconv::cpu {

// Three rows of a float for each channel, in the arena.
struct Affine {
  Index offset = 0;
  Index channels = 0;

  static Index floats(Index channels) { return 3 * round_up(channels, kSlack); }
  [[nodiscard]] float* centres(const Frame& frame) const { return frame.minibatch.arena + offset; }
  [[nodiscard]] float* factors(const Frame& frame) const {
    return centres(frame) + round_up(channels, kSlack);
  }
  [[nodiscard]] float* shifts(const Frame& frame) const {
    return factors(frame) + round_up(channels, kSlack);
  }
};

// Writes the one Affine that these ops amount to. It has centres only if `centred` and the first is a norm.
Work fold(const Graph& graph, std::vector<Operation> ops, Affine affine, bool centred);

struct Epilogue {
  std::optional<Affine> affine;
  TensorId addend = kNoTensor;
  std::optional<Neuron> neuron;

  // Of a Work whose own input is x.
  [[nodiscard]] std::vector<TensorId> reads(TensorId x) const;
  // For that Work's output, from its first case on.
  [[nodiscard]] Finish finish(const Frame& frame) const;
};

// The Work of a Chain without a product.
Work finish_alone(std::string name, TensorId x, const Shape& shape, const Affine& affine,
                  const Epilogue& epilogue);

}  // namespace cudaconv::cpu
