// Two sums for each channel of each part of a matrix's rows, for a batch norm to add up.
#pragma once

#include "cuda/tiles.cuh"

namespace sparseconv {

// Epilogues take them for up to this many channels. Wider jobs have no registers to spare, and
// their products take far longer than a pass over their result.
constexpr int kWidestSummed = 128;

struct Partials {
  static constexpr int kChannels = 4;     // that lie together, and that one block adds up
  static constexpr int kPartsOfTile = 4;  // in an epilogue, one for each warp
  static constexpr int kRun = 512;        // the parts that one block adds up

  int parts = 0;
  float2* sums = nullptr;   // [cols / kChannels, parts, kChannels]
  int32_t* rows = nullptr;  // in each part, if an epilogue takes the sums
  // An epilogue makes many runs. The last block to be done with its own adds up their totals.
  double2* totals = nullptr;  // [cols / kChannels, runs(), kChannels]
  int32_t* done = nullptr;    // [cols / kChannels]; whoever writes the first part clears it

  Partials() = default;

  Partials(Arena& arena, int parts, int cols)
      : parts(parts), sums(arena.take<float2>(size_t(parts) * round_up(cols, kChannels))) {}

  // For the epilogue of the convolution that makes `out`.
  Partials(Arena& arena, Matrix out) : Partials(arena, parts_of_tiles(out.rows), out.cols) {
    rows = arena.take<int32_t>(parts);
    totals = arena.take<double2>(size_t(runs()) * round_up(out.cols, kChannels));
    done = arena.take<int32_t>(ceil_div(out.cols, kChannels));
  }

  SC_HOST_DEVICE int runs() const { return parts ? ceil_div(parts, kRun) : 1; }

  SC_HOST_DEVICE static int parts_of_tiles(int64_t rows) {
    return int(ceil_div(rows, kTileRows)) * kPartsOfTile;
  }

  __device__ float2& at(int channel, int part) const {
    return sums[(int64_t(channel / kChannels) * parts + part) * kChannels + channel % kChannels];
  }
};

}  // namespace sparseconv
