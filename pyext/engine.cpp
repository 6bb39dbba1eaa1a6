// cudaconv/runtime/engine.h and schedule.h. Whatever may block runs without the GIL: the engine's own threads
// take it to find libraries, and the caller's other threads go on loading data.
#include "cudaconv/runtime/engine.h"

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include "cudaconv/cpu/memory.h"
#include "cudaconv/cuda/runtime/backend.h"
#include "pyext/bindings.h"
#include "pyext/holder.h"

namespace py = pybind11;
using namespace pybind11::literals;
using namespace cudaconv;

namespace {

using Floats = py::array_t<float, py::array::c_style | py::array::forcecast>;
using Text = const std::string&;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

struct PythonBatch {
  std::shared_ptr<const Batch> batch;
};

struct PythonResult {
  std::int64_t cases;
  std::vector<std::vector<double>> costs;
  std::vector<Floats> outputs;
  Floats case_costs;
};

// Without the GIL, something else must keep two Python threads from using one Engine together.
class PythonEngine {
 public:
  PythonEngine(Graph graph, const Settings& settings)
      : device_(settings.device), engine_(std::move(graph), settings) {}

  template <class Function>
  auto use(const Function& function) {
    owner_.check();
    const py::gil_scoped_release released;
    const std::scoped_lock lock(mutex_);
    return function(engine_);
  }

  [[nodiscard]] const Graph& graph() const { return engine_.graph(); }
  [[nodiscard]] nvmatrix::Device device() const { return device_; }

  // Under its own lock, so that a loading thread need not wait for another's finish().
  std::shared_ptr<const Batch> upload(const std::vector<std::optional<HostMatrix>>& matrices,
                                      std::optional<std::int64_t> share_of) {
    owner_.check();
    const py::gil_scoped_release released;
    const std::scoped_lock lock(upload_mutex_);
    return engine_.upload(matrices, share_of);
  }

