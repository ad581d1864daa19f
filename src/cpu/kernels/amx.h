// `add_offset` and a batch's product on Intel's matrix registers. They load rows at a fixed stride
// only, so a group of rows is gathered first, and its products are added to their sums afterwards.
#pragma once

#include "cpu/kernels/batches.h"
#include "cpu/kernels/tile.h"

namespace sparseconv::cpu {
namespace {

constexpr int kSide = 16;  // a register holds this many rows of this many floats or pairs
constexpr int kGroup = 2 * kSide, kMostDepth = 128, kGatheredStride = kMostDepth + kSide;
static_assert(kSide == kLanes<float> && kBatchRows <= kMostDepth);

// Registers 0 to 3 hold a square of sums, 4 and 5 the rows, and 6 and 7 the weights.
alignas(64) constexpr struct {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {kSide, kSide, kSide, kSide, kSide, kSide, kSide, kSide};
} kTileShapes;

template <auto Kernel, class... Args>
void with_tiles(Args... args) {
  _tile_loadconfig(&kTileShapes);
  Kernel(args...);
  _tile_release();
}

// products = the gathered rows times one or, if `Wide`, two vectors' worth of a panel's columns
template <bool Wide>
SC_INLINE void multiply_group(const float* gathered, const float* panel, int64_t panel_width,
                              int64_t depth, float (*products)[kGroup]) {
  constexpr int64_t kRowBytes = kGatheredStride * sizeof(float);
  const int64_t panel_bytes = panel_width * sizeof(float);
  asm volatile("" ::: "memory");  // GCC does not know that a tile's load reads memory
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (int64_t d = 0; d < depth; d += kSide) {
    _tile_loadd(4, gathered + d, kRowBytes);
    _tile_loadd(6, panel + d * panel_width, panel_bytes);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(5, gathered + kSide * kGatheredStride + d, kRowBytes);
    _tile_dpbf16ps(2, 5, 6);
    if constexpr (Wide) {
      _tile_loadd(7, panel + d * panel_width + kSide, panel_bytes);
      _tile_dpbf16ps(1, 4, 7);
      _tile_dpbf16ps(3, 5, 7);
    }
  }
  _tile_stored(0, products[0], sizeof(*products));
  _tile_stored(2, products[kSide], sizeof(*products));
  if constexpr (Wide) {
    _tile_stored(1, products[0] + kSide, sizeof(*products));
    _tile_stored(3, products[kSide] + kSide, sizeof(*products));
  }
}

// Adds the product of gathered row r and rows [top, top + depth) of `weights` to `sums_of(r)`, for
// each r below `size`. `between(column)` is called before each square.
template <class SumsOf, class Between>
SC_INLINE void add_group(const float* gathered, int size, const float* weights, int64_t in,
                         int64_t top, int64_t depth, int64_t width, const SumsOf& sums_of,
                         const Between& between) {
  alignas(64) float products[kGroup][kGroup];
  for (int64_t column = 0; column < width; column += kGroup) {
    between(column);
    const int64_t first = column - column % kPanel<float>;
    const int64_t panel_width = least(kPanel<float>, width - first);
    const float* panel = weights + first * in + top * panel_width + column - first;
    with_constant<2>((width - column) / kSide, [&](auto vectors) {
      multiply_group<vectors.value == 2>(gathered, panel, panel_width, depth, products);
      for (int r = 0; r < size; ++r) {
        float* const to = sums_of(r) + column;
        for (int c = 0; c < vectors.value * kSide; c += kSide) {
          store(to + c, load(to + c) + load(products[r] + c));
        }
      }
    });
  }
}

// A last group's spare rows keep what they held, and their products are dropped.
void add_offset_in_tiles(const float* feats, int64_t in, const int32_t* sources,
                         const int32_t* present, int count, const float* weights, int64_t width,
                         float* sums) {
  alignas(64) float gathered[kGroup * kGatheredStride];
  for (int done = 0; done < count; done += kGroup) {
    const int size = int(least(kGroup, count - done));
    for (int64_t top = 0; top < in; top += kMostDepth) {
      const int64_t depth = least(kMostDepth, in - top);
      for (int r = 0; r < size; ++r) {
        const float* row = feats + sources[present[done + r]] * in + top;
        const float* next =
            feats + sources[present[least(done + kGroup + r, count - 1)]] * in + top;
        for (int64_t d = 0; d < depth; d += kSide) {
          store(gathered + r * kGatheredStride + d, load(row + d));
          host::prefetch<host::Cache::kSecond>(next + d);
        }
      }
      const auto sums_of = [&](int r) { return sums + present[done + r] * width; };
      add_group(gathered, size, weights, in, top, depth, width, sums_of, [](int64_t) {});
    }
  }
}

// Four perfect shuffles of the rows swap the four bits of a row's index with a column's.
SC_INLINE void transpose_square(const float* from, int64_t stride, float* to) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(kSide / 2));
  Vector<float> rows[2][kSide];
  SC_UNROLL_BY(16)
  for (int r = 0; r < kSide; ++r) rows[0][r] = load(from + r * stride);
  SC_UNROLL
  for (int round = 0; round < 4; ++round) {
    const Vector<float>* before = rows[round % 2];
    Vector<float>* after = rows[1 - round % 2];
    SC_UNROLL
    for (int r = 0; r < kSide / 2; ++r) {
      after[2 * r] = _mm512_permutex2var_ps(before[r], low, before[r + kSide / 2]);
      after[2 * r + 1] = _mm512_permutex2var_ps(before[r], high, before[r + kSide / 2]);
    }
  }
  SC_UNROLL_BY(16)
  for (int r = 0; r < kSide; ++r) store(to + r * kGatheredStride, rows[0][r]);
}

// As `InRegisters`. Here a group's rows are input channels, so the batch's features are transposed.
struct InTiles {
  static constexpr int kDepthStep = kSide;

  static int64_t tiles(int64_t in, int64_t width) {
    return steps(in, kGroup) * steps(width, kGroup);
  }

  template <class Between>
  static SC_INLINE void add(const Batch<float>& batch, float* sums, int64_t sums_stride,
                            const Between& between) {
    alignas(64) float group[kGroup * kGatheredStride];
    for (int64_t done = 0; done < batch.in; done += kGroup) {
      const int size = int(least(kGroup, batch.in - done));
      for (int r = 0; r < size; r += kSide) {
        for (int64_t d = 0; d < batch.depth; d += kSide) {
          transpose_square(batch.gathered + d * batch.stride + done + r, batch.stride,
                           group + r * kGatheredStride + d);
        }
      }
      const auto sums_of = [&](int r) { return sums + (done + r) * sums_stride; };
      add_group(group, size, batch.packed, batch.depth, 0, batch.depth, padded<float>(batch.used),
                sums_of, between);
    }
  }
};

}  // namespace
}  // namespace sparseconv::cpu
