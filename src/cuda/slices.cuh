// The weight gradient's work: each offset's pairs, shared among slices of about equal length.
//
// Each slice gives one partial [in, out] matrix, and these are summed in order. The shares follow
// from the pair counts and the layer's shape alone, so the bits do too.
#pragma once

#include "cuda/pairs.cuh"

namespace sparseconv {

// Part `part` of the `parts` that share an offset's `count` pairs.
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

struct GradientProblem {
  Matrix feats, grad;
  Band band;
  Pairs pairs;
  int most_slices;
  int32_t* first_slices;  // [offsets + 1]
  void* partials;         // [most_slices, feats.cols, band.columns], of the accumulator's type

  __device__ int slices() const { return first_slices[pairs.offsets]; }

  // Whole warps call this.
  __device__ Slice slice(int index) const {
    int k = 0;
    for (int base = threadIdx.x % 32; base < ceil_div(pairs.offsets, 32) * 32; base += 32) {
      k +=
          __popc(__ballot_sync(kAllLanes, base < pairs.offsets && first_slices[base + 1] <= index));
    }
    return {pairs.inputs + k * pairs.pitch, pairs.outputs + k * pairs.pitch, pairs.counts[k],
            index - first_slices[k], first_slices[k + 1] - first_slices[k]};
  }

  // The first input and output channel of a tile.
  __device__ int2 corner(int tile) const {
    const int row = tile / band.tiles * band.tile_in;
    return {row, band.first_column(row) + tile % band.tiles * band.tile_out};
  }

  __device__ int pitch() const { return band.columns; }

  // A slice's matrix, placed so that the band's part of the tiles at `row` has its own indices.
  template <class Sum>
  __device__ Sum* partial(int index, int row) const {
    return static_cast<Sum*>(partials) + int64_t(index) * feats.cols * pitch() -
           band.first_column(row);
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
