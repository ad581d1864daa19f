// Eager calls only queue work, so they keep the GIL: releasing it would cost more than they do.
#include "bindings/shared.h"
#include "bindings/vendor.h"
#include "cuda/declarations.h"
#include "cuda/spmm.h"
#include "cuda/targets.h"

namespace sparseconv::bindings {

// With one GPU there is nothing to go back to, and a thread needs only to be given its context.
std::optional<void*> enter(int device) {
  static const bool several = device_count() > 1;
  thread_local bool has_context = false;
  if (several) return enter_device(device);
  if (!has_context) enter_device(device);
  has_context = true;
  return {};
}

void leave(void* previous) noexcept { leave_device(previous); }

static py::object linear_now(py::handle backend, Input feats, Matrix weight, bool out_first,
                             Floats bias, const Settings& settings) {
  const Call call(backend);
  const Output out = call.matrix(feats, feats.rows, out_first ? int(weight.rows) : weight.cols);
  call.run(settings,
           [&](Context& context) { linear(feats, weight, out_first, bias, out.matrix, context); });
  return out.tensor;
}

}  // namespace sparseconv::bindings

PYBIND11_MODULE(_cuda, module) {
  using namespace sparseconv;
  bindings::define_shared(module);
  module.def("target", [](Stream stream) { return device_info(stream).target; });
  module.def("kernel_target", &kernel_target);
  module.attr("architectures") = SC_ARCHITECTURES;
  module.attr("toolkit") = SC_TOOLKIT;
  module.def("new_stream", &new_stream);
  module.def("linear", &bindings::linear_now);
  bindings::define_cusparse(module);
  module.def(
      "spmm",
      &bindings::with_context<blas::spmm, Pattern, blas::Vectors, blas::Matrices, blas::Matrices>);
}
