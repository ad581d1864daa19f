// Between features and a contiguous dense tensor. common/kernels defines both directions.
#pragma once

#include <vector>

#include "common/context.h"

namespace sparseconv {

// Site p is at (p - origin) / stride, in [samples, C, *shape] or [samples, *shape, C].
struct DenseLayout {
  int samples;
  std::vector<int64_t> shape, origin, stride;
  bool channels_last;
};

// Every other element becomes zero. A site that has no place is left out.
void to_dense(Matrix feats, Sites sites, const DenseLayout& layout, Floats dense, Stream stream);

// Its transpose. A site that has no place gets zeros.
void from_dense(Floats dense, Sites sites, const DenseLayout& layout, Matrix feats, Stream stream);

}  // namespace sparseconv
