// The module sparseconv.backends._rocm.
#include "bindings/vendor.h"
#include "rocm/rocsparse_api.h"

namespace sparseconv::bindings {

// This module does not link HIP, so Python makes the device current.
std::optional<void*> enter(int) { return {}; }
void leave(void*) noexcept {}

PYBIND11_MODULE(_rocm, module) {
  find_scalar_types();
  module.def("open", &vendor::Rocsparse::open);
  define_plans<vendor::Rocsparse>(module);
}

}  // namespace sparseconv::bindings
