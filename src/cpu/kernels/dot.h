// Sums of products of real or complex numbers, and the SDDMM that is made of them.
// A complex number has two `Parts`, which lie side by side.
#pragma once

#include "cpu/kernels/tile.h"

namespace sparseconv::cpu {
namespace {

template <class T>
SC_INLINE Vector<T> swap_parts(Vector<T> vector) {
  Vector<T> swapped = {};
  SC_UNROLL_BY(16)
  for (int lane = 0; lane < kLanes<T>; ++lane) swapped[lane] = vector[lane ^ 1];
  return swapped;
}

// Each complex number of `vector`, times the imaginary unit.
template <class T>
SC_INLINE Vector<T> times_i(Vector<T> vector) {
  Vector<T> signs;
  SC_UNROLL_BY(16)
  for (int lane = 0; lane < kLanes<T>; ++lane) signs[lane] = lane % 2 ? 1 : -1;
  return signs * swap_parts<T>(vector);
}

// One number: a sum of products.
template <class T, int Parts>
struct Sum {
  T parts[Parts] = {};

  SC_INLINE void add(const T* a, const T* b) {
    if constexpr (Parts == 1) {
      parts[0] += a[0] * b[0];
    } else {
      parts[0] += a[0] * b[0] - a[1] * b[1];
      parts[1] += a[0] * b[1] + a[1] * b[0];
    }
  }

  SC_INLINE void write(T* out) const {
    for (int part = 0; part < Parts; ++part) out[part] = parts[part];
  }
};

// The same, a vector of products at a time.
template <class T, int Parts>
struct VectorSum {
  Vector<T> straight = {}, crossed = {};

  SC_INLINE void add(Vector<T> a, Vector<T> b) {
    straight = multiply_add(a, b, straight);
    if constexpr (Parts == 2) crossed = multiply_add(a, swap_parts<T>(b), crossed);
  }

  SC_INLINE Sum<T, Parts> total() const {
    T even, odd;
    fold(straight, even, odd);
    if constexpr (Parts == 1) {
      return {{even + odd}};
    } else {
      const T real = even - odd;
      fold(crossed, even, odd);
      return {{real, even + odd}};
    }
  }

 private:
  static SC_INLINE void fold(Vector<T> vector, T& even, T& odd) {
    T lanes[kLanes<T>];
    store(lanes, vector);
    SC_UNROLL
    for (int half = kLanes<T> / 2; half > 1; half /= 2) {
      SC_UNROLL
      for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
    }
    even = lanes[0], odd = lanes[1];
  }
};

template <class T, int Parts>
void sample(const SampledProduct<T>& product, Range entries, T* out) {
  const int64_t width = product.width, whole = width - width % kLanes<T>;
  for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
    const T* left = product.left + product.rows[entry] * width;
    const T* right = product.right + product.cols[entry] * width;
    // The columns jump about, so the processor cannot foresee their rows.
    const T* later = product.right + product.cols[least(entry + 8, entries.end - 1)] * width;
    for (int64_t c = 0; c < least(width, 8 * kLine<T>); c += kLine<T>) host::prefetch(later + c);
    Sum<T, Parts> sum;
    if (whole) {
      VectorSum<T, Parts> sums;
      for (int64_t c = 0; c < whole; c += kLanes<T>) sums.add(load(left + c), load(right + c));
      sum = sums.total();
    }
    for (int64_t c = whole; c < width; c += Parts) sum.add(left + c, right + c);
    sum.write(out + entry * Parts);
  }
}

template <class T>
void sddmm(const SampledProduct<T>& product, Range entries, T* out) {
  (product.is_complex ? sample<T, 2> : sample<T, 1>)(product, entries, out);
}

}  // namespace
}  // namespace sparseconv::cpu
