// From an implicit GEMM's sums in registers to rows of the result.
#pragma once

#include "cuda/implicit_gemm.cuh"

namespace sparseconv {

// The two output rows that a thread has in a warp's slab of 16.
struct Slab {
  int rows[2];

  Slab() = default;

  __device__ Slab(const ImplicitGemm& p, int first_place, int used_rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int place = first_place + 8 * half + threadIdx.x % 32 / 4;
      rows[half] = p.tiles.rows ? __ldg(p.tiles.rows + place) : place < used_rows ? place : -1;
    }
  }

  // Calls move(address, first, second) for each four floats of the thread's sums, in two pairs.
  template <int Width, class Move>
  __device__ void over_sums(const ImplicitGemm& p, float* matrix, int channel, float* sums,
                            Move move) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* row = matrix + int64_t(rows[half]) * (p.packed.count * Width) + channel;
#pragma unroll
      for (int i = 0; i < Width / 16; ++i) {
        float* own = sums + 8 * i + 2 * half;
        if (rows[half] >= 0)
          move(reinterpret_cast<float4*>(row) + 4 * i + threadIdx.x % 4, own, own + 4);
      }
    }
  }

  template <int Width>
  __device__ void resume(const ImplicitGemm& p, int channel, float* sums) const {
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) sums[i] = 0;
    if (!p.earlier) return;
    over_sums<Width>(p, p.earlier, channel, sums, [](float4* from, float* a, float* b) {
      const float4 values = __ldcs(from);
      a[0] = values.x, a[1] = values.y, b[0] = values.z, b[1] = values.w;
    });
  }

  template <int Width>
  __device__ void suspend(const ImplicitGemm& p, int channel, float* sums) const {
    over_sums<Width>(p, p.unfinished, channel, sums,
                     [](float4* to, float* a, float* b) { *to = {a[0], a[1], b[0], b[1]}; });
  }

  // `sums` holds four values for every eight columns, as both kinds of MMA leave them. `scales` and
  // `shifts` begin at the output channel `channel` too. It calls use(half, group, bits) with the
  // thread's eight results in each row and group of 32 channels.
  template <class T, int Width, class Use>
  __device__ void finish(const ImplicitGemm& p, int channel, const float* scales,
                         const float* shifts, const float* sums, Use use) const {
    using Bits = Vector<uint32_t, 2 * sizeof(T)>;  // eight values
    constexpr int kGroups = Width / 32;
    constexpr int kBatch = sizeof(T) == 4 ? 1 : kGroups < 4 ? kGroups : 4;
    const int own = threadIdx.x % 4 * 8, first = channel + own;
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
        const auto scale = Vector<float, 8>::load(scales + own, 32 * group);
        const auto shift = Vector<float, 8>::load(shifts + own, 32 * group);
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
          use(half, group, bits);
        }
      }
    }
  }

  template <class T, int Width>
  __device__ void store(const ImplicitGemm& p, int channel, const float* scales,
                        const float* shifts, const float* sums) const {
    const int first = channel + threadIdx.x % 4 * 8;
    finish<T, Width>(p, channel, scales, shifts, sums, [&](int half, int group, auto bits) {
      T* row = static_cast<T*>(p.out.data) + (int64_t(rows[half]) * p.out.cols + first);
      if (rows[half] >= 0 && first + 32 * group < p.out.cols) bits.store(row + 32 * group, 0);
    });
  }
};

}  // namespace sparseconv
