// The operands of a weight gradient's products: the features and output gradients of some pairs.
//
// A batch has a row for each step of the sum, `depth` in all. `fill` takes the pairs. Then
// `left(d, c)` is row d of the features from channel c on, and `right(d, first, width)` that of the
// gradients, in the panel that starts at channel `first`.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/tile.h"

namespace sparseconv::cpu {
namespace {

template <class T>
SC_INLINE void copy_row(const T* from, int64_t size, T* to) {
  int64_t c = 0;
  for (; c + kLanes<T> <= size; c += kLanes<T>) store(to + c, load(from + c));
  for (; c < size; ++c) to[c] = from[c];
}

// Holds copies: the features as plain rows, and the gradients as a packed matrix.
template <class T>
struct Batch {
  static constexpr int kRows = kBatchRows;

  T *gathered, *packed;  // [depth, in] with rows `stride` apart, and packed [depth, used]
  int64_t stride, depth, in, used;

  void open(T* scratch, int64_t gathered_stride) {
    gathered = scratch, stride = gathered_stride, packed = scratch + kRows * stride;
  }

  SC_INLINE const T* left(int64_t d, int64_t c) const { return gathered + d * stride + c; }
  SC_INLINE T* right(int64_t d, int64_t first, int64_t width) const {
    return packed + first * depth + d * width;
  }

  // Calls `write(first, size, to)` for each panel's part of row `d` of the packed matrix.
  template <class Write>
  SC_INLINE void for_panels(int64_t d, const Write& write) const {
    for (int64_t first = 0; first < used; first += kPanel<T>) {
      const int64_t size = least(kPanel<T>, used - first);
      write(first, size, right(d, first, padded<T>(size)));
    }
  }
};

// Copies one pair to each row of a batch.
template <class T>
struct OneByOne : Batch<T> {
  using Element = T;

  template <class Feats, class Grad>
  SC_INLINE void fill(int, const Feats& feats, const Grad& grad) {
    for (int d = 0; d < this->depth; ++d) {
      copy_row(feats(d), this->in, this->gathered + d * this->stride);
      this->for_panels(d, [from = grad(d)](int64_t first, int64_t size, T* to) {
        pack_row(from + first, 1, size, to);
      });
    }
  }
};

// Leaves the pairs where they lie. Copying them would cost a narrow layer up to a third more.
template <class T>
struct InPlace {
  using Element = T;
  static constexpr int kRows = 64;

  // A row of 16 vectors has enough arithmetic to repay a copy, and such rows crowd a cache's sets.
  static bool suits(const Problem<T>& problem) {
    constexpr int64_t kWide = 16 * kLanes<T>;
    return problem.in < kWide && problem.out < kWide && problem.out == problem.padded_out;
  }

  int64_t depth, in, used;
  const T *feats_rows[kRows], *grad_rows[kRows];

  void open(T*, int64_t) {}

  template <class Feats, class Grad>
  SC_INLINE void fill(int, const Feats& feats, const Grad& grad) {
    for (int d = 0; d < depth; ++d) feats_rows[d] = feats(d), grad_rows[d] = grad(d);
  }

  SC_INLINE const T* left(int64_t d, int64_t c) const { return feats_rows[d] + c; }
  SC_INLINE const T* right(int64_t d, int64_t first, int64_t) const { return grad_rows[d] + first; }
};

}  // namespace
}  // namespace sparseconv::cpu
