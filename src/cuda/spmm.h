// A sparse matrix times a dense one, on the GPU.
#pragma once

#include "common/blas.h"
#include "cuda/declarations.h"

namespace sparseconv::blas {

// `values` has the accumulator's type. `dense` and `out` start on a 16-byte boundary.
void spmm(Pattern pattern, Vectors values, Matrices dense, Matrices out, Context& context);

}  // namespace sparseconv::blas
