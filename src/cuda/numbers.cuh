// The float types on the device.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/types.h"

namespace sparseconv {

template <class T>
using Accumulator = std::conditional_t<sizeof(T) == 2, float, T>;

// Calls `body` with a value of the type, which is not fp64.
template <class Body>
void with_narrow_type(DType dtype, Body&& body) {
  if (dtype == DType::kFloat16) return body(__half{});
  if (dtype == DType::kBFloat16) return body(__nv_bfloat16{});
  if (dtype == DType::kFloat32) return body(float{});
  throw std::invalid_argument("this kernel has no fp64 version");
}

template <class Body>
void with_type(DType dtype, Body&& body) {
  if (dtype == DType::kFloat64) return body(double{});
  with_narrow_type(dtype, body);
}

// An element of a tensor whose type is known only at run time.
template <class T>
__device__ T element(Floats values, int64_t i) {
  switch (values.dtype) {
    case DType::kFloat16:
      return T(float(static_cast<const __half*>(values.data)[i]));
    case DType::kBFloat16:
      return T(float(static_cast<const __nv_bfloat16*>(values.data)[i]));
    case DType::kFloat32:
      return T(static_cast<const float*>(values.data)[i]);
    default:
      return T(static_cast<const double*>(values.data)[i]);
  }
}

template <class T>
__device__ T element_or(Floats values, int64_t i, T absent) {
  return values.data ? element<T>(values, i) : absent;
}

template <class T>
__device__ void set_element(Floats values, int64_t i, T value) {
  switch (values.dtype) {
    case DType::kFloat16:
      static_cast<__half*>(values.data)[i] = __half(float(value));
      break;
    case DType::kBFloat16:
      static_cast<__nv_bfloat16*>(values.data)[i] = __nv_bfloat16(float(value));
      break;
    case DType::kFloat32:
      static_cast<float*>(values.data)[i] = float(value);
      break;
    default:
      static_cast<double*>(values.data)[i] = double(value);
  }
}

// N values that move in accesses of up to 16 bytes.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T at[N];

  __device__ static Vector load(const void* base, int64_t i) {
    return *reinterpret_cast<const Vector*>(static_cast<const T*>(base) + i);
  }

  __device__ void store(void* base, int64_t i) const {
    *reinterpret_cast<Vector*>(static_cast<T*>(base) + i) = *this;
  }
};

// NaN stays NaN, as in torch.
template <class T>
__device__ T rectify(T value) {
  return value < T(0) ? T(0) : value;
}

// An epilogue's bias and norm, for one channel.
template <class T>
struct Affine {
  T scale = 1, shift;

  __device__ Affine(const Epilogue& epilogue, int channel)
      : shift(element_or(epilogue.bias, channel, T(0))) {
    const Norm& norm = epilogue.norm;
    if (!norm.mean.data) return;
    const T deviation = sqrt(element<T>(norm.var, channel) + T(norm.eps));
    scale = element_or(norm.weight, channel, T(1)) / deviation;
    shift = (shift - element<T>(norm.mean, channel)) * scale + element_or(norm.bias, channel, T(0));
  }
};

}  // namespace sparseconv
