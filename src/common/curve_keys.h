// A site's place on a curve, as keys of up to 64 bits. Each device sorts by them in turn.
#pragma once

#include "common/curves.h"

namespace sparseconv {

template <int Dims>
struct CurveKey {
  const int32_t* coords;
  int32_t columns[Dims], steps[Dims];
  bool hilbert;
  uint32_t levels = 0;  // the digits that this key holds
  bool has_batch = false;
  int bits = 0;

  CurveKey(Sites sites, const Curve& curve) : coords(sites.coords), hilbert(curve.hilbert) {
    for (int i = 0; i < Dims; ++i) {
      columns[i] = 1 + curve.axes.at(i), steps[i] = curve.stride.at(curve.axes[i]);
    }
  }

  SC_HOST_DEVICE uint64_t operator()(int64_t row) const {
    const int32_t* site = coords + row * (1 + Dims);
    uint32_t cell[Dims];
    for (int i = 0; i < Dims; ++i) {
      int32_t at = site[columns[i]];
      if (steps[i] > 1) at = at / steps[i] - (at % steps[i] < 0);
      cell[i] = uint32_t(at) ^ 0x80000000u;
    }
    if (hilbert) to_hilbert(cell);
    uint64_t key = 0;
    int filled = 0;
    for (uint32_t left = levels; left; left &= left - 1) {
      const uint32_t bit = left & (0u - left);
      for (int i = Dims - 1; i >= 0; --i) key |= uint64_t((cell[i] & bit) != 0) << filled++;
    }
    return has_batch ? key | uint64_t(site[0]) << filled : key;
  }

  // Makes the Z order of `cell` its Hilbert order (Skilling, "Programming the Hilbert curve").
  static SC_HOST_DEVICE void to_hilbert(uint32_t (&cell)[Dims]) {
    for (int level = 31; level > 0; --level) {
      const uint32_t below = (1u << level) - 1;
      for (int i = 0; i < Dims; ++i) {
        const uint32_t reflected = below & (0u - (cell[i] >> level & 1));
        const uint32_t exchanged = (cell[0] ^ cell[i]) & (below ^ reflected);
        cell[0] ^= reflected | exchanged;
        cell[i] ^= exchanged;
      }
    }
    for (int i = 1; i < Dims; ++i) cell[i] ^= cell[i - 1];
    uint32_t parity = cell[Dims - 1] >> 1;  // at each level, that of all the digits above it
    for (int span = 1; span < 32; span *= 2) parity ^= parity >> span;
    for (int i = 0; i < Dims; ++i) cell[i] ^= parity;
  }
};

// Calls `sort(key, is_first)` for each key, least significant first. Most clouds need one.
template <class Sort>
void for_curve_keys(Sites sites, const Curve& curve, const Sort& sort) {
  with_width(sites.width, [&](auto width) {
    constexpr int kDims = decltype(width)::value - 1;
    uint32_t left = curve.levels;
    for (bool is_first = true, is_last = false; !is_last; is_first = false) {
      CurveKey<kDims> key(sites, curve);
      for (; left && key.bits + kDims <= 64; left &= left - 1) {
        key.levels |= left & (0u - left), key.bits += kDims;
      }
      is_last = !left && key.bits + curve.batch_bits <= 64;
      if (is_last && curve.batch_bits) key.has_batch = true, key.bits += curve.batch_bits;
      sort(key, is_first);
    }
  });
}

}  // namespace sparseconv
