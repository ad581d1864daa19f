// A warp's product of 16 rows, 8 columns and 32 bytes of channels, on Ampere and later.
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "cuda/products.cuh"

namespace sparseconv {

// d += a @ b
template <Product P>
__device__ void mma(float* d, const uint32_t* a, const uint32_t* b) {
  using Instruction = std::conditional_t<
      P == Product::kTf32, cute::SM80_16x8x8_F32TF32TF32F32_TN,
      std::conditional_t<P == Product::kFloat16, cute::SM80_16x8x16_F32F16F16F32_TN,
                         cute::SM80_16x8x16_F32BF16BF16F32_TN>>;
  Instruction::fma(d[0], d[1], d[2], d[3], a[0], a[1], a[2], a[3], b[0], b[1], d[0], d[1], d[2],
                   d[3]);
}

}  // namespace sparseconv
