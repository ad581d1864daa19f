#include <cutlass/tfloat32.h>

#include "cuda/packed.cuh"

namespace sparseconv {
namespace {

// A thread for one step of input channels, at one offset and output channel.
template <Product P, class Source>
__global__ void pack(Weights weight, bool mirrored, Epilogue epilogue, Packed packed) {
  constexpr int kValues = channel_step(P), kChunks = P == Product::kFloat32 ? 2 : 1;
  await_earlier_kernels();
  const int index = thread_index(), width = packed.width;
  const int chunk = index / width * kChunks, column = index % width;
  if (chunk >= packed.chunks) return;
  const int panel = blockIdx.y, out = panel * width + Packed::channel_of(column);
  const int k = chunk / packed.row_chunks, group = out / weight.out;
  const int in = (packed.first_chunk(panel) + chunk % packed.row_chunks) / kChunks * kValues -
                 group * weight.in;
  const bool real = k < weight.offsets && group < weight.groups;
  const Source* source = static_cast<const Source*>(weight.data) + group * weight.group_stride +
                         weight.index(mirrored ? weight.offsets - 1 - k : k, in, out % weight.out);
  float values[kValues];
#pragma unroll
  for (int i = 0; i < kValues; ++i) {
    const bool present = real && in + i >= 0 && in + i < weight.in;
    values[i] = present ? float(source[i * weight.in_stride]) : 0.f;
  }

  uint4* target = packed.of_panel(panel) + int64_t(chunk) * vectors_of_chunk(P, width) + column;
  if constexpr (P == Product::kFloat32) {
    const Split pairs[] = {{values[0], values[4]},
                           {values[1], values[5]},
                           {values[2], values[6]},
                           {values[3], values[7]}};
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      target[i * width] = {pairs[0].parts[i], pairs[1].parts[i], pairs[2].parts[i],
                           pairs[3].parts[i]};
    }
  } else {
    Vector<Value<P>, kValues> rounded;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      // Tensor cores would cut a float down to TF32, and so shrink every product a little.
      rounded.at[i] = P == Product::kTf32 ? float(cutlass::tfloat32_t(values[i])) : values[i];
    }
    rounded.store(target, 0);
  }
  if (chunk == 0) {
    const Affine<float> affine(epilogue, min(out, weight.groups * weight.out - 1));
    packed.scale[out] = affine.scale, packed.shift[out] = affine.shift;
  }
}

}  // namespace

void pack_weights(Weights weight, bool mirrored, const Epilogue& epilogue, Packed packed,
                  Stream stream) {
  const int64_t steps = packed.chunks / packed.chunks_of_step();
  const Launch threads = for_each(steps * packed.width, stream, packed.count).early();
  with_product(packed.product, [&](auto product) {
    with_narrow_type(weight.dtype, [&](auto source) {
      launch<pack<decltype(product)::value, decltype(source)>>(threads, weight, mirrored, epilogue,
                                                               packed);
    });
  });
}

}  // namespace sparseconv
