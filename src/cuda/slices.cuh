// The weight gradient's work: each offset's pairs, shared among slices of about equal length.
//
// Each slice gives one partial [in, out] matrix, and these are summed in order. The shares follow
// from the pair counts and the layer's shape alone, so the bits do too.
#pragma once

#include "cuda/pairs.cuh"

namespace sparseconv {

// Part `part` of the `parts` that share an offset's `count` pairs. A spare slice has no parts.
struct Slice {
  const int32_t *inputs, *outputs;
  int count, part, parts;
};

// The tiles of an [in, out] matrix that hold weights: with groups, a band along the diagonal.
struct Band {
  int tile_in, tile_out, group_in, group_out;
  int down, across;  // tiles in the whole matrix
  int tiles = 0;     // in a row of the band
  int columns;       // that those cover

  Band(int tile_in, int tile_out, Weights weight, int in, int out)
      : tile_in(tile_in),
        tile_out(tile_out),
        group_in(weight.in),
        group_out(weight.out),
        down(ceil_div(in, tile_in)),
        across(ceil_div(out, tile_out)) {
    for (int row = 0; row < down * tile_in; row += tile_in) {
      const int end = std::min(ceil_div(row + tile_in, group_in), weight.groups) * group_out;
      tiles = std::max(tiles, ceil_div(end, tile_out) - start_of(row));
    }
    columns = std::min(tiles * tile_out, out);
  }

  __device__ int first_column(int row) const {
    return min(start_of(row / tile_in * tile_in), across - tiles) * tile_out;
  }

 private:
  SC_HOST_DEVICE int start_of(int row) const { return row / group_in * group_out / tile_out; }
};

__device__ inline unsigned sum_of_lanes(unsigned value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(kAllLanes, value);
#else
  for (int distance = 16; distance > 0; distance /= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
#endif
}

struct GradientProblem {
  Normalised feats, more;  // only `gradient_sm90` reads the latter, and their statistics
  Matrix grad;
  Band band;
  Pairs pairs;            // of at most 32 offsets
  int most_slices;        // at least two for each
  int32_t* first_slices;  // [offsets + 1]
  void* partials;         // [most_slices, rows(), band.columns], of the accumulator's type

  // The block's own, of the least length for which the slices are few enough. Whole warps call
  // this, with a lane for each offset. The first of them fills `first_slices`.
  __device__ Slice slice() const {
    constexpr unsigned kLeastSteps = 4;  // a shorter slice would cost more to sum than to compute
    const int lane = threadIdx.x % 32, count = lane < pairs.offsets ? pairs.counts[lane] : 0;
    const unsigned steps = ceil_div(count, Pairs::kStep), total = sum_of_lanes(steps);
    unsigned low = max(ceil_div(total, unsigned(most_slices)), kLeastSteps);
    for (unsigned high = ceil_div(total, unsigned(most_slices - pairs.offsets)); low < high;) {
      const unsigned middle = (low + high) / 2;
      if (sum_of_lanes(ceil_div(steps, middle)) <= most_slices) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    const int parts = ceil_div(steps, low);
    int end = parts;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, end, distance);
      end += lane < distance ? 0 : earlier;
    }
    if (blockIdx.x + blockIdx.y == 0 && threadIdx.x < pairs.offsets) {
      first_slices[lane + 1] = end;
      if (lane == 0) first_slices[0] = 0;
    }
    const int k = __popc(__ballot_sync(kAllLanes, end <= blockIdx.y));
    if (k == 32) return {};
    return {pairs.inputs + k * pairs.pitch, pairs.outputs + k * pairs.pitch,
            __shfl_sync(kAllLanes, count, k),
            int(blockIdx.y) - __shfl_sync(kAllLanes, end - parts, k),
            __shfl_sync(kAllLanes, parts, k)};
  }

  // The first input and output channel of a tile.
  __device__ int2 corner(int tile) const {
    const int row = tile / band.tiles * band.tile_in;
    return {row, band.first_column(row) + tile % band.tiles * band.tile_out};
  }

  __device__ int rows() const { return feats.cols + more.cols; }
  __device__ int pitch() const { return band.columns; }

  // A slice's matrix, placed so that the band's part of the tiles at `row` has its own indices.
  template <class Sum>
  __device__ Sum* partial(int index, int row) const {
    return static_cast<Sum*>(partials) + int64_t(index) * rows() * pitch() - band.first_column(row);
  }
};

// A kernel that fills the partials. Its grid is (tiles, slices).
struct GradientKernel {
  void (*launch)(const GradientProblem&, dim3 grid, Stream);
  int tile_in, tile_out;
  int blocks;  // how many run at once on a large GPU; a constant, so that bits follow no card
};

// For fp16 and bf16.
GradientKernel gradient_sm90(int in, int out);
// For true fp32, from Ampere on.
GradientKernel gradient_fp32();

}  // namespace sparseconv
