#include <cutlass/tfloat32.h>

#include "common/numbers.h"
#include "cuda/packed.cuh"

namespace sparseconv {
namespace {

// Tensor cores would cut a float down to TF32, and so shrink every product a little.
template <class T>
__device__ T rounded(float value) {
  if constexpr (std::is_same_v<T, float>) return float(cutlass::tfloat32_t(value));
  return T(value);
}

template <class T, class Source>
__global__ void pack(Weights weight, bool mirrored, Epilogue epilogue, Packed packed) {
  constexpr int kValues = kChunkBytes / sizeof(T);
  await_earlier_kernels();
  const int chunk = thread_index() / packed.width, column = thread_index() % packed.width;
  if (chunk >= packed.chunks) return;
  const int panel = blockIdx.y, out = panel * packed.width + Packed::channel_of(column);
  const int k = chunk / packed.row_chunks, in = chunk % packed.row_chunks * kValues;
  const bool real = k < weight.offsets && out < weight.out;
  const Source* source = static_cast<const Source*>(weight.data) + out * weight.out_stride +
                         (mirrored ? weight.offsets - 1 - k : k) * weight.offset_stride;
  Vector<T, kValues> values;
#pragma unroll
  for (int i = 0; i < kValues; ++i) {
    const bool present = real && in + i < weight.in;
    values.at[i] = rounded<T>(present ? float(source[(in + i) * weight.in_stride]) : 0.f);
  }
  values.store(packed.weights + (int64_t(panel) * packed.chunks + chunk) * packed.width + column,
               0);
  if (chunk == 0) {
    const Affine<float> affine(epilogue, min(out, weight.out - 1));
    packed.scale[out] = affine.scale, packed.shift[out] = affine.shift;
  }
}

}  // namespace

void pack_weights(Weights weight, bool mirrored, const Epilogue& epilogue, DType dtype,
                  Packed packed, Stream stream) {
  const Launch chunks =
      for_each(int64_t(packed.chunks) * packed.width, stream, packed.panels).early();
  with_narrow_type(dtype, [&](auto target) {
    with_narrow_type(weight.dtype, [&](auto source) {
      launch<pack<decltype(target), decltype(source)>>(chunks, weight, mirrored, epilogue, packed);
    });
  });
}

}  // namespace sparseconv
