// What C++17 has no name for, and each compiler spells in its own way.
#pragma once

#include <cstdint>

#if defined(_MSC_VER) && !defined(__clang__)
#define SC_MSVC
#include <intrin.h>
#define SC_INLINE __forceinline
#define SC_INLINE_LAMBDA
#else
#define SC_INLINE inline __attribute__((always_inline))
#define SC_INLINE_LAMBDA __attribute__((always_inline))
#endif

// Each function is static, since the CPU's kernels compile this for several instruction sets.
namespace sparseconv::host {

enum class Cache { kFirst, kSecond };

template <Cache Level = Cache::kFirst>
static SC_INLINE void prefetch(const void* address) {
#ifndef SC_MSVC
  __builtin_prefetch(address, 0, Level == Cache::kFirst ? 3 : 2);
#elif defined(_M_ARM64)
  __prefetch(address);
#else
  _mm_prefetch(static_cast<const char*>(address),
               Level == Cache::kFirst ? _MM_HINT_T0 : _MM_HINT_T1);
#endif
}

#ifdef SC_MSVC

// __popcnt would need an instruction that not every x86-64 processor has.
static inline int count_bits(uint32_t bits) {
  bits -= bits >> 1 & 0x55555555;
  bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333);
  return int(((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24);
}

static inline int lowest_bit(uint32_t bits) {
  unsigned long index;
  _BitScanForward(&index, bits);
  return int(index);
}

static inline int highest_bit(uint32_t bits) {
  unsigned long index;
  _BitScanReverse(&index, bits);
  return int(index);
}

template <class T>
static inline T atomic_load(const T* slot) {
  return *static_cast<const volatile T*>(slot);
}

template <class T>
static inline T compare_and_swap(T* slot, T expected, T value) {
  if constexpr (sizeof(T) == sizeof(long long)) {
    return T(_InterlockedCompareExchange64(reinterpret_cast<long long*>(slot), value, expected));
  } else {
    return T(_InterlockedCompareExchange(reinterpret_cast<long*>(slot), value, expected));
  }
}

#else

static inline int count_bits(uint32_t bits) { return __builtin_popcount(bits); }

// In these two, some bit must be set.
static inline int lowest_bit(uint32_t bits) { return __builtin_ctz(bits); }
static inline int highest_bit(uint32_t bits) { return 31 - __builtin_clz(bits); }

// The atomic operations order nothing else, and return what the slot held.
template <class T>
static inline T atomic_load(const T* slot) {
  return __atomic_load_n(slot, __ATOMIC_RELAXED);
}

template <class T>
static inline T compare_and_swap(T* slot, T expected, T value) {
  __atomic_compare_exchange_n(slot, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
}

#endif

static inline uint32_t atomic_xor(uint32_t* slot, uint32_t bits) {
#ifdef SC_MSVC
  return uint32_t(_InterlockedXor(reinterpret_cast<long*>(slot), long(bits)));
#else
  return __atomic_fetch_xor(slot, bits, __ATOMIC_RELAXED);
#endif
}

template <class T>
static inline T atomic_min(T* slot, T value) {
  T held = atomic_load(slot);
  while (value < held) {
    const T expected = held;
    if ((held = compare_and_swap(slot, expected, value)) == expected) break;
  }
  return held;
}

}  // namespace sparseconv::host
