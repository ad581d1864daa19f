// The kernels of common/kernels, with a GPU thread for each element.
#include "cuda/runtime.cuh"

namespace sparseconv {

const bool kOnHost = false;

namespace {

constexpr int kVectorWidth = 8;

template <class Body>
__global__ void __launch_bounds__(kBlock) each_element(Rows rows, int cols, const Body body) {
  await_earlier_kernels();
  const int64_t index = thread_index();
  const int64_t row = index >> 32 ? index / cols : uint32_t(index) / uint32_t(cols);
  if (row < rows.size()) body(row, int(index - row * cols));
}

template <class Body>
void for_elements(Rows rows, int cols, const Context& context, const Body& body) {
  if (context.is_dry) return;
  launch<each_element<Body>>(for_each(int64_t(rows.capacity) * cols, context.stream).early(), rows,
                             cols, body);
}

}  // namespace
}  // namespace sparseconv

#include "common/kernels/activations.h"
#include "common/kernels/copies.h"
#include "common/kernels/dense.h"
#include "common/kernels/new_sites.h"
#include "common/kernels/octree.h"
#include "common/kernels/pooling.h"
