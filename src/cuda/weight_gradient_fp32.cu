// A slice's part of the weight gradient in true fp32, on mma.sync.
//
// Four warps share a tile of 64 x 64 channels. They split each value once, as they gather it, and
// read the parts from shared memory transposed.
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "cuda/products.cuh"
#include "cuda/slices.cuh"

namespace sparseconv {
namespace {

constexpr int kTile = 64, kThreads = 128, kPairs = 32, kLoads = kPairs * kTile / 4 / kThreads;

using Planes = __nv_bfloat16[kParts][kPairs][kTile + 8];  // padded for the banks

// One operand's rows, on their way through registers. A thread has four channels of every eighth.
class Gatherer {
 public:
  __device__ Gatherer(Matrix from, int first_channel, const int32_t* list, int count)
      : cols_(from.cols), channel_(first_channel + threadIdx.x % 16 * 4), list_(list) {
    start_ = static_cast<const float*>(from.data) + channel_;
    count_ = channel_ < cols_ ? count : 0;
  }

  __device__ void load_rows(int first_pair) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int pair = first_pair + 8 * i + threadIdx.x / 16;
      rows_[i] = pair < count_ ? __ldg(list_ + pair) : -1;
    }
  }

  __device__ void load_values() {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const auto* source = reinterpret_cast<const float4*>(start_ + int64_t(rows_[i]) * cols_);
      values_[i] = rows_[i] >= 0 ? __ldg(source) : float4{};
    }
  }

  __device__ void store(Planes& planes) const {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const Split first(values_[i].x, values_[i].y), second(values_[i].z, values_[i].w);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        void* target = &planes[part][8 * i + threadIdx.x / 16][threadIdx.x % 16 * 4];
        *static_cast<uint2*>(target) = {first.parts[part], second.parts[part]};
      }
    }
  }

 private:
  int cols_, channel_, count_, rows_[kLoads];
  const int32_t* list_;
  const float* start_;
  float4 values_[kLoads];
};

__device__ void load_transposed(const __nv_bfloat16& row, uint32_t* fragment) {
  cute::SM75_U16x8_LDSM_T::copy(reinterpret_cast<const cute::uint128_t&>(row), fragment[0],
                                fragment[1], fragment[2], fragment[3]);
}

// 16 pairs, for the warp's 32 x 32 channels from `corner`.
__device__ void multiply(const Planes& feats, const Planes& grad, int first_pair, int2 corner,
                         float (&sums)[2][16]) {
  const int lane = threadIdx.x % 32, row = first_pair + lane % 8, near = lane / 8 % 2 * 8;
  uint32_t a[kParts][4], b[kParts][2][4];
#pragma unroll
  for (int i = 0; i < 2 * kParts; ++i)
    load_transposed(grad[i / 2][row + near][corner.y + i % 2 * 16 + lane / 16 * 8],
                    b[i / 2][i % 2]);
#pragma unroll
  for (int slab = 0; slab < 2; ++slab) {
#pragma unroll
    for (int part = 0; part < kParts; ++part)
      load_transposed(feats[part][row + lane / 16 * 8][corner.x + 16 * slab + near], a[part]);
    float own[16] = {};
#pragma unroll
    for (int i = 0; i < 4 * kTerms; ++i) {
      const int n = i % 4;
      const uint32_t *x = a[left_part(i / 4)], *y = b[right_part(i / 4)][n / 2] + n % 2 * 2;
      float* d = own + 4 * n;
      cute::SM80_16x8x16_F32BF16BF16F32_TN::fma(d[0], d[1], d[2], d[3], x[0], x[1], x[2], x[3],
                                                y[0], y[1], d[0], d[1], d[2], d[3]);
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) sums[slab][i] += own[i];
  }
}

__global__ void __launch_bounds__(kThreads, 3) slice_fp32(const GradientProblem p) {
#if __CUDA_ARCH__ >= 800
  __shared__ __align__(16) Planes planes[2];
  await_earlier_kernels();
  const Slice slice = p.slice();
  if (!slice.parts) return;
  const int2 tile = p.corner(blockIdx.x);
  const int2 corner{int(threadIdx.x / 64 * 32), int(threadIdx.x / 32 % 2 * 32)};
  Gatherer feats(p.feats, tile.x, slice.inputs, slice.count);
  Gatherer grad(p.grad, tile.y, slice.outputs, slice.count);

  // The slices of an offset take its steps in turn, and so share rows in the L2 cache.
  const int first = slice.part * kPairs, step = slice.parts * kPairs;
  const auto load_ahead = [&](int pair) {
    feats.load_values(), grad.load_values();
    feats.load_rows(pair + step), grad.load_rows(pair + step);
  };
  feats.load_rows(first), grad.load_rows(first);
  load_ahead(first);
  float sums[2][16] = {};
  for (int pair = first; pair < slice.count; pair += step) {
    feats.store(planes[0]), grad.store(planes[1]);
    load_ahead(pair + step);
    __syncthreads();
#pragma unroll
    for (int at = 0; at < kPairs; at += 16) multiply(planes[0], planes[1], at, corner, sums);
    __syncthreads();
  }

#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int in = tile.x + corner.x + i / 8 * 16 + i % 2 * 8 + threadIdx.x % 32 / 4;
    const int out = tile.y + corner.y + i / 2 % 4 * 8 + threadIdx.x % 4 * 2;
    if (in >= p.feats.cols || out >= p.grad.cols) continue;
    const float* own = sums[i / 8] + i % 8 * 2;
    float* place = p.partial<float>(blockIdx.y, tile.x) + int64_t(in) * p.pitch() + out;
    *reinterpret_cast<float2*>(place) = {own[0], own[1]};
  }
#else
  __trap();
#endif
}

}  // namespace

GradientKernel gradient_fp32() {
  const auto start = [](const GradientProblem& p, dim3 grid, Stream stream) {
    launch<slice_fp32>(Launch{grid, kThreads, stream}.early(), p);
  };
  return {start, kTile, kTile, 132 * 3};
}

}  // namespace sparseconv
