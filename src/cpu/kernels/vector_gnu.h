// The vector type of GCC and Clang, which give it its operators.
#pragma once

#include "cpu/kernels/registers.h"

#define SC_PRAGMA(words) _Pragma(#words)
#define SC_UNROLL_BY(count) SC_PRAGMA(GCC unroll count)

namespace sparseconv::cpu {
namespace {

template <class T>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kVectorBytes)));
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T)), may_alias));
};

template <class T>
using Vector = typename VectorOf<T>::Type;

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

}  // namespace
}  // namespace sparseconv::cpu
