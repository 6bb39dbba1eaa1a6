#include "cudaconv/runtime/engine.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "cudaconv/cpu/backend.h"
#include "cudaconv/cpu/memory.h"
#include "cudaconv/cuda/runtime/backend.h"
#include "cudaconv/runtime/balance.h"
#include "nvmatrix/error.h"
#include "nvmatrix/gpu.h"
#include "nvmatrix/text.h"

namespace cudaconv {
namespace {

using nvmatrix::concat;

constexpr std::int64_t kMostCases = std::numeric_limits<int>::max();
// Keeps a minibatch of the largest tensors far from 2^63 bytes.
constexpr int kLargestMinibatch = 1 << 20;
constexpr int kMostThreads = 1024;
// A cost's gradient is that of one case, and so about 1 at the most.
constexpr float kFirstLossScale = 1024;

template <class... Words>
void require(bool condition, const Words&... words) {
  if (!condition) throw std::invalid_argument(concat(words...));
}

void check_settings(const Settings& settings) {
  require(settings.minibatch >= 1 && settings.minibatch <= kLargestMinibatch, "a minibatch holds 1 to ",
          kLargestMinibatch, " cases, not ", settings.minibatch);
  require(settings.threads >= 0 && settings.threads <= kMostThreads, "there can be 1 to ", kMostThreads,
          " threads, not ", settings.threads);
  require(settings.device.is_gpu() || settings.precision == Element::fp32, "the CPU computes only in fp32");
  if (!settings.ranks) return;
  const Ranks& ranks = *settings.ranks;
  require(ranks.rank >= 0 && ranks.rank < ranks.count, "there is no rank ", ranks.rank, " among ",
          ranks.count);
  require(settings.minibatch >= ranks.count, "a minibatch of ", settings.minibatch, " is too small for ",
          ranks.count, " ranks");
  require(settings.device.is_gpu() ? ranks.gpus != nullptr : ranks.sum != nullptr,
          "the ranks were connected for another kind of device");
}

void check_param(const Graph& graph, ParamId id) {
  require(id >= 0 && std::cmp_less(id, graph.params().size()), "there is no parameter ", id);
}

std::int64_t store_length(const Graph& graph) {
  return graph.param_offset(static_cast<ParamId>(graph.params().size())) + kSpareFloats;
}

// GPUs sum it over the ranks there, and take its norm.
bool stores_gradient(const Graph& graph, const Settings& settings, std::span<const Goal> goals) {
  return std::ranges::any_of(goals, [&](const Goal& goal) {
    return goal.mode == Mode::gradient ||
           (goal.mode == Mode::train &&
            (settings.ranks || clips(graph) || settings.precision == Element::fp16) &&
            settings.device.is_gpu());
  });
}

std::size_t store_bytes(const Graph& graph, const Settings& settings, std::span<const Goal> goals) {
  return store_length(graph) * sizeof(float) *
         (kept_parts(graph).size() + (stores_gradient(graph, settings, goals) ? 1 : 0));
}

// See cuda/plan/residence.h.
bool stores_on_device(const Settings& settings, std::span<const Goal> goals) {
  return !settings.device.is_gpu() || learns(goals);
}

std::size_t free_bytes(nvmatrix::Device device) {
  return device.is_gpu() ? nvmatrix::Gpu::open(device.gpu).free_bytes() : cpu::free_bytes();
}

std::string shortage(std::size_t needed, std::size_t available, nvmatrix::Device device) {
  constexpr std::size_t kMegabyte = 1000000;
  return concat("the net needs ", (needed + kMegabyte - 1) / kMegabyte, " MB of ",
                device.is_gpu() ? "GPU memory" : "memory", " and ", available / kMegabyte, " MB are free");
}

std::string minibatch_advice(const Graph& graph, Settings settings, std::span<const Goal> goals,
                             std::size_t available) {
  while ((settings.minibatch /= 2) >= (settings.ranks ? settings.ranks->count : 1)) {
    if (memory_needed(graph, settings, goals) <= available) {
      return concat("a minibatch of ", settings.minibatch, " would fit");
    }
  }
  return "no minibatch is small enough";
}

// [positions][rows][columns][filters] to [positions][columns][rows][filters].
void swap_middle_axes(const Param& param, std::int64_t rows, std::int64_t columns, const float* from,
                      float* to) {
  const std::int64_t filters = param.filters;
  for (int position = 0; position < param.positions; ++position, to += rows * columns * filters) {
    for (std::int64_t row = 0; row < rows; ++row) {
      for (std::int64_t column = 0; column < columns; ++column, from += filters) {
        std::copy_n(from, filters, to + (column * rows + row) * filters);
      }
    }
  }
}

void check_input(const Node& node, const Input& input, const Batch& batch, const std::optional<View>& view) {
  require(std::cmp_less(input.source, batch.matrices.size()) && batch.matrices[input.source].data != nullptr,
          "layer '", node.layer, "': the batch has no matrix ", input.source);
  const Batch::Matrix& matrix = batch.matrices[input.source];
  require(matrix.features == input.stored.size() && matrix.element == input.element, "layer '", node.layer,
          "': a case of matrix ", input.source, " should be ", input.stored.size(), " ",
          name_of(input.element), " values, but is ", matrix.features, " ", name_of(matrix.element));
  require(!input.partner || !batch.share, "layer '", node.layer, "': mixing needs all the cases of a batch");
  if (!view || !input.follows_view) return;
  const auto fits = [&](int offset, int extent, int stored) {
    return offset >= -input.reach(stored) && offset <= stored - extent + input.reach(stored);
  };
  require(fits(view->top, node.shape.height, input.stored.height) &&
              fits(view->left, node.shape.width, input.stored.width),
          "layer '", node.layer, "': the view at (", view->top, ", ", view->left, ") leaves the image");
}

std::vector<float> labels_of(const HostMatrix& matrix) {
  std::vector<float> labels(matrix.features == 1 && !matrix.on_gpu ? matrix.cases : 0);
  for (std::int64_t i = 0; i < std::ssize(labels); ++i) {
    const std::int64_t at = i * matrix.case_stride;
    labels[i] = matrix.element == DataType::uint8
                    ? static_cast<float>(static_cast<const std::uint8_t*>(matrix.data)[at])
                    : static_cast<const float*>(matrix.data)[at];
  }
  return labels;
}

}  // namespace

Engine::Engine(Graph graph, Settings settings)
    : graph_(std::move(graph)), settings_(std::move(settings)), rules_(graph_.params().size()) {
  check_settings(settings_);
  const nvmatrix::Device host;
  const std::size_t needed = store_bytes(graph_, settings_, {});
  if (const std::size_t available = free_bytes(host); needed > available) {
    throw nvmatrix::OutOfMemory(shortage(needed, available, host) +
                                "; that is for its weights and their momentum alone");
  }
  for (const Part part : kept_parts(graph_)) store_[part] = nvmatrix::NVMatrix(1, store_length(graph_), host);
  if (stores_on_device(settings_, {})) allocated_ = needed;
  loss_scale_cell().copy_from({&kFirstLossScale, 1});
  backend_ = settings_.device.is_gpu() ? cuda::make_backend(graph_, settings_, store_)
                                       : cpu::make_backend(graph_, settings_, store_);
}

Engine::~Engine() = default;

nvmatrix::NVMatrix Engine::row_of(ParamId param, Part part, std::size_t values) {
  check_param(graph_, param);
  const std::int64_t size = graph_.param(param).size();
  require(std::cmp_equal(values, size), "'", graph_.param(param).name, "' has ", size, " elements, not ",
          values);
  require(part == Part::gradient || keeps(graph_.param(param), part), "'", graph_.param(param).name,
          "' keeps no such array");
  require(store_[part].columns() > 0, "no pass has computed a gradient yet");
  const std::int64_t offset = graph_.param_offset(param);
  return store_[part].slice(0, 1, offset, offset + size);
}

void Engine::read(ParamId param, Part part, std::span<float> values) {
  const nvmatrix::NVMatrix row = row_of(param, part, values.size());
  const Param& extents = graph_.param(param);
  backend_->drain();
  if (extents.taps == 1 || extents.channels == 1) {
    row.copy_to(values);
    return;
  }
  std::vector<float> stored(values.size());
  row.copy_to(stored);
  swap_middle_axes(extents, extents.taps, extents.channels, stored.data(), values.data());
}

void Engine::write(ParamId param, Part part, std::span<const float> values) {
  const nvmatrix::NVMatrix row = row_of(param, part, values.size());
  const Param& extents = graph_.param(param);
  std::vector<float> stored(values.size());
  swap_middle_axes(extents, extents.channels, extents.taps, values.data(), stored.data());
  backend_->drain();
  row.copy_from(stored);
  if (part == Part::weights || part == Part::average) backend_->weights_changed();
}

nvmatrix::NVMatrix Engine::loss_scale_cell() const {
  return store_.weights.slice(0, 1, graph_.loss_scale_offset(), graph_.loss_scale_offset() + 1);
}

float Engine::loss_scale() {
  backend_->drain();
  float scale = 0;
  loss_scale_cell().copy_to({&scale, 1});
  return scale;
}

void Engine::set_loss_scale(std::optional<float> scale) {
  const float value = scale.value_or(kFirstLossScale);
  int exponent = 0;
  require(std::frexp(value, &exponent) == 0.5F, "a loss scale is a power of two, not ", value);
  backend_->drain();
  loss_scale_cell().copy_from({&value, 1});
}

void Engine::set_rule(ParamId param, Rule rule) {
  check_param(graph_, param);
  check(graph_.param(param).name, graph_.param(param).learning, rule);
  rules_[param] = std::move(rule);
}

std::shared_ptr<Batch> Engine::upload(std::span<const std::optional<HostMatrix>> matrices,
                                      std::optional<std::int64_t> share_of) {
  auto batch = std::make_shared<Batch>();
  batch->device = settings_.device;
  for (std::size_t i = 0; i < matrices.size(); ++i) {
    const std::optional<HostMatrix>& matrix = matrices[i];
    if (!matrix) continue;
    require(matrix->cases >= (share_of ? 0 : 1) && matrix->features >= 1, "matrix ", i,
            " of the batch is empty");
    require(matrix->cases <= kMostCases && matrix->features <= kMostCases / 2, "matrix ", i,
            " of the batch is too large, at ", matrix->cases, " cases of ", matrix->features, " values");
    require(batch->cases == 0 || batch->cases == matrix->cases, "matrix ", i, " of the batch has ",
            matrix->cases, " cases, and those before it ", batch->cases);
    batch->cases = matrix->cases;
  }
  if (share_of) {
    require(*share_of >= 1 && *share_of <= kMostCases && settings_.share().of(*share_of) == batch->cases,
            "this rank's share of ", *share_of, " cases is not ", batch->cases);
    batch->cases = *share_of;
    batch->share = settings_.share();
  }
  require(batch->cases > 0, "the batch has no matrices");
  for (const std::optional<HostMatrix>& matrix : matrices) {
    Batch::Matrix& stored = batch->matrices.emplace_back();
    if (!matrix) continue;
    require(!matrix->on_gpu || settings_.device.is_gpu(), "the CPU cannot read a matrix on a GPU");
    stored = {matrix->on_gpu, matrix->element, matrix->features, labels_of(*matrix)};
    // An empty share is never read, but has been given.
    if (!stored.data) stored.data = matrix->cases > 0 ? backend_->upload(*matrix) : std::make_shared<char>();
  }
  return batch;
}

void Engine::prepare(std::span<const Goal> goals) {
  std::vector<Goal> all = prepared_;
  for (const Goal& goal : goals) {
    if (std::ranges::find(all, goal) == all.end()) all.push_back(goal);
  }
  if (all.size() == prepared_.size()) return;

  const std::size_t needed = memory_needed(graph_, settings_, all);
  if (const std::size_t available = allocated_ + free_bytes(settings_.device); needed > available) {
    throw nvmatrix::OutOfMemory(concat(shortage(needed, available, settings_.device), "; ",
                                       minibatch_advice(graph_, settings_, all, available)));
  }
  if (stores_on_device(settings_, all) && store_.weights.device() != settings_.device) {
    ParamStore moved;
    for (const Part part : kept_parts(graph_)) moved[part] = store_[part].copy(settings_.device);
    store_ = std::move(moved);
  }
  if (stores_gradient(graph_, settings_, all) && store_.gradient.columns() == 0) {
    backend_->drain();
    store_.gradient = nvmatrix::NVMatrix(1, store_length(graph_), settings_.device);
  }
  backend_->prepare(std::span(all).subspan(prepared_.size()));
  prepared_ = std::move(all);
  allocated_ = needed;
}

void Engine::check_batch(const Batch* batch, const Pass& pass) const {
  require(batch != nullptr && batch->cases >= 1, "there is no batch");
  require(batch->device == settings_.device, "the batch was uploaded to another device");
  require(!batch->share || *batch->share == settings_.share(), "the batch holds another share of the cases");
  require(pass.first_minibatch >= 0 && pass.first_minibatch < pass.end_minibatch &&
              pass.end_minibatch <= kMostCases && pass.first_minibatch * settings_.minibatch < batch->cases,
          "the batch has no minibatches from ", pass.first_minibatch, " up to ", pass.end_minibatch);
  if (pass.chosen_cases) {
    const auto exists = [&](int number) { return number >= 0 && number < batch->cases; };
    require(!batch->share && std::ssize(*pass.chosen_cases) == batch->cases &&
                std::ranges::all_of(*pass.chosen_cases, exists),
            "an order needs a case of the whole batch for each of its places");
  }
  require(!pass.rows_on_gpu || settings_.device.is_gpu(), "the CPU cannot leave its results on a GPU");
  const Graph& graph = graph_.variant(pass.goal.variant);
  const std::vector<bool> needed = needed_nodes(graph, pass.goal);
  for (NodeId id = 0; std::cmp_less(id, needed.size()); ++id) {
    const auto* input = std::get_if<Input>(&graph.node(id).op);
    if (needed[id] && input != nullptr) check_input(graph.node(id), *input, *batch, pass.view);
  }
}

Pass Engine::with_chosen_cases(const Batch& batch, Pass pass) const {
  const Graph& graph = graph_.variant(pass.goal.variant);
  const auto* input = graph.nodes().empty() ? nullptr : std::get_if<Input>(&graph.node(0).op);
  if (!pass.shuffle || input == nullptr || !input->balanced_by) return pass;
  const int source = *input->balanced_by;
  require(!batch.share && source >= 0 && std::cmp_less(source, batch.matrices.size()) &&
              std::ssize(batch.matrices[source].labels) == batch.cases,
          "balancing needs a label for each case of the batch in matrix ", source);
  pass.chosen_cases = std::make_shared<const std::vector<int>>(
      balanced_cases(batch.matrices[source].labels, pass.seed, pass.first_step));
  return pass;
}

void Engine::submit(std::shared_ptr<const Batch> batch, const Pass& pass) {
  check_batch(batch.get(), pass);
  prepare({&pass.goal, 1});
  std::vector<Rule> rules = pass.goal.mode == Mode::train ? rules_ : std::vector<Rule>();
  const std::int64_t steps = std::min(pass.end_minibatch, (batch->cases - 1) / settings_.minibatch + 1);
  const auto covers = [&](const auto& entries) { return entries.empty() || std::ssize(entries) >= steps; };
  for (const Rule& rule : rules) {
    require(covers(rule.rates) && covers(rule.rescales) && covers(rule.pulls),
            "a rule has too few entries for ", steps, " minibatches");
  }
  const Pass completed = with_chosen_cases(*batch, pass);
  backend_->submit(std::move(batch), completed, std::move(rules));
  ++unfinished_;
}

void Engine::rehearse(const std::shared_ptr<const Batch>& batch, const Pass& pass, int queued) {
  check_batch(batch.get(), pass);
  prepare({&pass.goal, 1});
  backend_->rehearse(batch, pass, queued);
}

Result Engine::finish() {
  require(unfinished_ > 0, "no pass has been submitted");
  --unfinished_;
  return backend_->finish();
}

std::string Engine::describe(const Goal& goal) {
  prepare({&goal, 1});
  return backend_->describe(goal);
}

std::vector<KernelProfile> Engine::profile(std::shared_ptr<const Batch> batch, const Goal& goal) {
  require(!settings_.ranks, "only a single process can be profiled");
  Pass pass;
  pass.goal = goal;
  check_batch(batch.get(), pass);
  prepare({&goal, 1});
  backend_->drain();
  return backend_->profile(std::move(batch), goal);
}

Result gather_result(const Graph& graph, const Goal& goal, const float* rows, std::int64_t cases,
                     std::int64_t row_width) {
  Result result{.cases = cases};
  result.case_costs.resize(goal.costs && !graph.costs().empty() ? cases : 0);
  for (std::int64_t row = 0; row < std::ssize(result.case_costs); ++row)
    result.case_costs[row] = rows[row * row_width];
  for (const NodeId id : goal.costs ? graph.costs() : std::vector<NodeId>{}) {
    for (double& sum : result.costs.emplace_back(graph.node(id).shape.size())) {
      for (std::int64_t row = 0; row < cases; ++row) sum += rows[row * row_width];
      ++rows;
    }
  }
  for (const NodeId id : goal.outputs) {
    const int size = graph.node(id).shape.size();
    std::vector<float>& output = result.outputs.emplace_back(cases * size);
    for (std::int64_t row = 0; row < cases; ++row)
      std::copy_n(rows + row * row_width, size, output.data() + row * size);
    rows += size;
  }
  return result;
}

std::size_t memory_needed(const Graph& graph, const Settings& settings, std::span<const Goal> goals) {
  check_settings(settings);
  if (settings.device.is_gpu()) return memory_needed(graph, settings, goals, cuda::planned_gpu(settings));
  return store_bytes(graph, settings, goals) + cpu::memory_needed(graph, settings, goals);
}

std::size_t memory_needed(const Graph& graph, Settings settings, std::span<const Goal> goals,
                          const nvmatrix::GpuProperties& gpu) {
  settings.device.gpu = std::max(settings.device.gpu, 0);
  check_settings(settings);
  return (learns(goals) ? store_bytes(graph, settings, goals) : 0) +
         cuda::memory_needed(graph, settings, goals, gpu);
}

}  // namespace cudaconv
