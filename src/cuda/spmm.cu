// Row-segmented SpMM. A subwarp of threads owns a vector of one output row, and neighbouring
// subwarps own neighbouring vectors. There are no atomics, so the bits are the same on every run.
//
// So that a long row cannot hold the card up, the entries are also cut into equal runs. A first
// kernel sums each run that lies within one row, and that row then adds up its runs.
#include "cuda/spmm.h"

#include "cuda/scalars.cuh"

namespace sparseconv::blas {
namespace {

constexpr unsigned kRun = 128;
constexpr int kInFlight = 4;  // the rows of the operand that a thread reads at once
// Left to aim for more, the compiler saves registers by reading those rows one after another.
#if __CUDA_ARCH__ >= 800
constexpr int kBlocksAtOnce = 5;
#else
constexpr int kBlocksAtOnce = 4;
#endif

struct Product {
  Pattern pattern;
  Vectors values;
  Matrices dense, runs, out;
};

// A plain assignment would be split into a store for each number.
template <class T, int N>
__device__ void store_whole(const Vector<T, N>& vector, T* to) {
  if constexpr (sizeof(vector) % sizeof(uint4) == 0) {
    uint4 words[sizeof(vector) / sizeof(uint4)];
    memcpy(words, &vector, sizeof(vector));
    uint4* next = reinterpret_cast<uint4*>(to);
#pragma unroll
    for (const uint4& word : words) __stwb(next++, word);
  } else {
    vector.store(to, 0);
  }
}

// One thread's share of N sums.
template <class T, int N>
struct Sums {
  using Total = Vector<Accumulator<T>, N>;

  const Product& product;
  Subwarp subwarp;
  int64_t batch, column;
  Total total = {};

  __device__ Sums(const Product& product, Place place, Subwarp subwarp)
      : product(product),
        subwarp(subwarp),
        batch(place.batch()),
        column((place.x() >> subwarp.bits) * N) {}

  __device__ void add_entries(unsigned begin, unsigned end) {
    const Accumulator<T>* values = product.values.at<Accumulator<T>>(batch);
    const T* dense = product.dense.at<T>(batch) + column;
    const unsigned step = subwarp.size();
    for (unsigned first = begin + subwarp.member(); first < end; first += kInFlight * step) {
      int32_t cols[kInFlight];
      Accumulator<T> factors[kInFlight];
      Vector<T, N> rows[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const unsigned entry = first + i * step;
        cols[i] = entry < end ? product.pattern.cols[entry] : -1;
        factors[i] = entry < end ? values[entry] : Accumulator<T>{};
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        rows[i] =
            cols[i] < 0 ? Vector<T, N>{} : Vector<T, N>::load(dense, cols[i] * product.dense.cols);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
        for (int n = 0; n < N; ++n) {
          total.at[n] = multiply_add(factors[i], Accumulator<T>(rows[i].at[n]), total.at[n]);
        }
      }
    }
  }

  __device__ void add_runs(unsigned begin, unsigned end) {
    const Accumulator<T>* runs = product.runs.at<Accumulator<T>>(batch) + column;
#pragma unroll 2
    for (unsigned run = begin + subwarp.member(); run < end; run += subwarp.size()) {
      const Total part = Total::load(runs, run * product.runs.cols);
#pragma unroll
      for (int n = 0; n < N; ++n) total.at[n] = total.at[n] + part.at[n];
    }
  }

  template <class Out>
  __device__ void write(const Matrices& out, int64_t row) {
    if (subwarp.bits > 0) {
#pragma unroll
      for (int n = 0; n < N; ++n) total.at[n] = subwarp.sum(total.at[n]);
    }
    Vector<Out, N> result;
#pragma unroll
    for (int n = 0; n < N; ++n) result.at[n] = Out(total.at[n]);
    if (subwarp.member() == 0) store_whole(result, out.at<Out>(batch) + row * out.cols + column);
  }
};

template <class T, int N>
__global__ void __launch_bounds__(kBlock, kBlocksAtOnce)
    sum_runs(Place place, Product product, Subwarp subwarp) {
  Sums<T, N> sums(product, place, subwarp);
  const int64_t run = place.item();
  if (run >= product.runs.rows || sums.column >= product.runs.cols) return;
  const unsigned begin = unsigned(run) * kRun, end = begin + kRun;
  if (product.pattern.rows[begin] != product.pattern.rows[end - 1]) return;
  sums.add_entries(begin, end);
  sums.template write<Accumulator<T>>(product.runs, run);
}

template <class T, int N>
__global__ void __launch_bounds__(kBlock, kBlocksAtOnce)
    sum_rows(Place place, Product product, Subwarp subwarp) {
  Sums<T, N> sums(product, place, subwarp);
  const int64_t row = place.item();
  if (row >= product.out.rows || sums.column >= product.out.cols) return;
  unsigned begin = product.pattern.row_offsets[row];
  const unsigned end = product.pattern.row_offsets[row + 1];
  const unsigned first_run = ceil_div(begin, kRun), last_run = end / kRun;
  if (first_run < last_run) {
    sums.add_entries(begin, first_run * kRun);
    sums.add_runs(first_run, last_run);
    begin = last_run * kRun;
  }
  sums.add_entries(begin, end);
  sums.template write<T>(product.out, row);
}

// Subwarps grow until a sum's vectors fill a warp, while each member still has a few terms. A sum
// of many runs takes a whole warp for each vector, since there are few such sums.
Subwarp subwarp_for(int64_t terms, int64_t vectors) {
  Subwarp subwarp{0};
  while (subwarp.size() < 32 && 2 * kInFlight * subwarp.size() <= terms &&
         (subwarp.size() * vectors < 32 || terms >= 32 * kRun)) {
    ++subwarp.bits;
  }
  return subwarp;
}

}  // namespace

void spmm(Pattern pattern, Vectors values, Matrices dense, Matrices out, Context& context) {
  if (out.rows == 0) return;
  const int64_t count = pattern.num_entries / kRun;
  const Stream stream = context.stream;
  with_vector(out.type, out.cols, [&](auto zero, auto length) {
    using T = decltype(zero);
    constexpr int N = decltype(length)::value;
    void* sums = context.take<Accumulator<T>>(out.count * count * out.cols);
    if (context.is_dry) return;
    const Matrices runs{sums, values.type, out.count, count * out.cols, count, out.cols};
    const Product product{pattern, values, dense, runs, out};
    const int64_t vectors = out.cols / N;
    Subwarp subwarp = subwarp_for(kRun, vectors);
    launch_places<sum_runs<T, N>>(count, vectors << subwarp.bits, out.count, stream, product,
                                  subwarp);
    subwarp = subwarp_for(pattern.num_entries / out.rows, vectors);
    launch_places<sum_rows<T, N>>(out.rows, vectors << subwarp.bits, out.count, stream, product,
                                  subwarp);
  });
}

}  // namespace sparseconv::blas
