// Calls only queue work, so they keep the GIL: releasing it would cost more than they do.
#include "bindings/shared.h"
#include "bindings/vendor.h"
#include "cuda/declarations.h"
#include "cuda/spmm.h"

namespace sparseconv::bindings {

int enter_device(int device) {
  static const bool several = device_count() > 1;
  thread_local bool has_context = false;  // which cuSPARSE needs, and a new thread lacks
  const int previous = several ? current_device() : device;
  if (previous != device || !has_context) set_device(device);
  has_context = true;
  return previous == device ? -1 : previous;
}

void leave_device(int previous) { set_device(previous); }

}  // namespace sparseconv::bindings

PYBIND11_MODULE(_cuda, module) {
  using namespace sparseconv;
  namespace py = pybind11;
  bindings::define_shared(module);

  py::class_<Math>(module, "Math").def(py::init<int, bool>());
  module.attr("MAX_SORTED_OFFSETS") = kMaxSortedOffsets;
  module.def("target", [](Stream stream) { return device_info(stream).target; });
  module.def("new_stream", &new_stream);

  bindings::define_cusparse(module);
  module.def("spmm", &blas::spmm);
  module.def("pairs_bytes", &pairs_bytes);
  module.def("list_pairs", &list_pairs);
  module.def("gather_gemm_scatter", &gather_gemm_scatter);
  module.def("apply_epilogue", &apply_epilogue);
  module.def("weight_gradient", &weight_gradient);
  module.def("tiles_bytes", &tiles_bytes);
  module.def("sort_tiles", &sort_tiles);
  module.def("tile_width", &tile_width);
  module.def("implicit_gemm", &implicit_gemm);
  module.def("batch_norm", &batch_norm);
  module.def("normalise_again", &normalise_again);
  module.def("batch_norm_backward", &batch_norm_backward);
}
