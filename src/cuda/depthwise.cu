// Depthwise convolution. Each sum has one writer and a fixed order.
#include "common/depthwise.h"
#include "common/numbers.h"
#include "cuda/runtime.cuh"

namespace sparseconv {
namespace {

constexpr int kWarp = 32;
constexpr int kWarps = kBlock / kWarp;

// A thread for N channels of one output row.
template <class T, int N>
__global__ void convolve_channels(const T* feats, const Accumulator<T>* weight,
                                  const Accumulator<T>* bias, Links links, int channels, T* out) {
  using Sum = Accumulator<T>;
  const int64_t first = thread_index() * N, row = first / channels, channel = first % channels;
  if (row >= links.rows.size()) return;
  Sum sums[N];
  for (int i = 0; i < N; ++i) sums[i] = bias ? bias[channel + i] : Sum(0);
  for (int64_t k = 0; k < links.offsets; ++k) {
    const int64_t source = links.table[k * links.rows.capacity + row];
    if (source < 0) continue;
    const int64_t offset = links.mirrored ? links.offsets - 1 - k : k;
    const auto values = Vector<T, N>::load(feats, source * channels + channel);
    const auto factors = Vector<Sum, N>::load(weight, offset * channels + channel);
    for (int i = 0; i < N; ++i) sums[i] = fma(Sum(values.at[i]), factors.at[i], sums[i]);
  }
  Vector<T, N> result;
  for (int i = 0; i < N; ++i) result.at[i] = T(sums[i]);
  result.store(out, first);
}

// A block for one run of rows (x), one offset (y) and a warp's width of channels (z). A warp reads
// 32 entries of the table at once and visits only those that name a row.
template <class T>
__global__ void sum_runs(const T* feats, const T* grad, Links links, int channels,
                         Accumulator<T>* parts) {
  using Sum = Accumulator<T>;
  __shared__ Sum by_warp[kWarps][kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int channel = blockIdx.z * kWarp + lane;
  const int begin = blockIdx.x * kDepthwiseRun;
  const int end = min(begin + kDepthwiseRun, links.rows.size());
  const int32_t* sources = links.table + int64_t(blockIdx.y) * links.rows.capacity;

  Sum sum = 0;
  for (int first = begin + warp * kWarp; first < end; first += kBlock) {
    const int mine = first + lane < end ? sources[first + lane] : -1;
    for (unsigned left = __ballot_sync(kAllLanes, mine >= 0); left; left &= left - 1) {
      const int next = __ffs(left) - 1;
      const int64_t source = __shfl_sync(kAllLanes, mine, next), row = first + next;
      if (channel < channels) {
        sum =
            fma(Sum(feats[source * channels + channel]), Sum(grad[row * channels + channel]), sum);
      }
    }
  }
  by_warp[warp][lane] = sum;
  __syncthreads();
  if (warp > 0 || channel >= channels) return;
  for (int other = 1; other < kWarps; ++other) sum += by_warp[other][lane];
  parts[(int64_t(blockIdx.x) * links.offsets + blockIdx.y) * channels + channel] = sum;
}

template <class Sum>
__global__ void join_runs(const Sum* parts, Rows rows, int64_t size, Sum* out) {
  const int64_t index = thread_index(), runs = ceil_div(rows.size(), kDepthwiseRun);
  if (index >= size) return;
  Sum sum = 0;
  for (int64_t run = 0; run < runs; ++run) sum += parts[run * size + index];
  out[index] = sum;
}

bool is_aligned(Floats values) { return reinterpret_cast<uintptr_t>(values.data) % 16 == 0; }

}  // namespace

void depthwise(Matrix feats, Floats weight, Floats bias, Links links, Matrix out, Stream stream) {
  with_type(feats.dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kWide = 16 / sizeof(T);
    const auto* values = static_cast<const T*>(feats.data);
    const auto* factors = static_cast<const Accumulator<T>*>(weight.data);
    const auto* shifts = static_cast<const Accumulator<T>*>(bias.data);
    auto* results = static_cast<T*>(out.data);
    const int64_t size = out.rows * out.cols;
    if (out.cols % kWide == 0 && is_aligned(feats) && is_aligned(weight) && is_aligned(out)) {
      launch<convolve_channels<T, kWide>>(for_each(size / kWide, stream), values, factors, shifts,
                                          links, out.cols, results);
    } else {
      launch<convolve_channels<T, 1>>(for_each(size, stream), values, factors, shifts, links,
                                      out.cols, results);
    }
  });
}

void depthwise_gradient(Matrix feats, Matrix grad, Links links, Matrix out, Bytes workspace,
                        Stream stream) {
  with_type(feats.dtype, [&](auto zero) {
    using T = decltype(zero);
    using Sum = Accumulator<T>;
    Sum* parts = reinterpret_cast<Sum*>(workspace.data);
    const dim3 grid(ceil_div(links.rows.capacity, kDepthwiseRun), links.offsets,
                    ceil_div(out.cols, kWarp));
    launch<sum_runs<T>>({grid, kBlock, stream}, static_cast<const T*>(feats.data),
                        static_cast<const T*>(grad.data), links, out.cols, parts);
    const int64_t size = out.rows * out.cols;
    launch<join_runs<Sum>>(for_each(size, stream), static_cast<const Sum*>(parts), links.rows, size,
                           static_cast<Sum*>(out.data));
  });
}

}  // namespace sparseconv
