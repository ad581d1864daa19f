// The implicit GEMM for rows of one chunk or half of one, such as a network's input.
//
// A lane's share of an MMA is then a whole row at one offset, so features go from memory straight
// into its registers, and an absent neighbour costs no load. The map is read as it is, unsorted.
#include "common/neighbourhood.h"
#include "cuda/epilogue_sums.cuh"
#include "cuda/mma_sm80.cuh"

namespace sparseconv {
namespace {

constexpr int kWidth = 32, kRowsOfLane = 4, kOffsetsOfStep = 4;
constexpr int kMostInFlight = 8;  // offsets, with rows of half a chunk
static_assert(kOffsetsOfStep <= kZeroChunks);

using Sources = Vector<int32_t, kRowsOfLane>;

__device__ int first_row_of_lane(int tile) {
  return tile * kTileRows + threadIdx.x / kOffsetsOfStep * kRowsOfLane;
}

// The two ways to read a map. `load` gives the sources of the lane's adjacent rows at one offset.
// The whole warp first calls `reach` with the end of the offsets that it is about to load.
class FromTable {
 public:
  struct Operand {};
  static constexpr int kBlocks = 5;  // on a multiprocessor

  __device__ FromTable(const ImplicitGemm& p, const Operand&, int tile, int used_rows)
      : p_(p), row_(first_row_of_lane(tile)), used_rows_(used_rows) {}

  __device__ void reach(int) {}

  __device__ Sources load(int k) const {
    Sources found{{-1, -1, -1, -1}};
    const int32_t* first = p_.tiles.sources + k * p_.tiles.pitch + row_;
    if (p_.tiles.is_aligned() && row_ + kRowsOfLane <= used_rows_) {
      const int4 all = __ldcs(reinterpret_cast<const int4*>(first));
      return {{all.x, all.y, all.z, all.w}};
    }
#pragma unroll
    for (int i = 0; i < kRowsOfLane; ++i) {
      if (row_ + i < used_rows_) found.at[i] = first[i];
    }
    return found;
  }

 private:
  const ImplicitGemm& p_;
  int row_, used_rows_;
};

// A large window's table would take longer to write and read than its products do. So each lane
// finds one row's neighbours, a plane at a time, and hands them on through a ring of offsets.
class FromCells {
 public:
  using Operand = CellMap;
  static constexpr int kBlocks = 4;

  __device__ FromCells(const ImplicitGemm&, const CellMap& map, int tile, int used_rows)
      : neighbours_(map, row_of_lane(tile) < used_rows ? row_of_lane(tile) : -1) {}

  __device__ void reach(int end) {
    if (planes_ * kPlane >= end || planes_ == kSize) return;
    __syncwarp();
    neighbours_.each_in_plane(planes_++, [&](int k, int row) { slot(k)[threadIdx.x] = row; });
    __syncwarp();
  }

  __device__ Sources load(int k) const { return Sources::load(slot(k), first_row_of_lane(0)); }

 private:
  static constexpr int kSize = kSizeReadInCells, kPlane = kSize * kSize, kSlots = 32;
  static_assert(kPlane + kMostInFlight - 1 <= kSlots && kMostInFlight <= kPlane);

  __device__ static int row_of_lane(int tile) { return tile * kTileRows + threadIdx.x; }

  __device__ static int32_t* slot(unsigned k) {
    __shared__ __align__(16) int32_t ring[kSlots][kTileRows + 8];  // padded for the banks
    return ring[k % kSlots];
  }

