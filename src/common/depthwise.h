// Convolution of each channel by itself, which cpu/ and cuda/ both implement.
// Weights [offsets, channels], the bias and all sums have the accumulator's type.
#pragma once

#include "common/types.h"

namespace sparseconv {

// The weight gradient sums runs of this many rows, and then the runs in order. Its bits therefore
// depend on neither the number of threads nor the capacity.
constexpr int kDepthwiseRun = 2048;

inline size_t depthwise_gradient_bytes(Links links, Matrix out) {
  const int64_t runs = ceil_div(links.rows.capacity, kDepthwiseRun);
  return runs * out.rows * out.cols * size_of(out.dtype);
}

void depthwise(Matrix feats, Floats weight, Floats bias, Links links, Matrix out, Stream stream);

// Only for the CPU: a GPU's matrix products are quicker, even for a diagonal. Row k of `out` goes
// with row k of the table, mirrored or not.
void depthwise_gradient(Matrix feats, Matrix grad, Links links, Matrix out, Bytes workspace,
                        Stream stream);

}  // namespace sparseconv
