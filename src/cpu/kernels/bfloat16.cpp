// Convolution by bfloat16 dot products, compiled once each for AVX-512's, AMX's and NEON's. The
// rules at the top of kernels.cpp hold here too.
//
// These instructions multiply two adjacent terms of a sum at once, and add in fp32. Two values are
// as wide as a float, so the fp32 code packs them, loads them and walks over them unchanged.
#include "cpu/kernels/convolve.h"
#include "cpu/kernels/weight_gradient.h"

#ifdef __AMX_BF16__
#include "cpu/kernels/amx.h"
#endif

namespace sparseconv::cpu {
namespace {

// Copies two pairs to each row of a batch: each float holds one channel of both. Rows past the last
// pair are zeros in both operands, since a stale NaN would survive a product with zero.
struct TwoByTwo : Batch<float> {
  using Element = uint16_t;
  typedef uint16_t Narrow __attribute__((vector_size(kVectorBytes / 2)));
  typedef uint32_t Wide __attribute__((vector_size(kVectorBytes)));

  // Up to a vector's worth of values from `first` on, or zeros if there is no row.
  static SC_INLINE Wide widen(const Element* row, int64_t first, int64_t count) {
    Narrow values = {};
    if (row && count >= kLanes<float>) {
      std::memcpy(&values, row + first, sizeof(values));
      return __builtin_convertvector(values, Wide);
    }
    for (int64_t c = 0; row && c < count; ++c) values[c] = row[first + c];
    return __builtin_convertvector(values, Wide);
  }

  static SC_INLINE void interleave(const Element* low, const Element* high, int64_t first,
                                   int64_t size, float* to) {
    for (int64_t c = 0; c < size; c += kLanes<float>) {
      const Wide both = widen(low, first + c, size - c) | widen(high, first + c, size - c) << 16;
      store(to + c, Vector<float>(both));
    }
  }

  template <class Feats, class Grad>
  SC_INLINE void fill(int pairs, const Feats& feats, const Grad& grad) {
    const auto row = [&](const auto& of, int pair) { return pair < pairs ? of(pair) : nullptr; };
    for (int d = 0; d < depth; ++d) {
      interleave(row(feats, 2 * d), row(feats, 2 * d + 1), 0, in, gathered + d * stride);
      const Element *low = row(grad, 2 * d), *high = row(grad, 2 * d + 1);
      for_panels(d, [&](int64_t first, int64_t size, float* to) {
        interleave(low, high, first, size, to);
      });
    }
  }
};

#ifndef __AMX_BF16__
struct PairProduct {
  static SC_INLINE Vector<float> add(float pair, Vector<float> pairs, Vector<float> sums) {
#ifdef SC_NEON
    return vbfdotq_f32(sums, vreinterpretq_bf16_f32(pairs),
                       vreinterpretq_bf16_f32(vdupq_n_f32(pair)));
#else
    return _mm512_dpbf16_ps(sums, __m512bh(_mm512_set1_ps(pair)), __m512bh(pairs));
#endif
  }
};
#endif

}  // namespace

#ifdef __AMX_BF16__
constexpr Bfloat16Kernels amx{2 * kSide, with_tiles<convolve<float, add_offset_in_tiles>>,
                              with_tiles<weight_gradient_by<float, TwoByTwo, InTiles>>};
#else
constexpr Bfloat16Kernels SC_INSTRUCTION_SET{
    2, convolve<float, add_offset<float, PairProduct>>,
    weight_gradient_by<float, TwoByTwo, InRegisters<float, PairProduct>>};
#endif

}  // namespace sparseconv::cpu
