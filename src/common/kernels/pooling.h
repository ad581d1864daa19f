// Each result has one writer, which visits its rows in a fixed order.
#pragma once

#include "common/kernels/vectors.h"
#include "common/pooling.h"

namespace sparseconv {
namespace {

SC_DEVICE bool is_max(Reduction reduction) { return reduction >= Reduction::kMax; }

// A reduction under way. `tally` counts its rows, or for a maximum is one more than the winner.
template <class Sum>
struct Partial {
  Sum value = 0;
  int32_t tally = 0;

  SC_DEVICE static Partial of(Reduction reduction, Sum value, int32_t row) {
    return {value, is_max(reduction) ? row + 1 : 1};
  }

  SC_DEVICE void add(Reduction reduction, Partial other) {
    if (!is_max(reduction)) {
      value += other.value, tally += other.tally;
      return;
    }
    const bool nan = value != value, other_nan = other.value != other.value;
    const bool tie = (nan && other_nan) || other.value == value;
    const bool wins = tie ? reduction == Reduction::kMaxByRow && other.tally < tally
                          : other_nan || other.value > value;
    if (other.tally && (wins || !tally)) *this = other;
  }

  SC_DEVICE Sum finish(Reduction reduction, int64_t row, int col, int cols, int32_t* kept) const {
    if (kept && is_max(reduction)) kept[row * cols + col] = tally - 1;
    if (kept && reduction == Reduction::kMean && col == 0) kept[row] = tally;
    return reduction == Reduction::kMean && tally ? value / tally : value;
  }
};

template <class T, int N>
struct Pool {
  const void* feats;
  Links links;
  Reduction reduction;
  Matrix out;
  int32_t* tally;

  SC_DEVICE void operator()(int64_t row, int step) const {
    using Sum = Accumulator<T>;
    Partial<Sum> partials[N];
    for (int64_t k = 0; k < links.offsets; ++k) {
      const int32_t source = links.table[k * links.rows.capacity + row];
      if (source < 0) continue;
      const auto values = Vector<T, N>::load(feats, int64_t(source) * out.cols + step * N);
      for (int i = 0; i < N; ++i)
        partials[i].add(reduction, Partial<Sum>::of(reduction, Sum(values.at[i]), source));
    }
    Vector<T, N> results;
    for (int i = 0; i < N; ++i)
      results.at[i] = T(partials[i].finish(reduction, row, step * N + i, out.cols, tally));
    results.store(out.data, row * out.cols + step * N);
  }
};

// The pooled rows that each input row went into: a transposed table, or the batch column.
struct Targets {
  const int32_t* table;
  int offsets;
  int64_t offset_stride, row_stride;
};

template <class T, int N>
struct PoolBackward {
  const void* grad;
  Targets targets;
  Reduction reduction;
  const int32_t* tally;
  Matrix out;

  SC_DEVICE void operator()(int64_t row, int step) const {
    using Sum = Accumulator<T>;
    Sum sums[N] = {};
    for (int k = 0; k < targets.offsets; ++k) {
      const int64_t target = targets.table[k * targets.offset_stride + row * targets.row_stride];
      if (target < 0) continue;
      const int64_t index = target * out.cols + step * N;
      const auto values = Vector<T, N>::load(grad, index);
      const Sum share = reduction == Reduction::kMean ? Sum(1) / tally[target] : 1;
      for (int i = 0; i < N; ++i) {
        if (!is_max(reduction) || tally[index + i] == row) sums[i] += share * Sum(values.at[i]);
      }
    }
    Vector<T, N> results;
    for (int i = 0; i < N; ++i) results.at[i] = T(sums[i]);
    results.store(out.data, row * out.cols + step * N);
  }
};

template <class T>
struct SpreadToTies {
  const void *feats, *maxima, *grad;
  Links transposed;
  Matrix out;

  SC_DEVICE void operator()(int64_t row, int col) const {
    using Sum = Accumulator<T>;
    const auto at = [&](const void* matrix, int64_t index) {
      return Sum(static_cast<const T*>(matrix)[index * out.cols + col]);
    };
    const Sum own = at(feats, row);
    Sum sum = 0;
    for (int64_t k = 0; k < transposed.offsets; ++k) {
      const int32_t target = transposed.table[k * transposed.rows.capacity + row];
      if (target >= 0 && at(maxima, target) == own) sum += at(grad, target);
    }
    static_cast<T*>(out.data)[row * out.cols + col] = T(sum);
  }
};

// Samples may come in any order. Each run of rows is reduced by itself into a partial result for
// every sample, and a second pass joins the runs.
template <class T>
struct PoolRuns {
  Matrix feats;
  Sites sites;
  Reduction reduction;
  int runs, samples;
  Partial<Accumulator<T>>* partials;  // [runs, samples, C]

