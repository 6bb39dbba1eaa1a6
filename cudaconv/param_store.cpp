#include "cudaconv/param_store.h"

#include <algorithm>
#include <array>

namespace cudaconv {

nvmatrix::NVMatrix& ParamStore::operator[](Part part) {
  return *std::array{&weights, &increments, &gradient, &squares, &pending, &average}.at(
      static_cast<int>(part));
}

bool keeps(const Param& param, Part part) {
  if (part == Part::squares) return param.learning.optimiser == Optimiser::adamw;
  if (part == Part::pending) return param.learning.period > 1;
  if (part == Part::average) return param.learning.averaged;
  return part != Part::gradient;
}

std::vector<Part> kept_parts(const Graph& graph) {
  std::vector<Part> parts{Part::weights, Part::increments};
  for (const Part part : {Part::squares, Part::pending, Part::average}) {
    if (std::ranges::any_of(graph.params(), [&](const Param& param) { return keeps(param, part); })) {
      parts.push_back(part);
    }
  }
  return parts;
}

std::vector<std::pair<std::int64_t, std::int64_t>> unaveraged_runs(const Graph& graph) {
  std::vector<std::pair<std::int64_t, std::int64_t>> runs;
  for (ParamId id = 0; std::cmp_less(id, graph.params().size()); ++id) {
    if (graph.param(id).learning.averaged) continue;
    if (id == 0 || graph.param(id - 1).learning.averaged) runs.emplace_back(graph.param_offset(id), 0);
    runs.back().second = graph.param_offset(id + 1) - runs.back().first;
  }
  return runs;
}

}  // namespace cudaconv
