// Rings in shared memory, which some warps fill while others read them, and wgmma.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/atom/mma_atom.hpp>
#include <cute/tensor.hpp>

#include "cuda/runtime.cuh"

namespace sparseconv {

constexpr int kWarpgroup = 128;

using Barrier = cutlass::arch::ClusterTransactionBarrier;

// Swizzled tiles need the alignment.
template <class Shared>
__device__ Shared& shared_memory() {
  extern __shared__ __align__(1024) std::byte ring_memory[];
  return *reinterpret_cast<Shared*>(ring_memory);
}

// Every thread of the block calls this, once the barriers are initialised.
__device__ inline void publish_barriers() {
  cutlass::arch::fence_barrier_init();
  __syncthreads();
}

template <class Slot, int Slots>
struct Ring {
  struct Turn {
    int slot = 0;
    uint32_t phase = 0;

    __device__ void advance() {
      if (++slot == Slots) slot = 0, phase ^= 1;
    }
    __device__ void advance(unsigned count) {
      phase ^= (slot + count) / Slots % 2, slot = (slot + count) % Slots;
    }
    __device__ Turn previous() const {
      return slot ? Turn{slot - 1, phase} : Turn{Slots - 1, phase ^ 1};
    }
  };

  Slot slots[Slots];
  uint64_t full[Slots], empty[Slots];

  // Warps share out the slots. With a slot for each lane, the lanes would take turns.
  __device__ void initialise(int filling_arrivals, int releasing_arrivals) {
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
    for (int slot = warp; slot < Slots; slot += blockDim.x / 32) {
      if (!cute::elect_one_sync()) continue;
      Barrier::init(full + slot, filling_arrivals);
      Barrier::init(empty + slot, releasing_arrivals);
    }
  }

  __device__ Slot& await_empty(Turn turn) {
    Barrier::wait(empty + turn.slot, turn.phase ^ 1);
    return slots[turn.slot];
  }

  // Arrives once the thread's earlier cp.async copies have landed.
  __device__ void commit_copies(Turn turn) {
    cutlass::arch::cpasync_barrier_arrive_noinc(full + turn.slot);
  }

  // Arrives once for a whole warp's plain stores.
  __device__ void commit_stores(Turn turn) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) Barrier::arrive(full + turn.slot);
  }

  // As in CUTLASS's own main loop on cp.async, no proxy fence comes between this and a wgmma. One
  // would wait for all of the thread's loads and stores in global memory.
  __device__ Slot& await_full(Turn turn) {
    Barrier::wait(full + turn.slot, turn.phase);
    return slots[turn.slot];
  }

  // Arrives once for a warp whose wgmma has read the slot.
  __device__ void release(int slot) {
    if (threadIdx.x % 32 == 0) Barrier::arrive(empty + slot);
  }

  // Arrives for each thread, where they have read the slot themselves.
  __device__ void release_own(int slot) { Barrier::arrive(empty + slot); }

  __device__ void await_release(Turn turn) { Barrier::wait(empty + turn.slot, turn.phase); }
};

// The same in every lane, in a way that the compiler can see.
__device__ inline int warpgroup_index() {
  return __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
}

// Where a wgmma operand lies in shared memory. `leading` and `stride` are byte offsets.
__device__ inline uint64_t descriptor(const void* start, cute::SM90::GMMA::LayoutType layout,
                                      int leading, int stride) {
  return cute::cast_smem_ptr_to_uint(start) >> 4 | uint64_t(leading >> 4) << 16 |
         uint64_t(stride >> 4) << 32 | uint64_t(layout) << 62;
}

// sums += a @ b, where `a` is one descriptor or four registers.
template <class Op, class A, size_t... I, size_t... J>
__device__ void wgmma(const A* a, uint64_t b, float* sums, bool add, std::index_sequence<I...>,
                      std::index_sequence<J...>) {
  using cute::SM90::GMMA::ScaleOut;
  Op::fma(a[I]..., b, sums[J]..., add ? ScaleOut::One : ScaleOut::Zero);
}

template <class Op, class A, size_t Count, size_t Sums>
__device__ void wgmma(const A (&a)[Count], uint64_t b, float (&sums)[Sums], bool add) {
  wgmma<Op>(a, b, sums, add, std::make_index_sequence<Count>(), std::make_index_sequence<Sums>());
}

// Keeps the compiler from moving uses of these registers across a wgmma's start or end.
template <class T, int Slabs, int Sums>
__device__ void pin(T (&sums)[Slabs][Sums]) {
#pragma unroll
  for (int i = 0; i < Slabs * Sums; ++i) cute::warpgroup_fence_operand(sums[i / Sums][i % Sums]);
}

}  // namespace sparseconv
