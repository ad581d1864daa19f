// Groups share products, in which each meets the others' channels with weights of zero. An infinity
// or a NaN would so become a NaN in other groups. Where there is one, this sums it again by itself.
#include "cuda/epilogue.cuh"

namespace sparseconv {
namespace {

constexpr int kMendingBlocks = 256;

// The weight between two channels at offset `k`, as `pack_weights` left it.
template <Product P>
__device__ float weight_of(const Packed& packed, int k, int in, int out) {
  constexpr int kStep = channel_step(P);
  const int panel = out / packed.width, column = Packed::channel_of(out % packed.width);
  const int chunk =
      k * packed.row_chunks + in / kStep * packed.chunks_of_step() - packed.first_chunk(panel);
  const uint4* vector =
      packed.of_panel(panel) + int64_t(chunk) * vectors_of_chunk(P, packed.width) + column;
  if constexpr (P != Product::kFloat32) {
    return reinterpret_cast<const Value<P>*>(vector)[in % kStep];
  } else {
    float sum = 0;
    for (int part = kLow; part >= kHigh; --part) {
      const auto* values = reinterpret_cast<const __nv_bfloat16*>(vector + part * packed.width);
      sum += float(values[in % 4 * 2 + in % kStep / 4]);
    }
    return sum;
  }
}

template <Product P>
__global__ void mend(const ImplicitGemm p, Links links, int channels) {
#if __CUDA_ARCH__ >= 800
  using T = Value<P>;
  await_earlier_kernels();
  if (!*p.has_nan) return;
  const Packed& packed = p.packed;
  const int64_t count = int64_t(p.rows.size()) * channels;
  for (int64_t index = thread_index(); index < count; index += kMendingBlocks * kBlock) {
    const int64_t row = index / channels, at = row * p.out.cols + index % channels;
    T& result = static_cast<T*>(p.out.data)[at];
    if (!isnan(float(result))) continue;
    const int out = index % channels, first = out / packed.group_out * packed.group_in;
    float sum = 0;
    for (int k = 0; k < p.offsets; ++k) {
      const int64_t source = links.table[k * int64_t(links.rows.capacity) + row];
      if (source < 0) continue;
      const T* feats = reinterpret_cast<const T*>(p.feats + source * p.first_chunks * kChunkBytes);
      for (int in = first; in < first + packed.group_in; ++in)
        sum = fmaf(feats[in], weight_of<P>(packed, k, in, out), sum);
    }
    const float added = p.residual ? float(static_cast<const T*>(p.residual)[at]) : 0;
    result =
        at_least(fmaf(sum, packed.scale[out], packed.shift[out]) + added, p.relu ? 0 : -INFINITY);
  }
#else
  __trap();
#endif
}

}  // namespace

void mend_groups(const ImplicitGemm& problem, Links links, int channels, Stream stream) {
  with_product(problem.packed.product, [&](auto product) {
    launch<mend<product()>>(Launch{kMendingBlocks, kBlock, stream}.early(), problem, links,
                            channels);
  });
}

}  // namespace sparseconv
