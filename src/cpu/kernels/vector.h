// All that differs between instruction sets: the vector type and a few operations on it.
#pragma once

#include "common/intrinsics.h"
#include "cpu/kernels.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define SC_UNROLL _Pragma("GCC unroll 8")

namespace sparseconv::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kVectorBytes)));
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T)), may_alias));
};

template <class T>
using Vector = typename VectorOf<T>::Type;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T>
SC_INLINE Vector<T> load(const T* from) {
  return *reinterpret_cast<const typename VectorOf<T>::Unaligned*>(from);
}

template <class T>
SC_INLINE void store(T* to, Vector<T> vector) {
  *reinterpret_cast<typename VectorOf<T>::Unaligned*>(to) = vector;
}

// Subtracting zero changes no value, so only the broadcast is left of this.
template <class T>
SC_INLINE Vector<T> broadcast(T value) {
  return value - Vector<T>{};
}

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
#elif defined(__aarch64__)
  if constexpr (kSingle) return vfmaq_f32(c, a, b);
  if constexpr (!kSingle) return vfmaq_f64(c, a, b);
#else
  return a * b + c;
#endif
}

#ifdef __AVX2__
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
    count += 8 - __builtin_popcount(absent);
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
