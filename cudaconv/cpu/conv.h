// The Works of a Conv node.
#pragma once

#include <optional>
#include <vector>

#include "cudaconv/cpu/epilogue.h"
#include "cudaconv/cpu/packing.h"
#include "cudaconv/cpu/winograd.h"
#include "cudaconv/cpu/work.h"

namespace cudaconv::cpu {

// Small weights stay in the cache while each thread takes its own cases through them. Large ones are shared
// out among the threads, and meet the whole minibatch at once.
bool is_large(const Param& weights);

enum class Direction : unsigned char { forward, backward };

class Convolution {
 public:
  Convolution(const Graph& graph, NodeId id, int minibatch, int threads);

  // The BLAS takes none. Nor does the gradient of an fc layer at an image, since its columns are not
  // channels.
  [[nodiscard]] bool takes_epilogue(Direction direction) const {
    return !uses_blas() && (direction == Direction::forward || !flattens_);
  }

  // Nothing where it reads the weights as they are stored. The caller finds them an offset.
  [[nodiscard]] std::optional<PackedWeights> packed_weights(Direction direction) const;
  [[nodiscard]] Work pack(Direction direction, const PackedWeights& packed) const;

  // The output from the input, or the gradient at the input from that at the output.
  [[nodiscard]] Work convolve(Direction direction, TensorId from, const std::optional<PackedWeights>& packed,
                              const Epilogue& epilogue) const;
  [[nodiscard]] Work weight_gradient(TensorId x, TensorId g, GradientSums sums) const;

 private:
  // A fully connected layer, which is then seen as one pixel with many channels.
  [[nodiscard]] bool is_dense() const;
  [[nodiscard]] bool uses_blas() const { return is_large_ && is_dense(); }
  [[nodiscard]] Work described(const char* name, std::vector<TensorId> reads) const;
  [[nodiscard]] Winograd winograd() const { return {in_, out_, op_.y.start, op_.x.start, minibatch_}; }
  [[nodiscard]] Index tasks(bool may_spread) const;
  [[nodiscard]] Work through_blas(Work work, Direction direction) const;

  Conv op_;
  Shape in_;
  Shape out_;
  Index weights_;  // their offset
  Index weight_count_;
  bool is_large_;
  bool flattens_ = false;
  bool by_winograd_ = false;
  Index minibatch_;
  Index threads_;
};

}  // namespace cudaconv::cpu
