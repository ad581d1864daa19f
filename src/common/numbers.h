// The float types, as kernels on either device see them.
#pragma once

#include <cmath>

#include "common/types.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#else
#include "cpu/half_types.h"
#endif

namespace sparseconv {

#ifdef __CUDACC__
using Float16 = __half;
using BFloat16 = __nv_bfloat16;
#endif

template <class T>
using Accumulator = std::conditional_t<sizeof(T) == 2, float, T>;

// Calls `body` with a value of the type, which is not fp64.
template <class Body>
void with_narrow_type(DType dtype, Body&& body) {
  if (dtype == DType::kFloat16) return body(Float16{});
  if (dtype == DType::kBFloat16) return body(BFloat16{});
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
SC_DEVICE T element(Floats values, int64_t i) {
  switch (values.dtype) {
    case DType::kFloat16:
      return T(float(static_cast<const Float16*>(values.data)[i]));
    case DType::kBFloat16:
      return T(float(static_cast<const BFloat16*>(values.data)[i]));
    case DType::kFloat32:
      return T(static_cast<const float*>(values.data)[i]);
    default:
      return T(static_cast<const double*>(values.data)[i]);
  }
}

template <class T>
SC_DEVICE T element_or(Floats values, int64_t i, T absent) {
  return values.data ? element<T>(values, i) : absent;
}

template <class T>
SC_DEVICE void set_element(Floats values, int64_t i, T value) {
  switch (values.dtype) {
    case DType::kFloat16:
      static_cast<Float16*>(values.data)[i] = Float16(float(value));
      break;
    case DType::kBFloat16:
      static_cast<BFloat16*>(values.data)[i] = BFloat16(float(value));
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

  SC_DEVICE static Vector load(const void* base, int64_t i) {
    return *reinterpret_cast<const Vector*>(static_cast<const T*>(base) + i);
  }

  SC_DEVICE void store(void* base, int64_t i) const {
    *reinterpret_cast<Vector*>(static_cast<T*>(base) + i) = *this;
  }
};

// NaN stays NaN, as in torch.
template <class T>
SC_DEVICE T rectify(T value) {
  return value < T(0) ? T(0) : value;
}

// An epilogue's bias and norm, for one channel.
template <class T>
struct Affine {
  T scale = 1, shift;

  SC_DEVICE Affine(const Epilogue& epilogue, int channel)
      : shift(element_or(epilogue.bias, channel, T(0))) {
    const Norm& norm = epilogue.norm;
    if (!norm.mean.data) return;
    const T deviation = std::sqrt(element<T>(norm.var, channel) + T(norm.eps));
    scale = element_or(norm.weight, channel, T(1)) / deviation;
    shift = (shift - element<T>(norm.mean, channel)) * scale + element_or(norm.bias, channel, T(0));
  }
};

}  // namespace sparseconv
