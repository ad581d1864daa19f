// All that differs between instruction sets: the vector type and a few operations on it.
#pragma once

#include <cstring>

#include "common/intrinsics.h"
#include "cpu/kernels.h"

#ifdef SC_MSVC
#include "cpu/kernels/vector_msvc.h"
#else
#include "cpu/kernels/vector_gnu.h"
#endif

#define SC_UNROLL SC_UNROLL_BY(8)

namespace sparseconv::cpu {
namespace {

// a * b + c
template <class V>
SC_INLINE V multiply_add(V a, V b, V c) {
  [[maybe_unused]] constexpr bool kSingle = sizeof(a[0]) == sizeof(float);
#if defined(__AVX512F__)
  if constexpr (kSingle) return _mm512_fmadd_ps(a, b, c);
  if constexpr (!kSingle) return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__)
  if constexpr (kSingle) return _mm256_fmadd_ps(a, b, c);
  if constexpr (!kSingle) return _mm256_fmadd_pd(a, b, c);
#elif defined(SC_NEON)
  if constexpr (kSingle) return vfmaq_f32(c, a, b);
  if constexpr (!kSingle) return vfmaq_f64(c, a, b);
#else
  return a * b + c;
#endif
}

#if defined(__AVX2__) || defined(SC_NEON)
// For each byte, the positions of its clear bits.
struct ClearBits {
  uint8_t of[256][8] = {};

  constexpr ClearBits() {
    for (int byte = 0; byte < 256; ++byte) {
      for (int bit = 0, count = 0; bit < 8; ++bit) {
        if (!(byte >> bit & 1)) of[byte][count++] = uint8_t(bit);
      }
    }
  }
};
#endif

// Lists the i in `range` for which `sources[i]` is a row, not -1. Returns how many there are.
// `present` has room for the whole range.
inline int list_present(const int32_t* sources, Range range, int32_t* present) {
  int count = 0, i = range.begin;
#ifdef __AVX2__
  static constexpr ClearBits kClearBits;
  for (; i + 8 <= range.end; i += 8) {
    const int absent =
        _mm256_movemask_ps(_mm256_loadu_ps(reinterpret_cast<const float*>(sources + i)));
    const auto* positions = reinterpret_cast<const __m128i*>(kClearBits.of[absent]);
    const __m256i bits = _mm256_cvtepu8_epi32(_mm_loadl_epi64(positions));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(present + count),
                        _mm256_add_epi32(bits, _mm256_set1_epi32(i)));
    count += 8 - host::count_bits(absent);
  }
#elif defined(SC_NEON)
  static constexpr ClearBits kClearBits;
  static constexpr uint16_t kBitOfLane[8] = {1, 2, 4, 8, 16, 32, 64, 128};
  for (; i + 8 <= range.end; i += 8) {
    const uint16x8_t is_absent = vcombine_u16(vmovn_u32(vcltzq_s32(vld1q_s32(sources + i))),
                                              vmovn_u32(vcltzq_s32(vld1q_s32(sources + i + 4))));
    const int absent = vaddvq_u16(vandq_u16(is_absent, vld1q_u16(kBitOfLane)));
    const int16x8_t bits = vreinterpretq_s16_u16(vmovl_u8(vld1_u8(kClearBits.of[absent])));
    vst1q_s32(present + count, vaddw_s16(vdupq_n_s32(i), vget_low_s16(bits)));
    vst1q_s32(present + count + 4, vaddw_high_s16(vdupq_n_s32(i), bits));
    count += 8 - host::count_bits(absent);
  }
#endif
  for (; i < range.end; ++i) {
    present[count] = i;
    count += sources[i] >= 0;
  }
  return count;
}

}  // namespace
}  // namespace sparseconv::cpu
