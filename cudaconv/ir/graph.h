// A net as the engine sees it: nodes in order of evaluation, and the arrays that they learn.
#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "cudaconv/ir/learning.h"
#include "cudaconv/ir/ops.h"

namespace cudaconv {

// Callers see the original's order, [position][channel][tap][filter].
// The engine stores [position][tap][channel][filter], which suits tensors with their channels last.
struct Param {
  std::string name;
  int positions = 1;
  int channels = 1;
  int taps = 1;
  int filters = 1;
  bool trainable = true;
  Learning learning;

  [[nodiscard]] std::int64_t size() const { return std::int64_t{positions} * channels * taps * filters; }
  bool operator==(const Param&) const = default;
};

// After the last Param, so that a kernel may load a whole vector there. The weights' last is the loss scale.
inline constexpr int kSpareFloats = 64;

struct Node {
  std::string layer;  // for messages and profiles
  Op op;
  std::vector<NodeId> inputs;
  Shape shape;
};

// Whatever has been added is consistent: the methods throw std::invalid_argument, naming the layer, for
// anything that a kernel could not run safely. That includes 2^31 elements in one case or one Param.
class Graph {
 public:
  ParamId add_param(Param param);
  NodeId add_node(Node node);
  // Another net on the same Params and with like costs, such as this one on smaller images, by which a pass
  // may train. Returns its number, from 1. Nothing but variants may be added afterwards.
  int add_variant(Graph variant);

  [[nodiscard]] const std::vector<Param>& params() const { return params_; }
  [[nodiscard]] const std::vector<Node>& nodes() const { return nodes_; }
  [[nodiscard]] const Node& node(NodeId id) const { return nodes_.at(id); }
  [[nodiscard]] const Param& param(ParamId id) const { return params_.at(id); }
  // Number 0 is this graph.
  [[nodiscard]] const Graph& variant(int number) const;
  [[nodiscard]] int last_variant() const { return static_cast<int>(variants_.size()); }

  // The cost nodes, in order.
  [[nodiscard]] std::vector<NodeId> costs() const;

  // The layer of the first node that reads a Param, or failing that the Param's own name.
  [[nodiscard]] const std::string& layer_of(ParamId id) const;

  // Where a Param starts in the engine's flat arrays: a multiple of 64. params().size() gives their length.
  [[nodiscard]] std::int64_t param_offset(ParamId id) const;
  [[nodiscard]] std::int64_t loss_scale_offset() const { return offsets_.back() + kSpareFloats - 1; }
  // Moves these behind all others, and returns where they start. Offsets then no longer rise with the ids.
  std::int64_t store_last(const std::set<ParamId>& ids);

 private:
  std::vector<Param> params_;
  std::vector<Node> nodes_;
  std::vector<std::int64_t> offsets_{0};
  std::vector<std::shared_ptr<const Graph>> variants_;
};

// For what is about to be added; in ops.cpp.
void check(const Param& param);
void check(const Graph& graph, const Node& node);

// For each node, whether its value depends on a trainable Param that is not resting.
std::vector<bool> learning_nodes(const Graph& graph, const std::vector<ParamId>& resting = {});

}  // namespace cudaconv