  SC_DEVICE void operator()(int64_t run, int col) const {
    using Sum = Accumulator<T>;
    Partial<Sum>* own = partials + run * samples * feats.cols + col;
    for (int64_t sample = 0; sample < samples; ++sample) own[sample * feats.cols] = {};
    const int64_t rows = sites.rows.size(), end = rows * (run + 1) / runs;
    Partial<Sum> held;
    int64_t sample = 0;
    for (int64_t row = rows * run / runs; row < end; ++row) {
      if (const int next = sites.coords[row * sites.width]; next != sample) {
        own[sample * feats.cols] = held;
        sample = next, held = own[sample * feats.cols];
      }
      const Sum value = Sum(static_cast<const T*>(feats.data)[row * feats.cols + col]);
      held.add(reduction, Partial<Sum>::of(reduction, value, int32_t(row)));
    }
    own[sample * feats.cols] = held;
  }
};

template <class T>
struct JoinRuns {
  const Partial<Accumulator<T>>* partials;
  Reduction reduction;
  int runs;
  Matrix out;
  int32_t* tally;

  SC_DEVICE void operator()(int64_t sample, int col) const {
    Partial<Accumulator<T>> total;
    for (int64_t run = 0; run < runs; ++run)
      total.add(reduction, partials[(run * out.rows + sample) * out.cols + col]);
    static_cast<T*>(out.data)[sample * out.cols + col] =
        T(total.finish(reduction, sample, col, out.cols, tally));
  }
};

void spread(Matrix grad, Targets targets, Reduction reduction, const int32_t* tally, Matrix out,
            const Context& context) {
  with_type(out.dtype, [&](auto zero) {
    with_vector_width({out.cols}, {grad.data, out.data}, [&](auto vector) {
      constexpr int N = decltype(vector)::value;
      for_elements(out.used(), out.cols / N, context,
                   PoolBackward<decltype(zero), N>{grad.data, targets, reduction, tally, out});
    });
  });
}

}  // namespace

void pool(Matrix feats, Links links, Reduction reduction, Matrix out, int32_t* tally,
          const Context& context) {
  with_type(out.dtype, [&](auto zero) {
    with_vector_width({out.cols}, {feats.data, out.data}, [&](auto vector) {
      constexpr int N = decltype(vector)::value;
      for_elements(out.used(), out.cols / N, context,
                   Pool<decltype(zero), N>{feats.data, links, reduction, out, tally});
    });
  });
}

void pool_backward(Matrix grad, Links transposed, Reduction reduction, const int32_t* tally,
                   Matrix out, const Context& context) {
  const Targets targets{transposed.table, transposed.offsets, transposed.rows.capacity, 1};
  spread(grad, targets, reduction, tally, out, context);
}

void spread_to_ties(Floats feats, Floats maxima, Floats grad, Links transposed, Matrix out,
                    const Context& context) {
  with_type(out.dtype, [&](auto zero) {
    for_elements(out.used(), out.cols, context,
                 SpreadToTies<decltype(zero)>{feats.data, maxima.data, grad.data, transposed, out});
  });
}

void pool_samples(Matrix feats, Sites sites, Reduction reduction, Matrix out, int32_t* tally,
                  Context& context) {
  constexpr int kMostRuns = 256, kMostPartialRows = 8192;
  const int samples = int(out.rows);
  if (!samples) return;
  const int runs = std::clamp(kMostPartialRows / samples, 1, kMostRuns);
  with_type(out.dtype, [&](auto zero) {
    using T = decltype(zero);
    auto* partials = context.take<Partial<Accumulator<T>>>(size_t(runs) * samples * out.cols);
    for_elements({nullptr, runs}, out.cols, context,
                 PoolRuns<T>{feats, sites, reduction, runs, samples, partials});
    for_elements({nullptr, samples}, out.cols, context,
                 JoinRuns<T>{partials, reduction, runs, out, tally});
  });
}

void pool_samples_backward(Matrix grad, Sites sites, Reduction reduction, const int32_t* tally,
                           Matrix out, const Context& context) {
  spread(grad, {sites.coords, 1, 0, sites.width}, reduction, tally, out, context);
}

}  // namespace sparseconv
