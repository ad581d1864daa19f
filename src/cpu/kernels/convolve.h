// One block of a convolution's output. For each offset, the rows that have a neighbour there are
// multiplied a tile at a time, straight from where they lie: nothing is gathered, and no zeros are
// multiplied. The next tile's rows are prefetched, so their order in memory matters little.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/tile.h"

namespace sparseconv::cpu {
namespace {

// Adds feats[sources[i]] times `weights` to row i of `sums`, for each i in `present`.
template <class T, class Product = PlainProduct>
void add_offset(const T* feats, int64_t in, const int32_t* sources, const int32_t* present,
                int count, const T* weights, int64_t width, T* sums) {
  // Each panel prefetches its share of the next tile's inputs, and its own part of their sums.
  const int64_t share = kLine<T> * steps(in, steps(width, kPanel<T>) * kLine<T>);
  const T* inputs[2 * kTileRows];  // this tile's rows, then the next one's
  T* outputs[2 * kTileRows];
  const auto advance = [&](int next) {
    SC_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      const int row = present[least(next + r, count - 1)];
      inputs[kTileRows + r] = feats + sources[row] * in;
      outputs[kTileRows + r] = sums + row * width;
    }
  };
  // Unless it is inlined, GCC takes a function that only prefetches for one with no effect.
  const auto prefetch = [&](int64_t first) SC_INLINE_LAMBDA {
    const int64_t begin = first / kPanel<T> * share, end = least(begin + share, in);
    for (int64_t c = begin; c < end; c += kLine<T>) {
      SC_UNROLL
      for (int r = 0; r < kTileRows; ++r) host::prefetch(inputs[kTileRows + r] + c);
    }
    for (int64_t c = first; c < least(first + kPanel<T>, width); c += kLine<T>) {
      SC_UNROLL
      for (int r = 0; r < kTileRows; ++r) host::prefetch(outputs[kTileRows + r] + c);
    }
  };

  advance(0);
  for (int done = 0; done < count;) {
    SC_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      inputs[r] = inputs[kTileRows + r], outputs[r] = outputs[kTileRows + r];
    }
    const int size = tile_rows(count - done);
    advance(done += size);
    with_constant<kTileRows>(size, [&](auto rows) {
      add_product<rows.value, Product>(inputs, weights, in, width, outputs, prefetch);
    });
  }
}

template <class T>
SC_INLINE void finish_row(const Finish<T> finish, const T* sums, int64_t start, Range channels,
                          T* __restrict out) {
  for (int c = channels.begin; c < channels.end; ++c) {
    T value = (sums[c - channels.begin] - finish.centre[c]) * finish.scale[c] + finish.shift[c];
    if (finish.residual) value += finish.residual[start + c];
    out[start + c] = finish.relu && value < 0 ? 0 : value;  // NaN passes
  }
}

template <class T, auto AddOffset = add_offset<T>>
void convolve(const Problem<T>& problem, const T* weights, const Finish<T>& finish, Range rows,
              Range channels, T* sums, T* out) {
  const int size = rows.end - rows.begin;
  const int64_t width = padded<T>(channels.end - channels.begin);
  std::memset(sums, 0, size * width * sizeof(T));

  int32_t present[kMaxBlockRows];
  for (int64_t k = 0; k < problem.offsets; ++k) {
    const int32_t* sources = problem.table + k * problem.rows + rows.begin;
    const int count = list_present(sources, {0, size}, present);
    if (count == 0) continue;
    const T* strip = weights + (k * problem.padded_out + channels.begin) * problem.in;
    AddOffset(problem.feats, problem.in, sources, present, count, strip, width, sums);
  }

  for (int row = rows.begin; row < rows.end; ++row, sums += width) {
    finish_row(finish, sums, row * problem.out, channels, out);
  }
}

}  // namespace
}  // namespace sparseconv::cpu
