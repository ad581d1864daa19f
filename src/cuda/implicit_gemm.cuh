// What the implicit GEMMs of all targets share.
//
// A job is a tile of output rows and a panel of output channels, so each output has one writer and
// needs no atomics. It reduces over the tile's offsets and the input channels as one axis, in
// stages of a few 16-byte chunks. A stage may span offsets, which is how a layer with 16 or 96
// channels wastes nothing on padding.
#pragma once

#include <vector>

#include "cuda/async_copy.cuh"
#include "cuda/fragments.cuh"
#include "cuda/packed.cuh"
#include "cuda/partials.cuh"

namespace sparseconv {

struct ImplicitGemm {
  const std::byte *feats, *more_feats;  // side by side, they are the input
  int first_chunks;                     // of a row, in `feats`
  Packed packed;
  Tiles tiles;
  Rows rows;
  int offsets;
  const void* residual;
  bool relu;
  Matrix out;
  int32_t* has_nan;   // with groups, set if a sum is one
  Partials partials;  // the rest is as in `NormSums`
  const void *norm_feats, *norm_out;
  const float* norm_affine;  // the scales and then the shifts, if they tell where its ReLU cut

  // A layer that goes by halves takes two launches. The first leaves its sums, unrounded, in
  // `unfinished`, and the second starts from them as `earlier`.
  int first_offset = 0;
  float *earlier = nullptr, *unfinished = nullptr;  // [rows, packed.count * packed.width]

  const CellMap* in_cells = nullptr;  // as in `Map`, and in the host's memory

  // The nth costliest tile, or without a schedule simply the nth.
  __device__ TileEntry tile(int nth) const {
    return tiles.schedule ? tiles.schedule[nth] : TileEntry{nth, 0};
  }

  template <int Slabs, int Count>
  __device__ void look_for_nan(const float (&sums)[Slabs][Count]) const {
    if (!has_nan) return;
    float total = 0;
#pragma unroll
    for (int i = 0; i < Slabs * Count; ++i) total += sums[i / Count][i % Count];
    if (isnan(total)) *has_nan = 1;
  }

  __device__ int offsets_of(TileEntry entry) const {
    return tiles.schedule ? __popc(entry.mask) : offsets;
  }

  // The nth of a tile's offsets, which must exist.
  __device__ int offset_of(TileEntry entry, int nth) const {
    if (!tiles.schedule) return nth;
    int bit = 0;
#pragma unroll
    for (int half = 16; half > 0; half /= 2) {
      if (__popc(entry.mask & ((1u << (bit + half)) - 1)) <= nth) bit += half;
    }
    return bit;
  }

  template <int Chunks>
  __device__ int stages_of(int count) const {
    return max(ceil_div(unsigned(count * packed.row_chunks), unsigned(Chunks)), 1u);
  }
};

// One chunk of every row of the input.
struct Column {
  const std::byte* start;
  int pitch;

  __device__ Column(const ImplicitGemm& p, int chunk) {
    const bool more = chunk >= p.first_chunks;
    start = (more ? p.more_feats : p.feats) + (more ? chunk - p.first_chunks : chunk) * kChunkBytes;
    pitch = (more ? p.packed.input_chunks - p.first_chunks : p.first_chunks) * kChunkBytes;
  }
};

// Only jobs of so many channels hand their sums on. Narrower ones would wait on memory for them.
constexpr int kWidthOfHalves = 256;

// The rows and channels of a job, and the nanoseconds that eight chunks of it take on an H100.
struct JobShape {
  int rows, width, time;
  bool fills_device = false;  // as in `Context`

  // In all such shapes of a target, a warp has the same rows, and so takes the same sums.
  constexpr bool can_sum() const { return rows == kTileRows && width <= kWidestSummed; }
};

// Each target has a list of shapes for each product, and a function that launches one of them.
// It also says whether it can read sorted tiles, which another layer may have left on the map.
template <Product P>
struct Sm90 {
  static constexpr bool kReadsTiles = true;
  static std::vector<JobShape> shapes();
  static void launch(const ImplicitGemm& problem, JobShape shape, Stream stream);
};

template <Product P>
struct Sm80 {
  static constexpr bool kReadsTiles = true;
  static std::vector<JobShape> shapes();
  static void launch(const ImplicitGemm& problem, JobShape shape, Stream stream);
};

// The same for a layer that `is_narrow`, on either target.
struct Narrow {
  static constexpr bool kReadsTiles = false;
  static std::vector<JobShape> shapes();
  static void launch(const ImplicitGemm& problem, JobShape shape, Stream stream);
};

// Follows the launch of a problem with groups, whose result has so many real `channels`.
void mend_groups(const ImplicitGemm& problem, Links links, int channels, Stream stream);

}  // namespace sparseconv
