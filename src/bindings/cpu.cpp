// The module sparseconv.backends._cpu.
#include <string>
#include <vector>

#include "bindings/shared.h"
#include "bindings/torch_team.h"
#include "cpu/instruction_sets.h"
#include "cpu/spgemm.h"
#include "cpu/spmm.h"
#include "cpu/team.h"

namespace sparseconv::bindings {

std::optional<void*> enter(int) { return {}; }
void leave(void*) noexcept {}

PYBIND11_MODULE(_cpu, module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  define_shared(module, without_gil);
  module.def("spmm", &blas::spmm, without_gil);
  module.def("count_product", &blas::count_product, without_gil);
  module.def("spgemm", &blas::spgemm, without_gil);

  std::vector<std::string> names;
  std::vector<int> bfloat16_channels;
  for (const cpu::InstructionSet& set : cpu::instruction_sets()) {
    names.push_back(set.name);
    bfloat16_channels.push_back(set.bfloat16.channels);
  }
  module.attr("instruction_sets") = names;
  module.attr("bfloat16_channels") = bfloat16_channels;

  const py::object torch_module = py::module_::import("torch._C").attr("__file__");
  join_torch_team(py::module_::import("os").attr("fsencode")(torch_module).cast<std::string>());
  module.attr("has_openmp") = cpu::has_team();
}

}  // namespace sparseconv::bindings
