// The kernels of common/kernels, on the CPU's threads.
#include "common/context.h"
#include "cpu/parallel.h"

namespace sparseconv {

const bool kOnHost = true;

namespace {

constexpr int kVectorWidth = 1;  // the compiler vectorises the loop over a row instead

template <class Body>
void for_elements(Rows rows, int cols, const Context& context, const Body& body) {
  if (context.is_dry || !cols) return;
  constexpr int kElementsPerTask = 16 << 10;
  const auto run = [&](int64_t begin, int64_t end) {
    const Body own = body;  // a copy, so that the compiler knows that no store changes it
    for (int64_t row = begin; row < end; ++row) {
      for (int col = 0; col < cols; ++col) own(row, col);
    }
  };
  cpu::parallel_ranges(context.stream, int64_t(rows.size()), ceil_div(kElementsPerTask, cols), run);
}

}  // namespace
}  // namespace sparseconv

#include "common/kernels/activations.h"
#include "common/kernels/copies.h"
#include "common/kernels/dense.h"
#include "common/kernels/new_sites.h"
#include "common/kernels/octree.h"
#include "common/kernels/pooling.h"
