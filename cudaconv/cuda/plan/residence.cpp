#include "cudaconv/cuda/plan/residence.h"

#include <algorithm>
#include <set>
#include <utility>

namespace cudaconv::cuda {

Residence::Residence(const Graph& given, const Target& target, bool learns) : graph(given) {
  for (int variant = 0; variant <= (learns ? given.last_variant() : 0); ++variant) {
    methods.push_back(choose_methods(given.variant(variant), target, learns));
    packed_bytes = std::max(packed_bytes, methods.back().packed_bytes);
  }
  if (learns) return;
  std::set<ParamId> only_packed;
  for (const PackedWeights& copy : methods[0].packed) only_packed.insert(copy.param);
  for (NodeId id = 0; std::cmp_less(id, graph.nodes().size()); ++id) {
    const auto convolution = methods[0].convolutions.find(id);
    if (convolution != methods[0].convolutions.end() && convolution->second.packed.bytes > 0) continue;
    for (const ParamId param : params_of(graph.node(id).op)) only_packed.erase(param);
  }
  held_bytes = (graph.store_last(only_packed) + kSpareFloats) * sizeof(float);
}

}  // namespace cudaconv::cuda
