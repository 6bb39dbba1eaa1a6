// Runs a Graph on one device, a data batch at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "cudaconv/ir/element.cuh"
#include "cudaconv/ir/graph.h"
#include "cudaconv/passes/schedule.h"
#include "cudaconv/runtime/param_store.h"
#include "cudaconv/runtime/ranks.h"
#include "nvmatrix/gpu.h"
#include "nvmatrix/nvmatrix.h"

namespace cudaconv {

// The newest kind of GPU kernel that may be used. What the GPU or the precision lacks is left out anyway.
CUDACONV_ENUM(Tier, plain, mma, hopper)

struct Settings {
  int minibatch = 128;  // over all the ranks
  nvmatrix::Device device;
  Element precision = Element::fp32;  // the CPU has only fp32
  Tier tier = Tier::hopper;
  int threads = 0;     // on the CPU; 0 takes every core
  bool debug = false;  // no graphs, every launch checked, line information in the kernels
  std::optional<Ranks> ranks;
  bool tiled = false;  // for tests: the GPU's kernels for large convolutions take small ones too
  // Plans for this GPU's instructions and shared memory, as far as the one at hand has them.
  std::optional<nvmatrix::GpuProperties> as_gpu;
  bool exactly = false;  // and for its rates and its multiprocessors, which are then all that are used

  [[nodiscard]] RankShare share() const {
    return ranks ? RankShare(minibatch, ranks->rank, ranks->count) : RankShare(minibatch);
  }
};

// A caller's matrix of cases by original index, in any memory order. Strides count elements.
struct HostMatrix {
  const void* data;
  DataType element;
  std::int64_t cases;
  std::int64_t features;
  std::int64_t case_stride;
  std::int64_t feature_stride;
  // If set, it is packed already in the memory of the engine's GPU, and `data` is unused.
  std::shared_ptr<void> on_gpu;

  [[nodiscard]] std::size_t bytes() const;
  // Writes it case by case, without gaps.
  void pack(void* to) const;
};

// A data batch where the engine works. Each matrix is as HostMatrix::pack leaves it, or null if not given.
struct Batch {
  nvmatrix::Device device;
  std::int64_t cases = 0;
  struct Matrix {
    std::shared_ptr<void> data;
    DataType element = DataType::float32;
    std::int64_t features = 0;
    std::vector<float> labels;  // a copy on the host, if it has one feature
  };
  std::vector<Matrix> matrices;
  // If set, the matrices hold only the cases at this rank's places, in order, and a shuffle moves nothing.
  std::optional<RankShare> share;
};

struct View {
  int top = 0;
  int left = 0;
  bool mirror = false;
};

// One trip through a batch, in consecutive minibatches; the last may be short.
struct Pass {
  Goal goal;
  std::uint64_t seed = 0;
  std::uint64_t first_step = 0;  // minibatch i draws its random numbers as step first_step + i
  std::optional<View> view;
  // Place i takes case RandomSequence(seed, first_step, kShuffleStream, 0).permuted(i, cases).
  bool shuffle = false;
  std::uint64_t epoch = 0;  // this and the next are for Input::alternate_mirror
  std::uint64_t batch_number = 0;
  // Only the minibatches i in [first_minibatch, end_minibatch) run, and the Result holds only their cases.
  std::int64_t first_minibatch = 0;
  std::int64_t end_minibatch = std::numeric_limits<int>::max();
  // If set, this memory of the engine's GPU gets the rows that a Schedule describes, and the Result no
  // values.
  std::shared_ptr<void> rows_on_gpu;
  // If set, the case at each place, after any shuffle of the places. Engine sets it where Inputs are
  // balanced.
  std::shared_ptr<const std::vector<int>> chosen_cases;
};

// With ranks, of this rank's places alone, which may be none.
struct Result {
  std::int64_t cases = 0;
  std::vector<std::vector<double>> costs;   // for each of Graph::costs(), its values summed over the cases
  std::vector<std::vector<float>> outputs;  // for each of Goal::outputs, [place][original index]
  std::vector<float> case_costs;            // for each place, the first value of the first cost
};

// From the rows that a Schedule describes.
Result gather_result(const Graph& graph, const Goal& goal, const float* rows, std::int64_t cases,
                     std::int64_t row_width);

struct KernelProfile {
  std::string name;
  std::vector<std::string> layers;
  double microseconds = 0;
  double flops = 0;
  double bytes = 0;
  int registers = 0;     // 0 on the CPU
  double occupancy = 0;  // resident warps over the most possible; 0 on the CPU
  // How the microseconds divide among the stages of a chain.
  std::vector<std::pair<std::string, double>> stages;
};

// What a device supplies. Engine has checked every argument, and keeps the Graph and the ParamStore alive.
class Backend {
 public:
  virtual ~Backend() = default;