  Neighbourhood<kSize> neighbours_;
  int planes_ = 0;
};

// A row has `Words` of 32 bits. A warp multiplies 32 rows, and each lane of four has one offset.
template <Product P, int Words, bool Sums, class Reader>
__global__ void __launch_bounds__(kTileRows, Reader::kBlocks)
    convolve_narrow(const __grid_constant__ ImplicitGemm p,
                    const __grid_constant__ typename Reader::Operand map) {
#if __CUDA_ARCH__ >= 800
  using Row = Vector<uint32_t, Words>;
  constexpr int kSteps = kMostInFlight / kOffsetsOfStep * 2 / Words;  // loaded together
  await_earlier_kernels();
  const int used_rows = p.rows.size();
  const int tile = blockIdx.x / p.packed.count, panel = blockIdx.x % p.packed.count;
  if (tile * kTileRows >= used_rows) return;
  const int own = threadIdx.x % kOffsetsOfStep;
  const uint4* weights = p.packed.of_panel(panel) + own * kWidth + threadIdx.x % 32 / 4;

  Reader reader(p, map, tile, used_rows);
  Sources sources[kSteps];
  const auto look_ahead = [&](int first) {
    reader.reach(first + kSteps * kOffsetsOfStep);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int k = first + step * kOffsetsOfStep + own;
      sources[step] = k < p.offsets ? reader.load(k) : Sources{{-1, -1, -1, -1}};
    }
  };
  look_ahead(0);
  float sums[2][kWidth / 2] = {};
#pragma unroll 1
  for (int first = 0; first < p.offsets; first += kSteps * kOffsetsOfStep) {
    Row feats[kSteps][kRowsOfLane] = {};
#pragma unroll
    for (int n = 0; n < kSteps * kRowsOfLane; ++n) {
      const int step = n / kRowsOfLane, i = n % kRowsOfLane, source = sources[step].at[i];
      if (source >= 0) feats[step][i] = Row::load(p.feats, int64_t(source) * Words);
    }
    Row b[kSteps][kWidth / 8];
#pragma unroll
    for (int n = 0; n < kSteps * kWidth / 8; ++n) {
      const int step = n / (kWidth / 8), column = n % (kWidth / 8);
      const int k = min(first + step * kOffsetsOfStep, p.offsets);  // where the zeros begin
      b[step][column] = Row::load(weights + k * kWidth + 8 * column, 0);
    }
    look_ahead(first + kSteps * kOffsetsOfStep);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < Words; ++i) {
        const int slab = i % 2, word = i / 2 * 2;
        const Row &upper = feats[step][2 * slab], &lower = feats[step][2 * slab + 1];
        uint32_t a[] = {upper.at[word], lower.at[word], upper.at[word + 1], lower.at[word + 1]};
        if constexpr (P == Product::kTf32) round_to_tf32(a);
#pragma unroll
        for (int n = 0; n < kWidth / 8; ++n) mma<P>(sums[slab] + 4 * n, a, b[step][n].at + word);
      }
    }
  }

  Slab slabs[2];
  const int row = first_row_of_lane(tile);
#pragma unroll
  for (int i = 0; i < kRowsOfLane; ++i)
    slabs[i / 2].rows[i % 2] = row + i < used_rows ? row + i : -1;
  const int channel = panel * kWidth;
  const float *scales = p.packed.scale + channel, *shifts = p.packed.shift + channel;
  if constexpr (Sums) {
    const int part = tile * Partials::kPartsOfTile + threadIdx.x / 32;
    SummingEpilogue<Value<P>, kWidth>(p, slabs, channel)
        .store(part, scales, shifts, sums[0], sums[1]);
  } else {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      slabs[i].store<Value<P>, kWidth>(p, channel, scales, shifts, sums[i]);
  }
#else
  __trap();
#endif
}

template <Product P, int Words, class Reader>
void launch_with(const ImplicitGemm& p, const typename Reader::Operand& map, Stream stream) {
  const Launch jobs{ceil_div(p.rows.capacity, kTileRows) * p.packed.count, kTileRows, stream};
  if constexpr (P != Product::kTf32) {
    if (p.partials.sums)
      return launch<convolve_narrow<P, Words, true, Reader>>(jobs.early(), p, map);
  }
  launch<convolve_narrow<P, Words, false, Reader>>(jobs.early(), p, map);
}

template <Product P, int Words>
void launch_for(const ImplicitGemm& p, Stream stream) {
  if (p.in_cells) return launch_with<P, Words, FromCells>(p, *p.in_cells, stream);
  launch_with<P, Words, FromTable>(p, {}, stream);
}

}  // namespace

std::vector<JobShape> Narrow::shapes() { return {{kTileRows, kWidth, 1}}; }

void Narrow::launch(const ImplicitGemm& p, JobShape, Stream stream) {
  with_product(p.packed.product, [&](auto product) {
    constexpr Product P = decltype(product)::value;
    if constexpr (sizeof(Value<P>) == 2) {
      if (!p.first_chunks) return launch_for<P, 2>(p, stream);
    }
    if constexpr (P != Product::kFloat32) launch_for<P, 4>(p, stream);
  });
}

}  // namespace sparseconv
