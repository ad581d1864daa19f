// Errors, launches and workspaces.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <string>

#include "cuda/declarations.h"

namespace sparseconv {

constexpr int kBlock = 256;
constexpr int kLeastSharedBytes = 100 << 10;  // of a multiprocessor, from Ampere on
constexpr unsigned kAllLanes = 0xFFFFFFFF;

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(error));
}

inline cudaStream_t native(Stream stream) { return reinterpret_cast<cudaStream_t>(stream.handle); }

inline void fill_bytes(void* data, int byte, size_t size, Stream stream) {
  if (size) check(cudaMemsetAsync(data, byte, size, native(stream)));
}

struct Launch {
  dim3 grid, block;
  Stream stream;
  size_t shared_bytes = 0;
  bool overlaps = false;
  int shared_in_all = 0;  // if set, a multiprocessor leaves the rest to its L1 cache

  // The kernel calls await_earlier_kernels() first, so it may start while they finish.
  Launch early() const { return {grid, block, stream, shared_bytes, true}; }
};

// A thread for each of `count` things, `layers` times over.
inline Launch for_each(int64_t count, Stream stream, int layers = 1) {
  return {dim3(unsigned(ceil_div(count, kBlock)), layers), kBlock, stream};
}

__device__ inline int64_t thread_index() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }

// The next kernel may start once this has returned. Until it calls this in turn, it may read what
// was written before this kernel, and nothing later.
__device__ inline void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// An empty grid is no error. A kernel that needs over 48 KB of `shared_bytes`, or sets
// `shared_in_all`, must ask for the same on every launch.
template <auto Kernel, class... Args>
void launch(const Launch& how, const Args&... args) {
  if (how.grid.x == 0 || how.grid.y == 0 || how.grid.z == 0) return;
  static std::atomic<bool> allowed[kMaxDevices];
  if ((how.shared_bytes > 48 << 10 || how.shared_in_all) && !allowed[how.stream.device]) {
    check(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               int(how.shared_bytes)));
    if (how.shared_in_all) {
      const int percent = 100 * how.shared_in_all / device_info(how.stream).shared_bytes;
      check(cudaFuncSetAttribute(Kernel, cudaFuncAttributePreferredSharedMemoryCarveout, percent));
    }
    allowed[how.stream.device] = true;
  }
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const bool early = how.overlaps && device_info(how.stream).target >= 90;
  const cudaLaunchConfig_t config{how.grid,           how.block, how.shared_bytes,
                                  native(how.stream), &overlap,  early};
  check(cudaLaunchKernelEx(&config, Kernel, args...));
}

// The size of a `Parts`, whose constructor takes them from an Arena.
template <class Parts, class... Args>
size_t bytes_of(const Args&... args) {
  Arena arena;
  Parts{arena, args...};
  return arena.used();
}

template <class Parts, class... Args>
Parts parts_of(Bytes buffer, const Args&... args) {
  Arena arena(buffer.data);
  const Parts parts{arena, args...};
  if (arena.used() > size_t(buffer.size)) throw std::invalid_argument("a buffer is too small");
  return parts;
}

}  // namespace sparseconv
