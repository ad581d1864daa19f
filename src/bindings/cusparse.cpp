// The part of sparseconv.backends._cuda that drives cuSPARSE.
#include "bindings/vendor.h"
#include "cuda/cusparse_spgemm.h"

namespace sparseconv::bindings {

void define_cusparse(py::module_& module) {
  using namespace vendor;
  module.def("cusparse_version", &Cusparse::version);
  py::register_local_exception<InsufficientResources>(module, "InsufficientResourcesError",
                                                      PyExc_RuntimeError);
  define_plans<Cusparse>(module);
  py::class_<Spgemm>(module, "Spgemm")
      .def(py::init<Pattern, Vectors, Pattern, Vectors, int64_t, Ptr<int32_t>>())
      .def("estimate", &Spgemm::estimate)
      .def("compute", &Spgemm::compute)
      .def("entries", &Spgemm::entries)
      .def("copy", &Spgemm::copy);
}

}  // namespace sparseconv::bindings
