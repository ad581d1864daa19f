// A few offsets' weight gradients over some rows. Here the sum runs over the pairs, so a batch of
// them is gathered first: the output gradients as a packed matrix, and the features as plain rows
// whose columns the tiles then walk down. While one batch is multiplied, the next is prefetched.
// The offsets take turns, so that each finds in cache the rows that the others have read.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/tile.h"

namespace sparseconv::cpu {
namespace {

// One offset's pairs, in the order of their output rows, listed at least two batches ahead.
template <int BatchPairs>
class PairQueue {
 public:
  void open(const int32_t* sources, Range rows) {
    sources_ = sources, unlisted_ = rows;
    pop(0);
  }

  int size() const { return end_ - begin_; }
  int row(int i) const { return rows_[begin_ + i]; }
  int source(int i) const { return sources_[row(i)]; }

  void pop(int count) {
    begin_ += count;
    if (size() >= 2 * BatchPairs) return;
    __builtin_memmove(rows_, rows_ + begin_, size() * sizeof(int32_t));
    end_ = size(), begin_ = 0;
    while (end_ < 2 * BatchPairs && unlisted_.begin < unlisted_.end) {
      const int stop = int(least(unlisted_.begin + kRowsAtOnce, unlisted_.end));
      end_ += list_present(sources_, {unlisted_.begin, stop}, rows_ + end_);
      unlisted_.begin = stop;
    }
  }

 private:
  static constexpr int kRowsAtOnce = 1024;

  const int32_t* sources_;
  Range unlisted_;
  int begin_ = 0, end_ = 0;
  int32_t rows_[2 * BatchPairs + kRowsAtOnce];
};

// The queue whose next row is the lowest. It is empty only if all are.
template <class Queue>
Queue* hindmost(Queue* queues, int count) {
  Queue* best = queues;
  for (Queue* other = queues + 1; other < queues + count; ++other) {
    if (other->size() && (!best->size() || other->row(0) < best->row(0))) best = other;
  }
  return best;
}

template <class T>
SC_INLINE void prefetch_row(const T* row, int64_t size) {
  for (int64_t c = 0; c < size; c += kLine<T>) __builtin_prefetch(row + c, 0, 2);
}

template <class T>
SC_INLINE void copy_row(const T* from, int64_t size, T* to) {
  int64_t c = 0;
  for (; c + kLanes<T> <= size; c += kLanes<T>) store(to + c, load(from + c));
  for (; c < size; ++c) to[c] = from[c];
}

// The operands of one product, with a row for each step of its sum.
template <class T>
struct Batch {
  T *gathered, *packed;  // [depth, in] with rows `stride` apart, and packed [depth, used]
  int64_t stride, depth, in, used;

  // Calls `write(first, size, to)` for each panel's part of row `d` of the packed matrix.
  template <class Write>
  SC_INLINE void for_panels(int64_t d, const Write& write) const {
    for (int64_t first = 0; first < used; first += kPanel<T>) {
      const int64_t size = least(kPanel<T>, used - first);
      write(first, size, packed + first * depth + d * padded<T>(size));
    }
  }
};

// Stands for an array of evenly spaced pointers.
template <class T>
struct Spaced {
  T* first;
  int64_t spacing;

  SC_INLINE T* operator[](int i) const { return first + i * spacing; }
};

// sums [in, used], with rows `sums_stride` apart, += the batch's product. `between` is called
// before each of `tiles` parts of the work. A panel serves all its tiles while it is in cache.
template <class T, class Product = PlainProduct>
struct InRegisters {
  static constexpr int kDepthStep = 1;

  static int64_t tiles(int64_t in, int64_t width) {
    return steps(in, kTileRows) * steps(width, kPanel<T>);
  }

  template <class Between>
  static SC_INLINE void add(const Batch<T>& batch, T* sums, int64_t sums_stride,
                            const Between& between) {
    for (int64_t first = 0; first < batch.used; first += kPanel<T>) {
      const T* const panel = batch.packed + first * batch.depth;
      with_constant<kTileVectors>(steps(batch.used - first, kLanes<T>), [&](auto vectors) {
        for (int64_t done = 0; done < batch.in; done += tile_rows(batch.in - done)) {
          between(first);
          with_constant<kTileRows>(tile_rows(batch.in - done), [&](auto rows) {
            add_tile<rows.value, decltype(vectors)::value, Product>(
                Spaced<T>{batch.gathered + done, 1}, batch.stride, panel, batch.depth,
                Spaced<T>{sums + done * sums_stride, sums_stride}, first);
          });
        }
      });
    }
  }
};

// Fills a batch with one pair to a row.
template <class T>
struct OneByOne {
  using Element = T;

  template <class Feats, class Grad>
  static SC_INLINE void fill(const Batch<T>& batch, int, const Feats& feats, const Grad& grad) {
    for (int d = 0; d < batch.depth; ++d) {
      copy_row(feats(d), batch.in, batch.gathered + d * batch.stride);
      batch.for_panels(d, [from = grad(d)](int64_t first, int64_t size, T* to) {
        pack_row(from + first, 1, size, to);
      });
    }
  }
};

template <class T, class Filler = OneByOne<T>, class Multiplier = InRegisters<T>>
void weight_gradient(const Problem<T>& problem, const T* grad, Range offsets, Range rows,
                     Range channels, int64_t gathered_stride, T* scratch, T* sums) {
  using Element = typename Filler::Element;
  constexpr int kPairsInARow = sizeof(T) / sizeof(Element), kPairs = kPairsInARow * kBatchRows;
  static_assert(kBatchRows % Multiplier::kDepthStep == 0);
  const int64_t in = problem.in, used = channels.end - channels.begin, width = padded<T>(used);
  const int count = offsets.end - offsets.begin;
  if (in == 0) return;
  sums += channels.begin;
  for (int64_t c = 0; c < count * in; ++c) {
    __builtin_memset(sums + c * problem.padded_out, 0, width * sizeof(T));
  }

  PairQueue<kPairs> queues[kMaxTaskOffsets];
  for (int k = 0; k < count; ++k) {
    queues[k].open(problem.table + (offsets.begin + k) * problem.rows, rows);
  }
  PairQueue<kPairs>* queue = hindmost(queues, count);
  const auto feats_of = [&](int pair) {
    return reinterpret_cast<const Element*>(problem.feats) + queue->source(pair) * in;
  };
  const auto grad_of = [&](int pair) {
    return reinterpret_cast<const Element*>(grad) + queue->row(pair) * problem.out + channels.begin;
  };
  const int64_t prefetches_per_tile = steps(kPairs, Multiplier::tiles(in, width));
  while (const int pairs = int(least(kPairs, queue->size()))) {
    const int64_t depth =
        steps(pairs, kPairsInARow * Multiplier::kDepthStep) * Multiplier::kDepthStep;
    const Batch<T> batch{
        scratch, scratch + kBatchRows * gathered_stride, gathered_stride, depth, in, used};
    T* const own = sums + (queue - queues) * in * problem.padded_out;
    Filler::fill(batch, pairs, feats_of, grad_of);
    queue->pop(pairs);
    queue = hindmost(queues, count);

    const int64_t upcoming = least(kPairs, queue->size());
    int next = 0;
    Multiplier::add(batch, own, problem.padded_out, [&](int64_t) {
      for (const int64_t stop = least(next + prefetches_per_tile, upcoming); next < stop; ++next) {
        prefetch_row(feats_of(next), in);
        prefetch_row(grad_of(next), used);
      }
    });
  }
}

}  // namespace
}  // namespace sparseconv::cpu
