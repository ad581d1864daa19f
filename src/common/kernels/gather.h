// A gather of rows. It moves bits, so only a type's size matters.
#pragma once

#include "common/gather.h"
#include "common/kernels/vectors.h"

namespace sparseconv {
namespace {

// Each call moves N of a row's `halves`, which are 16 bits each.
template <int N>
struct GatherRows {
  const void* from;
  const int64_t* rows;
  void* to;
  int64_t halves;

  SC_DEVICE void operator()(int64_t row, int step) const {
    Vector<uint16_t, N>::load(from, rows[row] * halves + step * N)
        .store(to, row * halves + step * N);
  }
};

}  // namespace

void gather_rows(Matrix from, Ptr<const int64_t> rows, Matrix to, Stream stream) {
  const int halves = to.cols * (size_of(to.dtype) / 2);
  with_vector_width({halves}, {from.data, to.data}, [&](auto vector) {
    constexpr int N = decltype(vector)::value;
    for_elements(to.used(), halves / N, Context(stream, {}, nullptr),
                 GatherRows<N>{from.data, rows.data, to.data, halves});
  });
}

}  // namespace sparseconv
