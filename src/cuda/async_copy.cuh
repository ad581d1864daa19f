// Gathered copies from global to shared memory, for Ampere and later.
#pragma once

#include <cutlass/arch/memory_sm80.h>

#include <cute/arch/util.hpp>

namespace sparseconv {

constexpr int kRowBytes = 128;

// The shared address of a 16-byte chunk, in rows with the tensor cores' 128-byte swizzle.
__device__ inline uint32_t swizzled(const void* rows, int row, int chunk) {
  return cute::cast_smem_ptr_to_uint(rows) + row * kRowBytes + (chunk ^ row % 8) * 16;
}

// Copies 16 bytes of a row, or zeros if `row` is negative. The gather is bound by how many
// instructions it issues, and this is three, where CUTLASS's own copy comes to nine.
__device__ inline void copy_chunk(uint32_t target, const std::byte* start, int row, int pitch) {
  asm volatile(
      "{ .reg .pred absent; .reg .b64 source;\n"
      "setp.lt.s32 absent, %2, 0;\n"
      "mad.wide.s32 source, %2, %3, %1;\n"
      "cp.async.cg.shared.global [%0], [source], 16, absent; }"
      :
      : "r"(target), "l"(start), "r"(row), "r"(pitch));
}

__device__ inline void copy_vector(uint32_t target, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
}

// Copies a row number if it is `present`, and otherwise writes -1.
__device__ inline void copy_index(int32_t* target, const int32_t* source, bool present) {
  if (present) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
                 :
                 : "r"(cute::cast_smem_ptr_to_uint(target)), "l"(source)
                 : "memory");
  } else {
    *target = -1;
  }
}

__device__ inline void await_all_copies() {
  cutlass::arch::cp_async_fence();
  cutlass::arch::cp_async_wait<0>();
}

// Waits for all but the `Pending` latest groups of the whole warp's copies.
template <int Pending>
__device__ void await_warp_copies() {
  cutlass::arch::cp_async_wait<Pending>();
  __syncwarp();
}

}  // namespace sparseconv
