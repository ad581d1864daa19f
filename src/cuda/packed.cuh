// Weights as the implicit GEMM reads them.
//
// The reduction runs over offsets and input channels together, in chunks of 16 bytes of features.
// For each panel of `width` output channels, a chunk's weights are contiguous:
// [panel][chunk][width][16 B]. That is the tensor cores' unswizzled K-major layout, so they are
// copied to shared memory as they are. Each panel ends with chunks of zeros, which fill up a tile's
// last stage.
//
// In true fp32, two chunks make eight channels, which alternate between them: [part][width][16 B].
// With groups, a panel reads only the chunks of its own groups, against block-diagonal weights.
#pragma once

#include "cuda/products.cuh"
#include "cuda/runtime.cuh"

namespace sparseconv {

constexpr int kChunkBytes = 16, kZeroChunks = 8;

// How many 16-byte vectors of weights go with a chunk.
SC_HOST_DEVICE constexpr int vectors_of_chunk(Product product, int width) {
  return product == Product::kFloat32 ? kParts * width / 2 : width;
}

// A row of features must have a multiple of this many channels.
SC_HOST_DEVICE constexpr int channel_step(Product product) {
  return product == Product::kTf32 ? 4 : 8;
}

struct Panels {
  Product product;
  int width, count;
  int group_in, group_out;
  int input_chunks, row_chunks = 0;  // in a row of features, and those that a panel reads

  Panels(Weights weight, Product product, int width)
      : product(product),
        width(width),
        count(ceil_div(weight.groups * weight.out, width)),
        group_in(weight.in),
        group_out(weight.out),
        input_chunks(chunks_up_to(weight.groups)) {
    for (int panel = 0; panel < count; ++panel) {
      const int end = std::min(ceil_div((panel + 1) * width, group_out), weight.groups);
      row_chunks = std::max(row_chunks, chunks_up_to(end) - start_of(panel));
    }
  }

  SC_HOST_DEVICE int chunks_of_step() const { return product == Product::kFloat32 ? 2 : 1; }

  __device__ int first_chunk(int panel) const {
    return min(start_of(panel), input_chunks - row_chunks);
  }

 private:
  int chunks_up_to(int group) const {
    return ceil_div(group * group_in, channel_step(product)) * chunks_of_step();
  }

  SC_HOST_DEVICE int start_of(int panel) const {
    return panel * width / group_out * group_in / channel_step(product) * chunks_of_step();
  }
};

struct Packed : Panels {
  int chunks;  // in a panel
  uint4* weights;
  float *scale, *shift;  // [count * width]

  Packed(Arena& arena, Panels panels, int offsets)
      : Panels(panels),
        chunks(offsets * row_chunks + kZeroChunks),
        weights(arena.take<uint4>(size_t(count) * chunks * vectors_of_chunk(product, width))),
        scale(arena.take<float>(count * width)),
        shift(arena.take<float>(count * width)) {}

  __device__ uint4* of_panel(int panel) const {
    return weights + int64_t(panel) * chunks * vectors_of_chunk(product, width);
  }

  // An MMA leaves each thread two columns in every eight. This order makes the columns that it
  // has in a group of 32 eight adjacent channels, which it can store at once.
  __device__ static int channel_of(int column) {
    return (column & ~31) | (column & 6) << 2 | (column & 24) >> 2 | (column & 1);
  }
};

// Rounds or splits the weights, and folds the epilogue's bias and norm into a scale and a shift.
void pack_weights(Weights weight, bool mirrored, const Epilogue& epilogue, Packed packed,
                  Stream stream);

}  // namespace sparseconv