  // May be called while passes run.
  virtual std::shared_ptr<void> upload(const HostMatrix& matrix) = 0;
  // Plans and allocates, unless it has already. Kernels are compiled when a pass first needs them.
  virtual void prepare(std::span<const Goal> goals) = 0;
  // Returns at once; passes run in order. Holds the batch until its pass is finished.
  virtual void submit(std::shared_ptr<const Batch> batch, const Pass& pass, std::vector<Rule> rules) = 0;
  // Does what `submit` would do only the first time, and runs nothing.
  virtual void rehearse(const std::shared_ptr<const Batch>& /*batch*/, const Pass& /*pass*/, int /*queued*/) {
  }
  // Waits for the oldest unfinished pass.
  virtual Result finish() = 0;
  // Waits for every pass, keeping the results for finish().
  virtual void drain() = 0;
  // The ParamStore's weights or their average were written from outside.
  virtual void weights_changed() = 0;
  virtual std::string describe(const Goal& goal) = 0;
  // Times each kernel on the batch's first minibatch, with rules that change nothing.
  virtual std::vector<KernelProfile> profile(std::shared_ptr<const Batch> batch, const Goal& goal) = 0;
};

// For one thread at a time. Bad arguments throw std::invalid_argument.
class Engine {
 public:
  Engine(Graph graph, Settings settings);
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  [[nodiscard]] const Graph& graph() const { return graph_; }

  // In the original's order. Both wait for the passes submitted so far.
  void read(ParamId param, Part part, std::span<float> values);
  void write(ParamId param, Part part, std::span<const float> values);
  // Only fp16 uses and changes it. These wait too. Without a value, it is set to that of a new run.
  float loss_scale();
  void set_loss_scale(std::optional<float> scale);
  // Holds for passes submitted from now on.
  void set_rule(ParamId param, Rule rule);

  // Copies. The result suits any Engine on the same device.
  // With `share_of`, they hold only this rank's share of that many cases, and suit only the same share.
  std::shared_ptr<Batch> upload(std::span<const std::optional<HostMatrix>> matrices,
                                std::optional<std::int64_t> share_of = {});
  // Optional: finds a lack of memory before any work is done.
  void prepare(std::span<const Goal> goals);
  void submit(std::shared_ptr<const Batch> batch, const Pass& pass);
  // Optional: records the pass's graphs, and takes the memory for `queued` such passes at once, so that the
  // device need not wait for either later. Changes no result.
  void rehearse(const std::shared_ptr<const Batch>& batch, const Pass& pass, int queued);
  Result finish();

  std::string describe(const Goal& goal);
  std::vector<KernelProfile> profile(std::shared_ptr<const Batch> batch, const Goal& goal);

 private:
  [[nodiscard]] nvmatrix::NVMatrix row_of(ParamId param, Part part, std::size_t values);
  [[nodiscard]] nvmatrix::NVMatrix loss_scale_cell() const;
  void check_batch(const Batch* batch, const Pass& pass) const;
  [[nodiscard]] Pass with_chosen_cases(const Batch& batch, Pass pass) const;

  Graph graph_;
  Settings settings_;
  ParamStore store_;
  std::vector<Rule> rules_;
  std::vector<Goal> prepared_;
  std::size_t allocated_ = 0;  // by memory_needed's count
  int unfinished_ = 0;
  std::unique_ptr<Backend> backend_;
};

// What an Engine would allocate on its device for these goals, data batches aside. Allocates nothing.
std::size_t memory_needed(const Graph& graph, const Settings& settings, std::span<const Goal> goals);
// The same on a GPU that need not be here.
std::size_t memory_needed(const Graph& graph, Settings settings, std::span<const Goal> goals,
                          const nvmatrix::GpuProperties& gpu);

}  // namespace cudaconv
