// Some rows of a sparse matrix times a dense one.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/dot.h"
#include "cpu/kernels/tile.h"

namespace sparseconv::cpu {
namespace {

// Calls `body(begin, end, result)` with each row's share of `entries`.
template <class T, class Body>
SC_INLINE void each_row(const SparseProduct<T>& product, Range rows, Range entries, T* out,
                        const Body& body) {
  const int32_t* starts = product.row_offsets;
  for (int row = rows.begin; row < rows.end; ++row, out += product.width) {
    body(int64_t(starts[row] > entries.begin ? starts[row] : entries.begin),
         least(starts[row + 1], entries.end), out);
  }
}

// One column: the vectors run along a row's entries.
template <class T, int Parts>
void multiply_column(const SparseProduct<T> product, Range rows, Range entries, T* out) {
  constexpr int kNumbers = kLanes<T> / Parts;
  each_row(product, rows, entries, out, [&](int64_t entry, int64_t end, T* result) {
    const auto operand = [&](int64_t e) {
      return product.dense + int64_t(product.cols[e]) * Parts;
    };
    Sum<T, Parts> sum;
    if (end - entry >= 2 * kNumbers) {
      VectorSum<T, Parts> sums;
      for (; end - entry >= kNumbers; entry += kNumbers) {
        Vector<T> gathered;
        SC_UNROLL_BY(16)
        for (int lane = 0; lane < kLanes<T>; ++lane) {
          gathered[lane] = operand(entry + lane / Parts)[lane % Parts];
        }
        sums.add(load(product.values + entry * Parts), gathered);
      }
      sum = sums.total();
    }
    for (; entry < end; ++entry) sum.add(product.values + entry * Parts, operand(entry));
    sum.write(result);
  });
}

// Too few columns to fill a vector.
template <class T, int Parts, int Columns>
void multiply_narrow(const SparseProduct<T> product, Range rows, Range entries, T* out) {
  each_row(product, rows, entries, out, [&](int64_t entry, int64_t end, T* result) {
    Sum<T, Parts> sums[Columns];
    for (; entry < end; ++entry) {
      const T* row = product.dense + product.cols[entry] * product.width;
      for (int c = 0; c < Columns; ++c)
        sums[c].add(product.values + entry * Parts, row + c * Parts);
    }
    for (int c = 0; c < Columns; ++c) sums[c].write(result + c * Parts);
  });
}

// Some whole vectors of one row, from `first` on. Each part of the values has sums of its own, so
// that complex numbers are shuffled once a row and not once an entry.
template <class T, int Parts, int Vectors>
SC_INLINE void multiply_strip(const SparseProduct<T>& product, int64_t entry, int64_t end,
                              int64_t first, T* result) {
  Vector<T> sums[Parts][Vectors] = {};
  for (; entry < end; ++entry) {
    const T* row = product.dense + first + product.cols[entry] * product.width;
    SC_UNROLL
    for (int part = 0; part < Parts; ++part) {
      const Vector<T> value = broadcast(product.values[entry * Parts + part]);
      SC_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        sums[part][v] = multiply_add(value, load(row + v * kLanes<T>), sums[part][v]);
      }
    }
  }
  SC_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    if constexpr (Parts == 2) sums[0][v] += times_i<T>(sums[1][v]);
    store(result + first + v * kLanes<T>, sums[0][v]);
  }
}

template <int Parts>
constexpr int kStripVectors = 8 / Parts;

// Rows of full strips and then one of `Last` vectors. Each is finished before the next, so that
// memory is written in order.
template <class T, int Parts, int Last>
void multiply_wide(const SparseProduct<T> product, Range rows, Range entries, T* out) {
  const int64_t width = product.width, whole = width - width % kLanes<T>;
  const int64_t last = whole - Last * kLanes<T>;
  each_row(product, rows, entries, out, [&](int64_t begin, int64_t end, T* result) {
    for (int64_t first = 0; first < last; first += kStripVectors<Parts> * kLanes<T>) {
      multiply_strip<T, Parts, kStripVectors<Parts>>(product, begin, end, first, result);
    }
    multiply_strip<T, Parts, Last>(product, begin, end, last, result);
    // This vector overlaps the one before, and gives the shared columns the same bits again.
    if (whole < width) multiply_strip<T, Parts, 1>(product, begin, end, width - kLanes<T>, result);
  });
}

template <class T, int Parts>
void multiply_rows(const SparseProduct<T>& product, Range rows, Range entries, T* out) {
  const int64_t width = product.width, vectors = width / kLanes<T>;
  if (width == Parts) return multiply_column<T, Parts>(product, rows, entries, out);
  if (vectors == 0) {
    return with_constant<kLanes<T> / Parts>(width / Parts, [&](auto columns) {
      multiply_narrow<T, Parts, columns.value>(product, rows, entries, out);
    });
  }
  with_constant<kStripVectors<Parts>>((vectors - 1) % kStripVectors<Parts> + 1, [&](auto last) {
    multiply_wide<T, Parts, last.value>(product, rows, entries, out);
  });
}

template <class T>
void spmm(const SparseProduct<T>& product, Range rows, Range entries, T* out) {
  (product.is_complex ? multiply_rows<T, 2> : multiply_rows<T, 1>)(product, rows, entries, out);
}

}  // namespace
}  // namespace sparseconv::cpu