 private:
  Owner owner_;
  nvmatrix::Device device_;
  Engine engine_;
  std::mutex mutex_;
  std::mutex upload_mutex_;
};

Settings make_settings(int minibatch, int gpu, Text precision, Text tier, int threads, bool debug,
                       std::optional<Ranks> ranks, bool tiled, std::optional<nvmatrix::GpuProperties> as_gpu,
                       bool exactly) {
  return {minibatch,
          {gpu < 0 ? -1 : gpu},
          named<Element>(precision),
          named<Tier>(tier),
          threads,
          debug,
          std::move(ranks),
          tiled,
          std::move(as_gpu),
          exactly};
}

Goal make_goal(Text mode, bool costs, std::vector<NodeId> outputs, std::vector<ParamId> resting,
               int variant) {
  return {named<Mode>(mode), costs, std::move(outputs), std::move(resting), variant};
}

Holder<PythonEngine> make_engine(Graph graph, const Settings& settings) {
  const py::gil_scoped_release released;
  return Holder<PythonEngine>(new PythonEngine(std::move(graph), settings));
}

Floats read_param(PythonEngine& self, ParamId param, Text part) {
  const bool exists = param >= 0 && std::cmp_less(param, self.graph().params().size());
  Floats values(static_cast<py::ssize_t>(exists ? self.graph().param(param).size() : 0));
  const std::span<float> span(values.mutable_data(), values.size());
  self.use([&](Engine& engine) { engine.read(param, named<Part>(part), span); });
  return values;
}

void write_param(PythonEngine& self, ParamId param, Text part, const Floats& values) {
  const std::span<const float> span(values.data(), values.size());
  self.use([&](Engine& engine) { engine.write(param, named<Part>(part), span); });
}

void set_rule(PythonEngine& self, ParamId param, float rate, float momentum, float decay, int cases,
              float square_momentum, float epsilon, const std::tuple<float, float, float>& polynomial,
              float average_keeps, const Floats& rates, std::vector<bool> rescales, const Floats& pulls) {
  const auto [a, b, c] = polynomial;
  Rule rule{rate,
            momentum,
            decay,
            cases,
            square_momentum,
            epsilon,
            a,
            b,
            c,
            average_keeps,
            {rates.data(), rates.data() + rates.size()},
            std::move(rescales),
            {pulls.data(), pulls.data() + pulls.size()}};
  self.use([&](Engine& engine) { engine.set_rule(param, std::move(rule)); });
}

// Replaces the array by a copy if its strides are not whole elements, as in a field of a record array.
HostMatrix to_matrix(py::array& array) {
  const bool is_bytes = py::isinstance<py::array_t<std::uint8_t>>(array);
  if (array.ndim() != 2 || !(is_bytes || py::isinstance<py::array_t<float>>(array))) {
    throw std::invalid_argument("a data matrix must have two dimensions and hold uint8 or float32");
  }
  const py::ssize_t size = array.itemsize();
  if (array.strides(0) % size != 0 || array.strides(1) % size != 0) array = array.attr("copy")();
  return {array.data(),
          is_bytes ? DataType::uint8 : DataType::float32,
          array.shape(0),
          array.shape(1),
          array.strides(0) / size,
          array.strides(1) / size};
}

// Keeps the matrix alive.
std::shared_ptr<void> memory_of(const nvmatrix::NVMatrix& matrix, const PythonEngine& engine,
                                std::size_t bytes) {
  if (matrix.device() != engine.device() || !matrix.is_dense() || matrix.size() * sizeof(float) < bytes)
    throw std::invalid_argument("a matrix must be dense, large enough, and on the engine's GPU");
  return {std::make_shared<nvmatrix::NVMatrix>(matrix), matrix.data()};
}

// Memory, and the type of its values, their cases and their features.
using Packed = std::tuple<nvmatrix::NVMatrix, std::string, std::int64_t, std::int64_t>;

HostMatrix to_matrix(const Packed& packed, const PythonEngine& engine) {
  const auto& [memory, element, cases, features] = packed;
  HostMatrix matrix{nullptr, named<DataType>(element), cases, features, features, 1};
  matrix.on_gpu = memory_of(memory, engine, matrix.bytes());
  return matrix;
}

Holder<PythonBatch> upload(PythonEngine& self,
                           std::vector<std::optional<std::variant<py::array, Packed>>> arrays,
                           std::optional<std::int64_t> share_of) {
  std::vector<std::optional<HostMatrix>> matrices;
  matrices.reserve(arrays.size());
  for (auto& array : arrays) {
    std::optional<HostMatrix>& matrix = matrices.emplace_back();
    if (!array) continue;
    const auto* packed = std::get_if<Packed>(&*array);
    matrix = packed != nullptr ? to_matrix(*packed, self) : to_matrix(std::get<py::array>(*array));
  }
  return Holder<PythonBatch>(new PythonBatch{self.upload(matrices, share_of)});
}

using Minibatches = std::optional<std::pair<std::int64_t, std::int64_t>>;

Pass make_pass(const Goal& goal, const Minibatches& minibatches) {
  Pass pass;
  pass.goal = goal;
  if (minibatches) std::tie(pass.first_minibatch, pass.end_minibatch) = *minibatches;
  return pass;
}

void rehearse(PythonEngine& self, const PythonBatch& batch, const Goal& goal, const Minibatches& minibatches,
              int queued) {
  self.use([&](Engine& engine) { engine.rehearse(batch.batch, make_pass(goal, minibatches), queued); });
}

void submit(PythonEngine& self, const PythonBatch& batch, const Goal& goal, std::uint64_t seed,
            std::uint64_t first_step, const std::optional<std::tuple<int, int, bool>>& view, bool shuffle,
            std::uint64_t epoch, std::uint64_t batch_number, const Minibatches& minibatches,
            const std::optional<nvmatrix::NVMatrix>& rows_to,
            const std::optional<py::array_t<int, py::array::c_style>>& order) {
  Pass pass = make_pass(goal, minibatches);
  if (order)
    pass.chosen_cases =
        std::make_shared<const std::vector<int>>(order->data(), order->data() + order->size());
  if (rows_to) {
    std::size_t width = 0;
    for (const NodeId id : returned_nodes(self.graph(), goal)) width += self.graph().node(id).shape.size();
    pass.rows_on_gpu = memory_of(*rows_to, self, batch.batch->cases * width * sizeof(float));
  }
  pass.seed = seed;
  pass.first_step = first_step;
  pass.shuffle = shuffle;
  pass.epoch = epoch;
  pass.batch_number = batch_number;
  if (view) pass.view = View{std::get<0>(*view), std::get<1>(*view), std::get<2>(*view)};
  self.use([&](Engine& engine) { engine.submit(batch.batch, pass); });
}

// The array takes over the vector's memory.
Floats to_array(std::vector<float> values, py::ssize_t rows) {
  auto owned = std::make_unique<std::vector<float>>(std::move(values));
  const py::capsule owner(owned.get(), [](void* vector) {
    std::default_delete<std::vector<float>>()(static_cast<std::vector<float>*>(vector));
  });
  const std::vector<float>* kept = owned.release();
  return Floats({rows, rows == 0 ? 0 : std::ssize(*kept) / rows}, kept->data(), owner);
}

PythonResult finish(PythonEngine& self) {
  Result result = self.use([](Engine& engine) { return engine.finish(); });
  PythonResult converted{result.cases,
                         std::move(result.costs),
                         {},
                         Floats(std::ssize(result.case_costs), result.case_costs.data())};
  for (auto& output : result.outputs) converted.outputs.push_back(to_array(std::move(output), result.cases));
  return converted;
}

std::vector<std::tuple<std::string, std::string, int>> planned_kernels(const Graph& graph,
                                                                       const Settings& settings,
                                                                       const Goal& goal,
                                                                       const nvmatrix::GpuProperties& gpu) {
  std::vector<std::tuple<std::string, std::string, int>> kernels;
  for (const cuda::Launch& launch : cuda::planned_launches(graph, settings, goal, gpu)) {
    if (launch.is_kernel()) kernels.emplace_back(launch.source.name, launch.source.text, launch.shared_bytes);
  }
  return kernels;
}

void bind_values(py::module_& module) {
  py::class_<Settings>(module, "Settings")
      .def(py::init(&make_settings), py::kw_only(), "minibatch"_a, "gpu"_a = -1, "precision"_a = "fp32",
           "tier"_a = "hopper", "threads"_a = 0, "debug"_a = false, "ranks"_a = py::none(), "tiled"_a = false,
           "as_gpu"_a = py::none(), "exactly"_a = false);
  py::class_<Goal>(module, "Goal")
      .def(py::init(&make_goal), "mode"_a, py::kw_only(), "costs"_a = true, "outputs"_a = py::tuple(),
           "resting"_a = py::tuple(), "variant"_a = 0);
  py::class_<PythonBatch, Holder<PythonBatch>>(module, "Batch")
      .def_property_readonly("cases", [](const PythonBatch& self) { return self.batch->cases; });
  py::class_<PythonResult>(module, "Result")
      .def_readonly("cases", &PythonResult::cases)
      .def_readonly("costs", &PythonResult::costs)
      .def_readonly("outputs", &PythonResult::outputs)
      .def_readonly("case_costs", &PythonResult::case_costs);
  py::class_<KernelProfile>(module, "KernelProfile")
      .def_readonly("name", &KernelProfile::name)
      .def_readonly("layers", &KernelProfile::layers)
      .def_readonly("microseconds", &KernelProfile::microseconds)
      .def_readonly("flops", &KernelProfile::flops)
      .def_readonly("bytes", &KernelProfile::bytes)
      .def_readonly("registers", &KernelProfile::registers)
      .def_readonly("stages", &KernelProfile::stages)
      .def_readonly("occupancy", &KernelProfile::occupancy);
}

}  // namespace

