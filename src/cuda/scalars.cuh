// Arithmetic on the six types of the sparse products, and the subwarps of threads that share a sum.
#pragma once

#include <algorithm>

#include "common/blas.h"
#include "common/numbers.h"
#include "cuda/runtime.cuh"

namespace sparseconv::blas {

template <class T>
struct alignas(2 * sizeof(T)) Complex {
  T real, imaginary;
};

template <class T>
__device__ Complex<T> operator+(Complex<T> a, Complex<T> b) {
  return {a.real + b.real, a.imaginary + b.imaginary};
}

// a * b + c
__device__ inline float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
__device__ inline double multiply_add(double a, double b, double c) { return fma(a, b, c); }

template <class T>
__device__ Complex<T> multiply_add(Complex<T> a, Complex<T> b, Complex<T> c) {
  return {multiply_add(-a.imaginary, b.imaginary, multiply_add(a.real, b.real, c.real)),
          multiply_add(a.imaginary, b.real, multiply_add(a.real, b.imaginary, c.imaginary))};
}

// Calls `body(T(), N)`, where N numbers are 16 bytes if those divide a row, and otherwise N is 1.
template <class Body>
void with_vector(Scalar type, int64_t cols, Body&& body) {
  const auto choose = [&](auto zero) {
    using T = decltype(zero);
    constexpr int kMost = 16 / sizeof(T);
    if (cols % kMost == 0) return body(zero, std::integral_constant<int, kMost>{});
    body(zero, std::integral_constant<int, 1>{});
  };
  if (type == Scalar::kComplex64) return choose(Complex<float>{});
  if (type == Scalar::kComplex128) return choose(Complex<double>{});
  with_type(DType(type), choose);
}

// 2^bits neighbouring threads of a warp. A block's width is a multiple of that, and a subwarp's
// threads all leave a kernel together.
struct Subwarp {
  int bits;

  SC_HOST_DEVICE int size() const { return 1 << bits; }
  __device__ int member() const { return threadIdx.x & (size() - 1); }

  // The sum of the members' values, in a fixed order.
  template <class T>
  __device__ T sum(T value) const {
    const int lane = (threadIdx.y * blockDim.x + threadIdx.x) % 32;
    const unsigned members = kAllLanes >> (32 - size()) << (lane - member());
    for (int distance = size() / 2; distance > 0; distance /= 2) {
      value += __shfl_xor_sync(members, value, distance);
    }
    return value;
  }

  template <class T>
  __device__ Complex<T> sum(Complex<T> value) const {
    return {sum(value.real), sum(value.imaginary)};
  }
};

// A thread's share of a launch: x of `width`, for one item of one product of the batch.
struct Place {
  int64_t first_x, first_batch;

  __device__ int64_t item() const { return int64_t(blockIdx.x) * blockDim.y + threadIdx.y; }
  __device__ int64_t x() const { return first_x + (blockIdx.y * blockDim.x + threadIdx.x); }
  __device__ int64_t batch() const { return first_batch + blockIdx.z; }
};

// Launches `Kernel(place, args...)` with at least `width` threads for each item and batch.
template <auto Kernel, class... Args>
void launch_places(int64_t items, int64_t width, int64_t batches, Stream stream,
                   const Args&... args) {
  if (width == 0) return;
  constexpr int64_t kMostBlocks = 65535;  // along a grid's y and z
  const int64_t across = std::min<int64_t>(width, kBlock), down = kBlock / across;
  const int64_t tiles = ceil_div(width, across);
  for (int64_t batch = 0; batch < batches; batch += kMostBlocks) {
    for (int64_t tile = 0; tile < tiles; tile += kMostBlocks) {
      const dim3 grid(unsigned(ceil_div(items, down)),
                      unsigned(std::min(tiles - tile, kMostBlocks)),
                      unsigned(std::min(batches - batch, kMostBlocks)));
      const Launch how{grid, dim3(unsigned(across), unsigned(down)), stream};
      launch<Kernel>(how, Place{tile * across, batch}, args...);
    }
  }
}

}  // namespace sparseconv::blas
