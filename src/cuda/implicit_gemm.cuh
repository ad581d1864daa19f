// What the implicit GEMMs of all targets share.
//
// A block owns a tile of 128 output rows and a panel of output channels, so each output has one
// writer and needs no atomics. It reduces over the tile's offsets and the input channels as one
// axis, in stages of eight 16-byte chunks. A stage may span offsets, which is how a stem with
// four channels, or a layer with 96, wastes nothing on padding.
#pragma once

#include <cutlass/numeric_types.h>

#include <cute/arch/copy_sm75.hpp>

#include "common/numbers.h"
#include "cuda/async_copy.cuh"
#include "cuda/packed.cuh"
#include "cuda/tiles.cuh"

namespace sparseconv {

constexpr int kStageChunks = kRowBytes / kChunkBytes, kStageFeatureBytes = kTileRows * kRowBytes;
constexpr int kGatherThreads = 128;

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
};

// The costliest tile takes about this many times the average, and no launch ends before it.
constexpr double kCostliestTile = 1.5;

// Jobs for each multiprocessor. A graph's capacities are about three quarters full.
inline double expected_rounds(Rows rows, int panels, Stream stream) {
  const double tiles = (rows.count ? 0.75 : 1) * ceil_div(rows.capacity, kTileRows);
  return tiles * panels / device_info(stream).multiprocessors;
}

void implicit_gemm_sm80(const ImplicitGemm& problem, Stream stream);
void implicit_gemm_sm90(const ImplicitGemm& problem, Stream stream);

// CUTLASS's name for the operands that features of type T are multiplied as.
template <class T>
using Operand = std::conditional_t<
    std::is_same_v<T, float>, cutlass::tfloat32_t,
    std::conditional_t<std::is_same_v<T, __half>, cutlass::half_t, cutlass::bfloat16_t>>;

// A tile and a panel.
struct Job {
  TileEntry entry;
  int panel;

  Job() = default;

  __device__ Job(const ImplicitGemm& p, int index)
      : entry{index / p.packed.panels, 0}, panel(index % p.packed.panels) {
    if (p.tiles.schedule) entry = p.tiles.schedule[entry.tile];
  }

  __device__ static int count(const ImplicitGemm& p) {
    return ceil_div(p.rows.size(), kTileRows) * p.packed.panels;
  }

  __device__ int offsets(const ImplicitGemm& p) const {
    return p.tiles.schedule ? __popc(entry.mask) : p.offsets;
  }

  // The nth of the tile's offsets, which must exist.
  __device__ int offset(const ImplicitGemm& p, int nth) const {
    if (!p.tiles.schedule) return nth;
    int bit = 0;
#pragma unroll
    for (int half = 16; half > 0; half /= 2) {
      if (__popc(entry.mask & ((1u << (bit + half)) - 1)) <= nth) bit += half;
    }
    return bit;
  }

  __device__ int stages(const ImplicitGemm& p) const {
    return max(ceil_div(offsets(p) * p.packed.row_chunks, kStageChunks), 1);
  }
};

// A thread's place along the reduction axis: chunk `chunk` of the `nth` offset.
struct Cursor {
  int nth, chunk;

  __device__ Cursor(const ImplicitGemm& p, int chunks)
      : nth(chunks / p.packed.row_chunks), chunk(chunks % p.packed.row_chunks) {}

  __device__ void advance(const ImplicitGemm& p, Cursor step) {
    nth += step.nth, chunk += step.chunk;
    if (chunk >= p.packed.row_chunks) ++nth, chunk -= p.packed.row_chunks;
  }
};

// Each of 128 threads copies one chunk of eight adjacent places of the tile.
struct Gatherer {
  __device__ static int column() { return threadIdx.x % kStageChunks; }
  __device__ static int first_place() { return threadIdx.x / kStageChunks * 8; }

  // Places and a stage's rows are each other's transposes, in blocks of 8 x 8. A thread's rows
  // then share one swizzle, and so one address register.
  __device__ static int transposed(int index) {
    return index & 64 | (index & 7) << 3 | index >> 3 & 7;
  }

  __device__ static void copy(const ImplicitGemm& p, int chunk, const int (&sources)[8],
                              std::byte* stage) {
    const uint32_t target = swizzled(stage, transposed(first_place()), column());
    const bool more = chunk >= p.first_chunks;
    const std::byte* start = more ? p.more_feats + (chunk - p.first_chunks) * kChunkBytes
                                  : p.feats + chunk * kChunkBytes;
    const int pitch = (more ? p.packed.row_chunks - p.first_chunks : p.first_chunks) * kChunkBytes;
#pragma unroll
    for (int i = 0; i < 8; ++i) copy_chunk(target + 8 * i * kRowBytes, start, sources[i], pitch);
  }
};