void bind_engine(py::module_& module) {
  bind_values(module);
  py::class_<PythonEngine, Holder<PythonEngine>>(module, "Engine")
      .def(py::init(&make_engine), "graph"_a, "settings"_a)
      .def("read", &read_param, "param"_a, "part"_a)
      .def("write", &write_param, "param"_a, "part"_a, "values"_a)
      .def("set_rule", &set_rule, "param"_a, py::kw_only(), "rate"_a, "momentum"_a, "decay"_a, "cases"_a = 0,
           "square_momentum"_a = 0.999F, "epsilon"_a = 1e-8F, "polynomial"_a = std::tuple(1.0F, 0.0F, 0.0F),
           "average_keeps"_a = 0.0F, "rates"_a = py::tuple(), "rescales"_a = py::tuple(),
           "pulls"_a = py::tuple())
      .def("upload", &upload, "matrices"_a, py::kw_only(), "share_of"_a = py::none())
      .def(
          "prepare",
          [](PythonEngine& self, const std::vector<Goal>& goals) {
            self.use([&](Engine& engine) { engine.prepare(goals); });
          },
          "goals"_a)
      .def("submit", &submit, "batch"_a, "goal"_a, py::kw_only(), "seed"_a = 0, "first_step"_a = 0,
           "view"_a = py::none(), "shuffle"_a = false, "epoch"_a = 0, "batch_number"_a = 0,
           "minibatches"_a = py::none(), "rows_to"_a = py::none(), "order"_a = py::none())
      .def("rehearse", &rehearse, "batch"_a, "goal"_a, py::kw_only(), "minibatches"_a = py::none(),
           "queued"_a = 1)
      .def("loss_scale",
           [](PythonEngine& self) { return self.use([](Engine& engine) { return engine.loss_scale(); }); })
      .def(
          "set_loss_scale",
          [](PythonEngine& self, std::optional<float> scale) {
            self.use([&](Engine& engine) { engine.set_loss_scale(scale); });
          },
          "scale"_a)
      .def("finish", &finish)
      .def(
          "describe",
          [](PythonEngine& self, const Goal& goal) {
            return self.use([&](Engine& engine) { return engine.describe(goal); });
          },
          "goal"_a)
      .def(
          "profile",
          [](PythonEngine& self, const PythonBatch& batch, const Goal& goal) {
            return self.use([&](Engine& engine) { return engine.profile(batch.batch, goal); });
          },
          "batch"_a, "goal"_a);

  module.def("free_host_bytes", &cpu::free_bytes);
  module.def(
      "planned_memory",
      [](const Graph& graph, const Settings& settings, const std::vector<Goal>& goals,
         const nvmatrix::GpuProperties& gpu) { return memory_needed(graph, settings, goals, gpu); },
      "graph"_a, "settings"_a, "goals"_a, "gpu"_a, WithoutGil());
  module.def(
      "describe_plan",
      [](const Graph& graph, const Settings& settings, const Goal& goal, const nvmatrix::GpuProperties& gpu) {
        return cuda::describe_plan(graph, settings, goal, gpu);
      },
      "graph"_a, "settings"_a, "goal"_a, "gpu"_a, WithoutGil());
  module.def(
      "compile_ahead",
      [](const Graph& graph, const Settings& settings, const std::vector<Goal>& goals, bool learns) {
        return Holder<nvmatrix::Compilation>(cuda::compile_ahead(graph, settings, goals, learns).release());
      },
      "graph"_a, "settings"_a, "goals"_a, "learns"_a, WithoutGil());
  module.def("planned_kernels", &planned_kernels, "graph"_a, "settings"_a, "goal"_a, "gpu"_a, WithoutGil());
}
