// A lane's share of an MMA's operands and results, in its registers.
#pragma once

#include "cuda/products.cuh"

namespace sparseconv {

// Four 8 x 8 matrices of 16-bit values. Each lane gives a row's shared address.
__device__ inline void load_matrices(uint32_t row, uint32_t* fragment) {
  asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(row));
}

__device__ inline void load_transposed(uint32_t row, uint32_t* fragment) {
  asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(row));
}

// Tensor cores would cut floats down to TF32.
__device__ inline void round_to_tf32(uint32_t (&fragment)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(fragment[i]) : "f"(__uint_as_float(fragment[i])));
}

// The parts of a warp's A operand, from two fragments of floats that cover four chunks.
__device__ inline void split_fragments(const uint32_t (&floats)[2][4],
                                       uint32_t (&parts)[kParts][4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t* pair = floats[i / 2] + i % 2;
    const Split split(__uint_as_float(pair[0]), __uint_as_float(pair[2]));
#pragma unroll
    for (int part = 0; part < kParts; ++part) parts[part][i] = split.parts[part];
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

}  // namespace sparseconv
