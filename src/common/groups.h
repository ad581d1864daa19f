// Taking a convolution in groups apart.
#pragma once

#include "common/elementwise.h"

namespace sparseconv {

// With one input or one output channel a group, every product is between two single channels.
inline bool is_channelwise(Weights weight) {
  return weight.groups > 1 && (weight.in == 1 || weight.out == 1);
}

// Such weights as [offsets, groups, channels of a group].
inline Weights by_channel(Weights weight) {
  Weights view = weight.in > 1 ? weight.transposed() : weight;
  view.in = weight.groups, view.in_stride = weight.group_stride, view.groups = 1;
  return view;
}

// The CPU's depthwise kernels read no half types.
inline DType channelwise_type(DType dtype) { return kOnHost ? accumulator(dtype) : dtype; }

inline Matrix repeated(Matrix matrix, int copies, DType dtype, Context& context) {
  if (copies == 1) return padded(matrix, 1, dtype, context);
  const Matrix wider = context.matrix(matrix.used(), matrix.cols * copies, dtype);
  repeat_columns(matrix, wider, context);
  return wider;
}

}  // namespace sparseconv
