// How tensor cores multiply each type of features.
#pragma once

#include "common/context.h"
#include "common/numbers.h"

namespace sparseconv {

// In true fp32, each operand is split into three bfloat16 parts, and six of their products are
// kept.
enum class Product { kFloat16, kBFloat16, kTf32, kFloat32 };

inline Product product_of(DType dtype, Settings settings) {
  if (dtype == DType::kFloat32) return settings.tf32 ? Product::kTf32 : Product::kFloat32;
  return dtype == DType::kFloat16 ? Product::kFloat16 : Product::kBFloat16;
}

// Calls `body` with the product as a compile-time constant.
template <class Body>
void with_product(Product product, Body&& body) {
  switch (product) {
    case Product::kFloat16:
      return body(std::integral_constant<Product, Product::kFloat16>{});
    case Product::kBFloat16:
      return body(std::integral_constant<Product, Product::kBFloat16>{});
    case Product::kTf32:
      return body(std::integral_constant<Product, Product::kTf32>{});
    default:
      return body(std::integral_constant<Product, Product::kFloat32>{});
  }
}

// The type of the features and the results.
template <Product P>
using Value = std::conditional_t<P == Product::kFloat16, __half,
                                 std::conditional_t<P == Product::kBFloat16, __nv_bfloat16, float>>;

enum Part { kHigh, kMiddle, kLow, kParts };

// The products that are kept, from the least. Tensor cores round toward zero as they add, so these
// are summed apart at each step, and `carry` then adds that to the running sum.
constexpr int kTerms = 6;
SC_HOST_DEVICE constexpr Part left_part(int term) {
  return term == 0 ? kLow : term == 2 || term == 3 ? kMiddle : kHigh;
}
SC_HOST_DEVICE constexpr Part right_part(int term) {
  return term == 1 ? kLow : term == 2 || term == 4 ? kMiddle : kHigh;
}

// Kahan's summation: what rounding loses stays in `step`, where the next products begin. Without
// the bounds, an infinite sum would become a NaN.
__device__ inline void carry(float& step, float& sum) {
  constexpr float kBound = 0x1p100f;
  const float next = sum + step;
  step = fminf(fmaxf(step - (next - sum), -kBound), kBound), sum = next;
}

// Two values as pairs of bfloat16 whose sums they are, exactly.
//
// An infinity or a NaN becomes the low part, which meets only the other operand's high part: the
// others may be zero or have the wrong sign. Its own high part is then its sign.
struct Split {
  uint32_t parts[kParts];

  __device__ Split(float first, float second) {
    uint32_t bits[2][kParts];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      constexpr uint32_t kUpper = 0xFFFF0000;
      const float value = i ? second : first;
      const float finite = fabsf(value) < INFINITY ? value : copysignf(1, value);
      bits[i][kHigh] = __float_as_uint(finite) & kUpper;
      const float high = __uint_as_float(bits[i][kHigh]);
      bits[i][kMiddle] = (__float_as_uint(finite - high) + 0x8000) & kUpper;
      bits[i][kLow] = __float_as_uint(value - high - __uint_as_float(bits[i][kMiddle]));
    }
#pragma unroll
    for (int part = 0; part < kParts; ++part)
      parts[part] = __byte_perm(bits[0][part], bits[1][part], 0x7632);
  }
};

}  // namespace sparseconv
