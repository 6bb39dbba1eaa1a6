// The arena is one allocation, so AddressSanitizer cannot see a tensor run into its neighbour. This can.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

#include "cudaconv/cpu/plan.h"
#include "tests/cpp/random_net.h"

namespace cudaconv::testing {
namespace {

using cpu::Index;

struct Use {
  bool in_scratch = false;
  Index begin = 0;
  Index end = 0;
  std::size_t written = 0;
  std::size_t last_read = 0;
};

std::vector<Use> uses_of(const cpu::Plan& plan) {
  std::vector<Use> uses;
  for (std::size_t time = 0; time < plan.program.works.size(); ++time) {
    const cpu::Work& work = plan.program.works[time];
    for (const cpu::TensorId tensor : work.reads) uses.at(tensor).last_read = time;
    if (work.writes == cpu::kNoTensor) continue;
    EXPECT_EQ(work.writes, uses.size());
    const auto [in_scratch, offset] = plan.places[work.writes];
    const Index floats = plan.program.strides[work.writes] * (in_scratch ? plan.piece : plan.minibatch);
    uses.push_back({in_scratch, offset, offset + floats, time, time});
  }
  return uses;
}

const cpu::Phase* phase_at(const cpu::Plan& plan, std::size_t time) {
  return &*std::ranges::find_if(plan.phases, [&](const cpu::Phase& phase) { return time < phase.end; });
}

void check_bounds(const cpu::Plan& plan, const Use& use) {
  EXPECT_GE(use.begin, use.in_scratch ? 0 : plan.program.param_floats);
  EXPECT_LE(use.end, use.in_scratch ? plan.scratch_floats : plan.scratch_offset);
  EXPECT_EQ(use.begin % cpu::kSlack, 0);
  if (!use.in_scratch) return;
  EXPECT_EQ(phase_at(plan, use.written), phase_at(plan, use.last_read));
  EXPECT_EQ(phase_at(plan, use.written)->tasks, 0);
}

void check_sharing(const cpu::Plan& plan, const std::vector<Use>& uses, std::size_t earlier,
                   std::size_t later) {
  const Use& old = uses[earlier];
  const Use& next = uses[later];
  if (old.in_scratch != next.in_scratch || old.end <= next.begin || next.end <= old.begin) return;
  ASSERT_LE(old.last_read, next.written);
  const bool case_for_case = old.begin == next.begin && old.end == next.end;
  if (old.last_read == next.written) {
    const cpu::Work& work = plan.program.works[next.written];
    EXPECT_TRUE(case_for_case && work.in_place && std::cmp_equal(work.reads[0], earlier));
  }
  // Within a phase, one lane may write its cases while another has yet to read its own.
  EXPECT_TRUE(case_for_case || old.in_scratch ||
              phase_at(plan, old.last_read) != phase_at(plan, next.written));
}

TEST(CpuPlan, TensorsStayInBoundsAndOverwriteOnlyTheDead) {
  for (int seed = 0; seed < seeds(1500); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const Graph graph = random_graph(dice);
    const Goal goal = random_goal(dice, graph);
    const int minibatch = dice.between(1, 200);
    const cpu::Plan plan(graph, goal, minibatch, dice.between(1, 20));
    const std::vector<Use> uses = uses_of(plan);
    for (std::size_t later = 0; later < uses.size(); ++later) {
      check_bounds(plan, uses[later]);
      for (std::size_t earlier = 0; earlier < later; ++earlier) check_sharing(plan, uses, earlier, later);
    }
    for (const cpu::Work& work : plan.program.works) {
      EXPECT_LE(work.workspace, plan.workspace_floats);
    }
  }
}

TEST(CpuPlan, MemoryDoesNotGrowWithTheMinibatchWhileWeightsAreSmall) {
  Graph graph;
  const Shape image{16, 32, 32};
  NodeId x = graph.add_node({"x", Input{.stored = image}, {}, image});
  for (int layer = 0; layer < 3; ++layer) {
    x = graph.add_node(
        {"conv", Conv{graph.add_param({"w", 1, 16, 9, 16}), {3, 1, -1}, {3, 1, -1}}, {x}, image});
  }
  graph.add_node({"cost", SquareCost{}, {x}, {}});
  EXPECT_EQ(cpu::Plan(graph, {}, 128, 4).arena_bytes(), cpu::Plan(graph, {}, 8192, 4).arena_bytes());
}

}  // namespace
}  // namespace cudaconv::testing