// A warp's A operand for the 16 rows from `row`, over chunks 2 * step and 2 * step + 1.
template <class T>
__device__ void load_fragment(const std::byte* stage, int row, int step, uint32_t* fragment) {
  const int lane = threadIdx.x % 32, chunk = (2 * step + lane / 16) ^ (lane % 8);
  const std::byte* start = stage + (row + lane % 16) * kRowBytes + chunk * kChunkBytes;
  cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(start), fragment[0],
                                fragment[1], fragment[2], fragment[3]);
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(fragment[i]) : "f"(__uint_as_float(fragment[i])));
    }
  }
}

// Two adjacent values, as the bits that memory holds. The compiler would take apart an array of
// halves as soon as it is loaded, and so wait for each load in turn.
template <class T>
__device__ float2 unpack_pair(const uint32_t* bits) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half22float2(*reinterpret_cast<const __half2*>(bits));
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return {__uint_as_float(bits[0] << 16), __uint_as_float(bits[0] & 0xFFFF0000)};
  } else {
    return {__uint_as_float(bits[0]), __uint_as_float(bits[1])};
  }
}

template <class T>
__device__ void pack_pair(float low, float high, uint32_t* bits) {
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits[0]) : "f"(high), "f"(low));
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits[0]) : "f"(high), "f"(low));
  } else {
    bits[0] = __float_as_uint(low), bits[1] = __float_as_uint(high);
  }
}

// Unlike fmaxf, this passes NaN on.
__device__ inline float at_least(float value, float floor) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(floor));
  return value;
}

// The two output rows that a thread has in a warp's slab of 16, and the epilogue on them.
struct Slab {
  int rows[2];

  Slab() = default;

  __device__ Slab(const ImplicitGemm& p, const Job& job, int first) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int place = job.entry.tile * kTileRows +
                        Gatherer::transposed(first + 8 * half + threadIdx.x % 32 / 4);
      rows[half] = p.tiles.rows ? __ldg(p.tiles.rows + place) : place < p.rows.size() ? place : -1;
    }
  }

  // `sums` holds four values for every eight columns, as both kinds of MMA leave them.
  template <class T, int Width>
  __device__ void store(const ImplicitGemm& p, int panel, const float* sums) const {
    using Bits = Vector<uint32_t, 2 * sizeof(T)>;  // eight values
    constexpr int kGroups = Width / 32;
    constexpr int kBatch = sizeof(T) == 4 ? 1 : kGroups < 4 ? kGroups : 2;
    const int first = panel * Width + threadIdx.x % 4 * 8;
    const int64_t starts[] = {int64_t(rows[0]) * p.out.cols + first,
                              int64_t(rows[1]) * p.out.cols + first};
    const auto inside = [&](int half, int group) {
      return rows[half] >= 0 && first + 32 * group < p.out.cols;
    };
    const float floor = p.relu ? 0 : -INFINITY;
#pragma unroll
    for (int batch = 0; batch < kGroups; batch += kBatch) {
      Bits residual[kBatch][2] = {};  // loaded together, to wait for memory once
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        if (!p.residual || !inside(i % 2, batch + i / 2)) continue;
        const T* row = static_cast<const T*>(p.residual) + starts[i % 2];
        residual[i / 2][i % 2] = Bits::load(row + 32 * (batch + i / 2), 0);
      }
#pragma unroll
      for (int group = batch; group < batch + kBatch; ++group) {
        const auto scale = Vector<float, 8>::load(p.packed.scale + first, 32 * group);
        const auto shift = Vector<float, 8>::load(p.packed.shift + first, 32 * group);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          Bits bits = residual[group - batch][half];
#pragma unroll
          for (int i = 0; i < 8; i += 2) {
            uint32_t* pair = bits.at + i * sizeof(T) / 4;
            const float* sum = sums + 16 * group + 2 * i + 2 * half;
            const float2 added = unpack_pair<T>(pair);
            pack_pair<T>(at_least(fmaf(sum[0], scale.at[i], shift.at[i]) + added.x, floor),
                         at_least(fmaf(sum[1], scale.at[i + 1], shift.at[i + 1]) + added.y, floor),
                         pair);
          }
          T* row = static_cast<T*>(p.out.data) + starts[half];
          if (inside(half, group)) bits.store(row + 32 * group, 0);
        }
      }
    }
  }
};

}  // namespace sparseconv
