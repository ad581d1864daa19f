// Rows in the order of a space-filling curve. sparseconv/backends/contract.py defines the curves.
#pragma once

#include <vector>

#include "common/context.h"

namespace sparseconv {

// A site's place on the curve is its batch index, and then a digit for each bit of its cell, with
// one bit for each axis. Only the digits in `levels` are compared. It must have the highest bit in
// which any two cells differ, and `batch_bits` must hold every batch index.
struct Curve {
  bool hilbert;
  std::vector<int32_t> axes, stride;
  uint32_t levels;
  int batch_bits;
};

// It sorts every row up to the capacity, so `sites` may have no count.
void order_along(Sites sites, const Curve& curve, Ptr<int64_t> order, Context& context);

}  // namespace sparseconv
