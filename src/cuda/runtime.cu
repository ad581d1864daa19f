#include <mutex>

#include "cuda/runtime.cuh"
#include "cuda/targets.h"

namespace sparseconv {
namespace {

__global__ void probe() {}

#ifdef SC_HOPPER
constexpr bool kHasHopperKernels = true;
#else
constexpr bool kHasHopperKernels = false;
#endif

// cuCtxGetCurrent and cuCtxSetCurrent, without linking to the driver.
struct Contexts {
  int (*get)(void**);
  int (*set)(void*);

  static const Contexts& of_driver() {
    static const Contexts found{find<void**>("cuCtxGetCurrent"), find<void*>("cuCtxSetCurrent")};
    return found;
  }

  template <class Argument>
  static auto find(const char* name) -> int (*)(Argument) {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault));
#else
    check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault));
#endif
    if (!function) throw std::runtime_error(std::string("the CUDA driver has no ") + name);
    return reinterpret_cast<int (*)(Argument)>(function);
  }
};

}  // namespace

DeviceInfo device_info(Stream stream) {
  static DeviceInfo known[kMaxDevices];
  static std::once_flag once[kMaxDevices];
  if (stream.device >= kMaxDevices) throw std::invalid_argument("too many CUDA devices");
  DeviceInfo& info = known[stream.device];
  std::call_once(once[stream.device], [&] {
    check(cudaDeviceGetAttribute(&info.multiprocessors, cudaDevAttrMultiProcessorCount,
                                 stream.device));
    check(cudaDeviceGetAttribute(&info.shared_bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor,
                                 stream.device));
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, probe));
    int major;
    check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, stream.device));
    info.target = kernel_target(major, attributes.ptxVersion, kHasHopperKernels);
  });
  return info;
}

int device_count() {
  int count;
  check(cudaGetDeviceCount(&count));
  return count;
}

// A new thread's current device is 0, but it has no context. Going back with cudaSetDevice would
// open one there, so the thread gets back the very context that it had, or none.
void* enter_device(int device) {
  const Contexts& contexts = Contexts::of_driver();
  void* previous = nullptr;
  if (contexts.get(&previous) != 0) previous = nullptr;
  check(cudaSetDevice(device));
  return previous;
}

void leave_device(void* previous) noexcept { Contexts::of_driver().set(previous); }

uintptr_t new_stream(int priority, Stream) {
  cudaStream_t stream;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority));
  return reinterpret_cast<uintptr_t>(stream);
}

}  // namespace sparseconv
