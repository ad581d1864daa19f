// A sparse matrix times a dense one, on the GPU.
#pragma once

#include "common/blas.h"
#include "cuda/declarations.h"

namespace sparseconv::blas {

// Zero if the work was queued. Otherwise nothing was done, and this many bytes are needed.
using Shortfall = size_t;

// `values` has the accumulator's type. `dense` and `out` start on a 16-byte boundary.
Shortfall spmm(Pattern pattern, Vectors values, Matrices dense, Matrices out, Bytes workspace,
               Stream stream);

}  // namespace sparseconv::blas
