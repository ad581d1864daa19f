// Rows of a matrix, in another order. common/kernels defines it for both devices.
#pragma once

#include "common/context.h"

namespace sparseconv {

// Row n of `to` becomes row `rows[n]` of `from`. Both have one type and one width.
void gather_rows(Matrix from, Ptr<const int64_t> rows, Matrix to, Stream stream);

}  // namespace sparseconv
