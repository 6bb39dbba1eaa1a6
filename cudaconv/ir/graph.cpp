#include "cudaconv/ir/graph.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "cudaconv/ir/arithmetic.h"

namespace cudaconv {

ParamId Graph::add_param(Param param) {
  if (!variants_.empty()) throw std::invalid_argument("a graph that has variants is complete");
  check(param);
  offsets_.push_back(offsets_.back() + round_up(param.size(), 64));
  params_.push_back(std::move(param));
  return static_cast<ParamId>(params_.size() - 1);
}

NodeId Graph::add_node(Node node) {
  if (!variants_.empty()) throw std::invalid_argument("a graph that has variants is complete");
  check(*this, node);
  nodes_.push_back(std::move(node));
  return static_cast<NodeId>(nodes_.size() - 1);
}

int Graph::add_variant(Graph variant) {
  const auto alike = [&](NodeId own, NodeId other) { return node(own).shape == variant.node(other).shape; };
  if (variant.params_ != params_ || !std::ranges::equal(costs(), variant.costs(), alike))
    throw std::invalid_argument("a variant needs the parameters and the costs of its graph");
  variants_.push_back(std::make_shared<const Graph>(std::move(variant)));
  return last_variant();
}

const Graph& Graph::variant(int number) const {
  if (number < 0 || number > last_variant())
    throw std::invalid_argument("there is no variant " + std::to_string(number));
  return number == 0 ? *this : *variants_[number - 1];
}

std::vector<NodeId> Graph::costs() const {
  std::vector<NodeId> ids;
  for (NodeId id = 0; std::cmp_less(id, nodes_.size()); ++id) {
    if (is_cost(nodes_[id].op)) ids.push_back(id);
  }
  return ids;
}

const std::string& Graph::layer_of(ParamId id) const {
  for (const Node& node : nodes_) {
    if (std::ranges::count(params_of(node.op), id) > 0) return node.layer;
  }
  return param(id).name;
}

std::int64_t Graph::param_offset(ParamId id) const { return offsets_.at(id); }

std::int64_t Graph::store_last(const std::set<ParamId>& ids) {
  std::int64_t end = 0;
  const auto append = [&](ParamId id) {
    offsets_[id] = std::exchange(end, end + round_up(param(id).size(), 64));
  };
  for (ParamId id = 0; std::cmp_less(id, params_.size()); ++id) {
    if (!ids.contains(id)) append(id);
  }
  const std::int64_t start = end;
  std::ranges::for_each(ids, append);
  return start;
}

std::vector<bool> learning_nodes(const Graph& graph, const std::vector<ParamId>& resting) {
  std::vector<bool> learns;
  for (const Node& node : graph.nodes()) {
    bool found = std::ranges::any_of(params_of(node.op), [&](ParamId id) {
      return graph.param(id).trainable && std::ranges::count(resting, id) == 0;
    });
    for (const NodeId input : node.inputs) found = found || learns[input];
    learns.push_back(found);
  }
  return learns;
}

}  // namespace cudaconv
