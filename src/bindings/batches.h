// Reads a tensor as a blas::Batch. An axis beyond the batch's own is the first, and may be strided.
#pragma once

#include "bindings/casters.h"
#include "common/blas.h"

namespace sparseconv::bindings {

template <int Dims>
blas::Batch<Dims> read_batch(py::handle tensor) {
  blas::Batch<Dims> batch{address(tensor), type_of(tensor, blas::Scalar::kComplex128)};
  const auto take = [&](const auto& sizes) {
    batch.cols = sizes.back();
    if constexpr (Dims == 2) batch.rows = sizes[sizes.size() - 2];
    if (sizes.size() > Dims) batch.count = sizes[0];
  };
  const py::object sizes = SC_ATTR(tensor, "shape");
  if (py::len(sizes) == Dims) {
    take(integers<Dims>(sizes));
  } else {
    take(integers<Dims + 1>(sizes));
  }
  if (batch.count > 1) batch.stride = integers<Dims + 1>(SC_CALL(tensor, "stride"))[0];
  return batch;
}

}  // namespace sparseconv::bindings

namespace pybind11::detail {

template <int Dims>
struct type_caster<sparseconv::blas::Batch<Dims>> {
  PYBIND11_TYPE_CASTER(sparseconv::blas::Batch<Dims>, const_name("Tensor"));

  bool load(handle source, bool) {
    value = sparseconv::bindings::read_batch<Dims>(source);
    return true;
  }
};

}  // namespace pybind11::detail
