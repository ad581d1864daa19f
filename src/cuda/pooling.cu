// The weights of average pooling, and max pooling.
#include <thrust/iterator/constant_iterator.h>

#include <cub/device/device_reduce.cuh>
#include <cuda/std/functional>

#include "common/numbers.h"
#include "cuda/runtime.cuh"

namespace sparseconv {
namespace {

// The rows that have entries, and how many each has.
struct Runs {
  int32_t *rows, *lengths, *count;
  void* scratch = nullptr;
  size_t scratch_bytes = 0;

  Runs(Arena& arena, Pattern pattern)
      : rows(arena.take<int32_t>(pattern.num_rows)),
        lengths(arena.take<int32_t>(pattern.num_rows)),
        count(arena.take<int32_t>(1)) {
    reduce(pattern, nullptr);
    scratch = arena.take<std::byte>(scratch_bytes);
  }

  void reduce(Pattern pattern, cudaStream_t stream) {
    check(cub::DeviceReduce::ReduceByKey(scratch, scratch_bytes, pattern.rows, rows,
                                         thrust::constant_iterator<int32_t>(1), lengths, count,
                                         cuda::std::plus<int32_t>(), pattern.num_entries, stream));
  }
};

__global__ void invert_lengths(Pattern pattern, Runs runs, Floats values) {
  const int64_t entry = thread_index();
  if (entry >= pattern.num_entries) return;
  const int row = pattern.rows[entry];
  int run = 0;
  for (int last = *runs.count - 1; run < last;) {
    const int middle = run + (last - run) / 2;
    if (runs.rows[middle] < row) {
      run = middle + 1;
    } else {
      last = middle;
    }
  }
  set_element(values, entry, 1.0 / runs.lengths[run]);
}

template <class T>
struct Candidate {
  T value;
  int entry = -1;

  __device__ bool beats(const Candidate& other) const {
    if (entry < 0 || other.entry < 0) return entry >= 0;
    const bool nan = value != value, other_nan = other.value != other.value;
    if (nan != other_nan) return nan;
    return nan || value == other.value ? entry < other.entry : value > other.value;
  }
};

// `Lanes` neighbouring threads share the entries of one row and channel.
template <class T, int Lanes>
__global__ void find_winners(Pattern pattern, Matrix dense, int32_t* winners) {
  const int64_t index = thread_index() / Lanes;
  const int64_t row = index / dense.cols, channel = index % dense.cols;
  if (row >= pattern.num_rows) return;
  Candidate<Accumulator<T>> best{};
  const int64_t end = pattern.row_offsets[row + 1];
  for (int64_t entry = pattern.row_offsets[row] + threadIdx.x % Lanes; entry < end;
       entry += Lanes) {
    const T value =
        static_cast<T*>(dense.data)[int64_t(pattern.cols[entry]) * dense.cols + channel];
    const Candidate<Accumulator<T>> next{Accumulator<T>(value), int(entry)};
    if (next.beats(best)) best = next;
  }
  for (int distance = Lanes / 2; distance > 0; distance /= 2) {
    const Candidate<Accumulator<T>> other{__shfl_xor_sync(kAllLanes, best.value, distance),
                                          __shfl_xor_sync(kAllLanes, best.entry, distance)};
    if (other.beats(best)) best = other;
  }
  if (threadIdx.x % Lanes == 0) winners[index] = best.entry < 0 ? -1 : pattern.cols[best.entry];
}

template <class T>
__global__ void route_to_winners(Pattern transposed, const int32_t* winners, const T* grad,
                                 Matrix out) {
  const int64_t index = thread_index(), row = index / out.cols, channel = index % out.cols;
  if (row >= out.rows) return;
  Accumulator<T> sum = 0;
  for (int entry = transposed.row_offsets[row]; entry < transposed.row_offsets[row + 1]; ++entry) {
    const int64_t source = int64_t(transposed.cols[entry]) * out.cols + channel;
    if (winners[source] == row) sum += Accumulator<T>(grad[source]);
  }
  static_cast<T*>(out.data)[index] = T(sum);
}

}  // namespace

size_t average_workspace_bytes(Pattern pattern) { return bytes_of<Runs>(pattern); }

void average_weights(Pattern pattern, Floats values, Bytes workspace, Stream stream) {
  if (pattern.num_entries == 0) return;
  Runs runs = parts_of<Runs>(workspace, pattern);
  runs.reduce(pattern, native(stream));
  launch<invert_lengths>(for_each(pattern.num_entries, stream), pattern, runs, values);
}

void row_argmax(Pattern pattern, Matrix dense, Ptr<int32_t> winners, Stream stream) {
  const int64_t outputs = int64_t(pattern.num_rows) * dense.cols;
  with_type(dense.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (pattern.num_entries > 128ll * pattern.num_rows) {
      launch<find_winners<T, 32>>(for_each(32 * outputs, stream), pattern, dense, winners.data);
    } else {
      launch<find_winners<T, 1>>(for_each(outputs, stream), pattern, dense, winners.data);
    }
  });
}

void route(Pattern transposed, Ptr<const int32_t> winners, Matrix grad, Matrix out, Stream stream) {
  with_type(grad.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch<route_to_winners<T>>(for_each(out.rows * out.cols, stream), transposed, winners.data,
                                static_cast<const T*>(grad.data), out);
  });
}

}  // namespace sparseconv
