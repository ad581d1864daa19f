// Plans and executors. A program arrives as nested lists; see sparseconv/program/compiled.py.
#include "bindings/casters.h"
#include "runtime/executor.h"

namespace sparseconv::bindings {
namespace {

using namespace runtime;
using Values = std::vector<int>;
using Attributes = decltype(Step::attributes);
using Types = std::vector<std::tuple<int, int, int64_t, int>>;
using Steps = std::vector<std::tuple<std::string, Values, Values, Attributes>>;
using Stages = std::vector<std::tuple<Values, Steps, Values>>;

std::shared_ptr<Plan> new_plan(const Types& types, const Stages& stages, Values external,
                               Values constant, Values capacities, const Settings& settings,
                               Stream stream) {
  Program program{{}, {}, std::move(external), std::move(constant)};
  for (const auto& [kind, dtype, size, grid] : types)
    program.types.push_back({Kind(kind), DType(dtype), size, grid});
  for (const auto& [inputs, steps, outputs] : stages) {
    Stage& stage = program.stages.emplace_back(Stage{inputs, {}, outputs});
    for (const auto& [operation, from, to, attributes] : steps)
      stage.steps.push_back({operation, from, to, attributes});
  }
  return std::make_shared<Plan>(std::move(program), std::move(capacities), settings, stream);
}

std::vector<std::array<int, 3>> statuses_of(Executor& executor, Stream stream) {
  std::vector<std::array<int, 3>> all;
  for (const auto [kept, found, overflow] : executor.statuses(stream))
    all.push_back({kept, found, overflow});
  return all;
}

}  // namespace

void define_runtime(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  py::class_<Plan, std::shared_ptr<Plan>>(module, "ProgramPlan", py::module_local())
      .def(py::init(&new_plan))
      .def_readonly("arena_bytes", &Plan::arena_bytes)
      .def_readonly("constant_bytes", &Plan::constant_bytes)
      .def_readonly("grids", &Plan::grids)
      .def("offset", [](const Plan& plan, int value) { return plan.buffers.at(value).offset; });
  py::class_<Executor>(module, "Executor", py::module_local())
      .def(py::init<std::shared_ptr<Plan>, Bytes, Bytes>())
      .def("bind", &Executor::bind)
      .def("prepare", &Executor::prepare, without_gil)
      .def("write_sites", &Executor::write_sites)
      .def("write_features", &Executor::write_features)
      .def("run", py::overload_cast<int, Stream>(&Executor::run), without_gil)
      .def("statuses", &statuses_of, without_gil);
}

}  // namespace sparseconv::bindings
