// The same type for MSVC, whose registers have neither operators nor subscripts.
#pragma once

#include "cpu/kernels/registers.h"

#define SC_UNROLL_BY(count)

namespace sparseconv::cpu {
namespace {

template <class T>
struct Instructions;

#define SC_INSTRUCTIONS(T, Type, Load, Store, Broadcast, Add, Multiply)       \
  template <>                                                                 \
  struct Instructions<T> {                                                    \
    using Register = Type;                                                    \
    static SC_INLINE Type load(const T* from) { return Load(from); }          \
    static SC_INLINE void store(T* to, Type value) { Store(to, value); }      \
    static SC_INLINE Type broadcast(T value) { return Broadcast(value); }     \
    static SC_INLINE Type add(Type a, Type b) { return Add(a, b); }           \
    static SC_INLINE Type multiply(Type a, Type b) { return Multiply(a, b); } \
  };

#define SC_X86(T, Type, prefix, suffix)                                       \
  SC_INSTRUCTIONS(T, Type, prefix##_loadu_##suffix, prefix##_storeu_##suffix, \
                  prefix##_set1_##suffix, prefix##_add_##suffix, prefix##_mul_##suffix)

#if defined(__AVX512F__)
SC_X86(float, __m512, _mm512, ps)
SC_X86(double, __m512d, _mm512, pd)
#elif defined(__AVX2__)
SC_X86(float, __m256, _mm256, ps)
SC_X86(double, __m256d, _mm256, pd)
#elif defined(_M_ARM64)
SC_INSTRUCTIONS(float, float32x4_t, vld1q_f32, vst1q_f32, vdupq_n_f32, vaddq_f32, vmulq_f32)
SC_INSTRUCTIONS(double, float64x2_t, vld1q_f64, vst1q_f64, vdupq_n_f64, vaddq_f64, vmulq_f64)
#else
SC_X86(float, __m128, _mm, ps)
SC_X86(double, __m128d, _mm, pd)
#endif

template <class T>
struct Vector {
  using Do = Instructions<T>;
  typename Do::Register lanes;

  Vector() = default;
  SC_INLINE Vector(typename Do::Register given) : lanes(given) {}
  SC_INLINE operator typename Do::Register() const { return lanes; }

  // MSVC lets any pointer alias any object.
  SC_INLINE T& operator[](int lane) { return reinterpret_cast<T*>(&lanes)[lane]; }

  SC_INLINE Vector operator+(Vector other) const { return Do::add(lanes, other.lanes); }
  SC_INLINE Vector operator*(Vector other) const { return Do::multiply(lanes, other.lanes); }
  SC_INLINE void operator+=(Vector other) { *this = *this + other; }
};

template <class T>
SC_INLINE Vector<T> load(const T* from) {
  return Instructions<T>::load(from);
}

template <class T>
SC_INLINE void store(T* to, Vector<T> vector) {
  Instructions<T>::store(to, vector.lanes);
}

template <class T>
SC_INLINE Vector<T> broadcast(T value) {
  return Instructions<T>::broadcast(value);
}

}  // namespace
}  // namespace sparseconv::cpu
