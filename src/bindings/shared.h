// The functions that both modules have.
#pragma once

#include "bindings/batches.h"
#include "bindings/operations.h"
#include "common/curves.h"
#include "common/dense.h"
#include "common/ops.h"

namespace sparseconv::bindings {

void define_runtime(py::module_& module);
void define_saved(py::module_& module);

template <class... Extra>
void define_shared(py::module_& module, const Extra&... extra) {
  find_scalar_types();
  module.def("hash_table_bytes", &hash_table_bytes);
  module.def("build_hash_table", &build_hash_table, extra...);
  module.def("cells_workspace_bytes", &cells_workspace_bytes);
  module.def("cells", &cells, extra...);
  using Steps = std::vector<int32_t>;
  using Sizes = std::vector<int64_t>;
  py::class_<Reach>(module, "Reach", py::module_local())
      .def(py::init<Array<const int64_t>, int, Steps, Steps, bool, Sizes>());
  module.def("reach_workspace_bytes", &reach_workspace_bytes);
  module.def("count_reached", &count_reached, extra...);
  module.def("write_reached", &write_reached, extra...);
  py::class_<Curve>(module, "Curve", py::module_local())
      .def(py::init<bool, Steps, Steps, uint32_t, int>());
  module.def("order_along", &with_context<order_along, Sites, const Curve&, Ptr<int64_t>>);
  py::class_<DenseLayout>(module, "DenseLayout", py::module_local())
      .def(py::init<int, Sizes, Sizes, Sizes, bool>());
  module.def("to_dense", &to_dense, extra...);
  module.def("from_dense", &from_dense, extra...);
  module.def("neighbours", &neighbours, extra...);
  module.def("transpose", &transpose, extra...);
  module.def("average_workspace_bytes", &average_workspace_bytes);
  module.def("average_weights", &average_weights, extra...);
  module.def("sddmm", &blas::sddmm, extra...);
  module.def("row_argmax", &row_argmax, extra...);
  module.def("route", &route, extra...);
  define_operations(module);
  define_runtime(module);
  define_saved(module);
}

}  // namespace sparseconv::bindings
