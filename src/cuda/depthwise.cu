// Depthwise convolution. Each sum has one writer and a fixed order.
#include "common/depthwise.h"
#include "common/numbers.h"
#include "cuda/runtime.cuh"

namespace sparseconv {
namespace {

constexpr int kInFlight = 4;

// A subwarp for each output row, with a thread for N channels. Its threads look at 32 offsets
// together, and then visit those that are present a few at a time.
template <class T, int N>
__global__ void __launch_bounds__(kBlock)
    convolve_channels(const T* feats, const Accumulator<T>* weight, const Accumulator<T>* bias,
                      Links links, int channels, int subwarp_bits, T* out) {
  using Sum = Accumulator<T>;
  const int threads = 1 << subwarp_bits, member = threadIdx.x & (threads - 1);
  const int64_t row = thread_index() >> subwarp_bits, pitch = links.rows.capacity;
  const int channel = (blockIdx.y * threads + member) * N;
  const bool has_row = row < links.rows.size(), is_used = has_row && channel < channels;
  Sum sums[N];
  for (int i = 0; i < N; ++i) sums[i] = bias && is_used ? bias[channel + i] : Sum(0);

  for (int first = 0; first < links.offsets; first += 32) {
    const int32_t* sources = links.table + first * pitch + row;
    const int count = has_row ? min(links.offsets - first, 32) : 0;
    unsigned present = 0;
#pragma unroll 4
    for (int k = member; k < count; k += threads) present |= unsigned(sources[k * pitch] >= 0) << k;
    for (int distance = 1; distance < threads; distance *= 2)
      present |= __shfl_xor_sync(kAllLanes, present, distance);

    while (is_used && present) {
      int ks[kInFlight];
      Vector<T, N> values[kInFlight];
#pragma unroll
      for (int j = 0; j < kInFlight; ++j, present &= present - 1) {
        ks[j] = __ffs(present) - 1;
        if (ks[j] >= 0)
          values[j] =
              Vector<T, N>::load(feats, int64_t(sources[ks[j] * pitch]) * channels + channel);
      }
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        if (ks[j] < 0) break;
        const int64_t k = links.mirrored ? links.offsets - 1 - first - ks[j] : first + ks[j];
        const auto factors = Vector<Sum, N>::load(weight, k * channels + channel);
        for (int i = 0; i < N; ++i) sums[i] = fma(Sum(values[j].at[i]), factors.at[i], sums[i]);
      }
    }
  }
  Vector<T, N> result;
  for (int i = 0; i < N; ++i) result.at[i] = T(sums[i]);
  if (is_used) result.store(out, row * channels + channel);
}

template <class T, int N>
void launch_channels(Matrix feats, Floats weight, Floats bias, Links links, Matrix out,
                     Stream stream) {
  using Sum = Accumulator<T>;
  int bits = 0;
  while (bits < 5 && N << bits < out.cols) ++bits;
  launch<convolve_channels<T, N>>(
      for_each(out.rows << bits, stream, ceil_div(out.cols, N << bits)),
      static_cast<const T*>(feats.data), static_cast<const Sum*>(weight.data),
      static_cast<const Sum*>(bias.data), links, out.cols, bits, static_cast<T*>(out.data));
}

bool is_aligned(Floats values) { return reinterpret_cast<uintptr_t>(values.data) % 16 == 0; }

}  // namespace

void depthwise(Matrix feats, Floats weight, Floats bias, Links links, Matrix out, Stream stream) {
  with_type(feats.dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kWide = 16 / sizeof(T);
    const bool is_wide =
        out.cols % kWide == 0 && is_aligned(feats) && is_aligned(weight) && is_aligned(out);
    (is_wide ? launch_channels<T, kWide> : launch_channels<T, 1>)(feats, weight, bias, links, out,
                                                                  stream);
  });
}

}  // namespace sparseconv
