// A few offsets' weight gradients over some rows. Here the sum runs over the pairs, so the tiles
// walk down the columns of a batch of them. While one batch is multiplied, the next is prefetched.
// The offsets take turns, so that each finds in cache the rows that the others have read.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/batches.h"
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
    std::memmove(rows_, rows_ + begin_, size() * sizeof(int32_t));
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
  for (int64_t c = 0; c < size; c += kLine<T>) host::prefetch<host::Cache::kSecond>(row + c);
}

// A multiplier adds a batch's product to `sums` [in, used], whose rows are `sums_stride` apart. It
// calls `between` before each of `tiles` parts of the work.
template <class T, class Product = PlainProduct>
struct InRegisters {
  static constexpr int kDepthStep = 1;

  static int64_t tiles(int64_t in, int64_t width) {
    return steps(in, kTileRows) * steps(width, kPanel<T>);
  }

  // A panel serves all its tiles while it is in cache.
  template <class Operands, class Between>
  static SC_INLINE void add(const Operands& batch, T* sums, int64_t sums_stride,
                            const Between& between) {
    for (int64_t first = 0; first < batch.used; first += kPanel<T>) {
      with_constant<kTileVectors>(steps(batch.used - first, kLanes<T>), [&](auto vectors) {
        constexpr int kVectors = vectors.value;
        for (int64_t done = 0; done < batch.in; done += tile_rows(batch.in - done)) {
          between(first);
          with_constant<kTileRows>(tile_rows(batch.in - done), [&](auto rows) {
            add_tile<T, rows.value, kVectors, Product>(
                batch.depth, [&](int r, int64_t d) { return batch.left(d, done)[r]; },
                [&](int64_t d) { return batch.right(d, first, kVectors * kLanes<T>); },
                [&](int r) { return sums + (done + r) * sums_stride + first; });
          });
        }
      });
    }
  }
};

template <class T, class Operands, class Multiplier = InRegisters<T>>
void weight_gradient_by(const Problem<T>& problem, const T* grad, Range offsets, Range rows,
                        Range channels, int64_t gathered_stride, T* scratch, T* sums) {
  using Element = typename Operands::Element;
  constexpr int kPairsInARow = sizeof(T) / sizeof(Element), kPairs = kPairsInARow * Operands::kRows;
  static_assert(Operands::kRows % Multiplier::kDepthStep == 0);
  const int64_t in = problem.in, used = channels.end - channels.begin, width = padded<T>(used);
  const int count = offsets.end - offsets.begin;
  if (in == 0) return;
  sums += channels.begin;
  for (int64_t c = 0; c < count * in; ++c) {
    std::memset(sums + c * problem.padded_out, 0, width * sizeof(T));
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

  Operands batch;
  batch.in = in, batch.used = used;
  batch.open(scratch, gathered_stride);
  const int64_t prefetches_per_tile = steps(kPairs, Multiplier::tiles(in, width));
  while (const int pairs = int(least(kPairs, queue->size()))) {
    T* const own = sums + (queue - queues) * in * problem.padded_out;
    batch.depth = steps(pairs, kPairsInARow * Multiplier::kDepthStep) * Multiplier::kDepthStep;
    batch.fill(pairs, feats_of, grad_of);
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

template <class T>
void weight_gradient(const Problem<T>& problem, const T* grad, Range offsets, Range rows,
                     Range channels, int64_t gathered_stride, T* scratch, T* sums) {
  const auto run = InPlace<T>::suits(problem) ? weight_gradient_by<T, InPlace<T>>
                                              : weight_gradient_by<T, OneByOne<T>>;
  run(problem, grad, offsets, rows, channels, gathered_stride, scratch, sums);
}

}  // namespace
}  // namespace sparseconv::cpu
