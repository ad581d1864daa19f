// Adds up a batch norm's partial sums, in an order that the rows in use decide.
#pragma once

#include "cuda/partials.cuh"

namespace sparseconv {

// As accurate as a double, which most cards are slow to add.
struct CompensatedSum {
  float sum = 0, error = 0;

  __device__ void add(float term) {
    const float next = __fadd_rn(sum, term), taken = next - sum;
    error += (sum - (next - taken)) + (term - taken), sum = next;
  }

  __device__ double value() const { return isfinite(sum) ? double(sum) + error : sum; }
};

__device__ inline int channel_of_totals() {
  return blockIdx.x * Partials::kChannels + threadIdx.x % Partials::kChannels;
}

// Of the lanes that have the same channel.
__device__ inline void add_across_lanes(double2& total) {
  for (int distance = 16; distance >= Partials::kChannels; distance /= 2) {
    total.x += __shfl_xor_sync(kAllLanes, total.x, distance);
    total.y += __shfl_xor_sync(kAllLanes, total.y, distance);
  }
}

// A warp's sum of `count` values, of which each channel has every kChannels-th.
template <class Load>
__device__ double2 add_in_warp(int count, Load load) {
  double2 total{};
  for (int i = threadIdx.x; i < count; i += 32) {
    const double2 term = load(i);
    total.x += term.x, total.y += term.y;
  }
  add_across_lanes(total);
  return total;
}

// Adds up term(sums, rows) over the parts. True in one thread for each channel.
template <class Term>
__device__ bool add_up(Partials partials, Matrix m, double2& total, Term term) {
  constexpr int kChannels = Partials::kChannels, kAtOnce = kBlock / kChannels;
  constexpr int kLoads = Partials::kRun / kAtOnce;
  const int channel = channel_of_totals();
  const int parts = partials.rows ? Partials::parts_of_tiles(m.used().size()) : partials.parts;
  const int runs = max(ceil_div(parts, Partials::kRun), 1);
  if (blockIdx.y >= runs) return false;

  const int first = blockIdx.y * Partials::kRun + threadIdx.x / kChannels;
  CompensatedSum x, y;
  if (first < parts) {
    float2 sums[kLoads];
    int rows[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int part = min(first + i * kAtOnce, parts - 1);
      sums[i] = partials.at(channel, part), rows[i] = term.needs_rows ? partials.rows[part] : 0;
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (first + i * kAtOnce >= parts) break;
      const float2 own = term(sums[i], rows[i]);
      x.add(own.x), y.add(own.y);
    }
  }
  total = {x.value(), y.value()};
  add_across_lanes(total);
  __shared__ double2 of_warps[kBlock / 32 * kChannels];
  if (threadIdx.x % 32 < kChannels)
    of_warps[threadIdx.x / 32 * kChannels + threadIdx.x % 32] = total;
  __syncthreads();
  if (threadIdx.x >= 32) return false;
  total = add_in_warp(kBlock / 32 * kChannels, [&](int i) { return of_warps[i]; });

  if (runs > 1) {
    double2* totals = partials.totals + int64_t(blockIdx.x) * gridDim.y * kChannels;
    if (threadIdx.x < kChannels) totals[blockIdx.y * kChannels + threadIdx.x] = total;
    __threadfence();
    __syncwarp();
    const int earlier = threadIdx.x ? 0 : atomicAdd(partials.done + blockIdx.x, 1);
    if (__shfl_sync(kAllLanes, earlier, 0) < runs - 1) return false;
    __threadfence();
    total = add_in_warp(runs * kChannels, [&](int i) { return __ldcg(totals + i); });
  }
  return threadIdx.x < kChannels && channel < m.cols;
}

// An epilogue's sums of a part, as `sum_moments` would have taken them.
struct AboutOrigin {
  bool needs_rows;
  float origin;

  __device__ float2 operator()(float2 sums, int rows) const {
    if (!needs_rows) return sums;
    const float distance = fmaf(-rows, origin, sums.x);
    return {distance, fmaf(distance, __fdividef(distance, max(rows, 1)), sums.y)};
  }
};

// The same for `sum_gradients`.
struct AboutMean {
  static constexpr bool needs_rows = false;
  bool is_needed = false;
  float mean = 0;

  __device__ float2 operator()(float2 sums, int) const {
    return {is_needed ? fmaf(-mean, sums.y, sums.x) : sums.x, sums.y};
  }
};

inline Launch for_totals(Matrix m, Partials partials, Stream stream) {
  return Launch{dim3(ceil_div(m.cols, Partials::kChannels), partials.runs()), kBlock, stream}
      .early();
}

}  // namespace sparseconv
