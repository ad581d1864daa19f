// The product of a few rows and a packed matrix, a tile of registers at a time.
#pragma once

#include "cpu/kernels/vector.h"

namespace sparseconv::cpu {
namespace {

// A tile's sums take three quarters of the registers, and its operands the rest.
constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;

template <class T>
constexpr int kPanel = kTileVectors * kLanes<T>;

template <class T>
constexpr int kLine = 64 / sizeof(T);

constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

constexpr int64_t steps(int64_t size, int64_t step) { return (size + step - 1) / step; }

template <class T>
constexpr int64_t padded(int64_t width) {
  return steps(width, kLanes<T>) * kLanes<T>;
}

// How many of the rows that are `left` go in the next tile. The last two tiles share theirs, since
// one of a few rows has too few sums to keep the multipliers busy.
constexpr int tile_rows(int64_t left) {
  return int(left <= kTileRows ? left : least((left + 1) / 2, kTileRows));
}

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls `body` with `count`, from 1 to Max, as a compile-time constant.
template <int Max, class Body>
SC_INLINE void with_constant(int64_t count, const Body& body) {
  if (count >= Max) return body(Constant<Max>{});
  if constexpr (Max > 1) with_constant<Max - 1>(count, body);
}

// Copies `width` elements, at most a panel's, and pads them with zeros to whole vectors.
template <class T>
SC_INLINE void pack_row(const T* from, int64_t stride, int64_t width, T* to) {
  if (stride == 1 && width == kPanel<T>) {
    SC_UNROLL
    for (int c = 0; c < kPanel<T>; c += kLanes<T>) store(to + c, load(from + c));
    return;
  }
  store(to + padded<T>(width) - kLanes<T>, Vector<T>{});
  for (int64_t c = 0; c < width; ++c) to[c] = from[c * stride];
}

template <class T>
void pack(const T* matrix, int64_t depth, int64_t width, int64_t depth_stride, int64_t width_stride,
          T* packed) {
  for (int64_t first = 0; first < width; first += kPanel<T>) {
    const int64_t count = least(kPanel<T>, width - first);
    for (int64_t d = 0; d < depth; ++d, packed += padded<T>(count)) {
      pack_row(matrix + d * depth_stride + first * width_stride, width_stride, count, packed);
    }
  }
}

struct PlainProduct {
  template <class T>
  static SC_INLINE Vector<T> add(T left, Vector<T> right, Vector<T> sums) {
    return multiply_add(broadcast(left), right, sums);
  }
};

// sums(r)[c] += the sum over d of left(r, d) * right(d)[c]
template <class T, int Rows, int Vectors, class Product, class Left, class Right, class Sums>
SC_INLINE void add_tile(int64_t depth, const Left& left, const Right& right, const Sums& sums) {
  Vector<T> tile[Rows][Vectors] = {};
  SC_UNROLL_BY(4)
  for (int64_t d = 0; d < depth; ++d) {
    Vector<T> row[Vectors];
    SC_UNROLL
    for (int v = 0; v < Vectors; ++v) row[v] = load(right(d) + v * kLanes<T>);
    SC_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const T factor = left(r, d);
      SC_UNROLL
      for (int v = 0; v < Vectors; ++v) tile[r][v] = Product::add(factor, row[v], tile[r][v]);
    }
  }
  SC_UNROLL
  for (int r = 0; r < Rows; ++r) {
    T* const to = sums(r);
    SC_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      store(to + v * kLanes<T>, load(to + v * kLanes<T>) + tile[r][v]);
    }
  }
}

// `add_tile` across a packed matrix [depth, width], padding included. `between(first)` is called
// before each panel: prefetches that are spread out like this hide behind the arithmetic.
template <int Rows, class Product = PlainProduct, class T, class Between>
SC_INLINE void add_product(const T* const* rows, const T* packed, int64_t depth, int64_t width,
                           T* const* sums, const Between& between) {
  for (int64_t first = 0; first < width; first += kPanel<T>) {
    between(first);
    with_constant<kTileVectors>((width - first) / kLanes<T>, [&](auto vectors) {
      constexpr int kWidth = vectors.value * kLanes<T>;
      add_tile<T, Rows, vectors.value, Product>(
          depth, [=](int r, int64_t d) { return rows[r][d]; },
          [=](int64_t d) { return packed + first * depth + d * kWidth; },
          [=](int r) { return sums[r] + first; });
    });
  }
}

}  // namespace
}  // namespace sparseconv::cpu
