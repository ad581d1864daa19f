// The vector registers of the instruction set that this file is compiled for.
#pragma once

#include "common/intrinsics.h"

// Every 64-bit ARM processor has NEON, so no compiler's macro tells its kernels from the plain
// ones.
#if defined(SC_NEON) || (defined(SC_MSVC) && defined(_M_ARM64))
#include <arm_neon.h>
#elif defined(__AVX2__) || defined(SC_MSVC)
#include <immintrin.h>
#endif

namespace sparseconv::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(SC_NEON)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

}  // namespace
}  // namespace sparseconv::cpu
