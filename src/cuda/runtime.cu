#include <mutex>

#include "cuda/runtime.cuh"

namespace sparseconv {
namespace {

__global__ void probe() {}

}  // namespace

DeviceInfo device_info(Stream stream) {
  static DeviceInfo known[kMaxDevices];
  static std::once_flag once[kMaxDevices];
  if (stream.device >= kMaxDevices) throw std::invalid_argument("too many CUDA devices");
  DeviceInfo& info = known[stream.device];
  std::call_once(once[stream.device], [&] {
    check(cudaDeviceGetAttribute(&info.multiprocessors, cudaDevAttrMultiProcessorCount,
                                 stream.device));
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, probe));
    info.target = attributes.ptxVersion;
  });
  return info;
}

int device_count() {
  int count;
  check(cudaGetDeviceCount(&count));
  return count;
}

int current_device() {
  int device;
  check(cudaGetDevice(&device));
  return device;
}

void set_device(int device) { check(cudaSetDevice(device)); }

uintptr_t new_stream(int priority, Stream) {
  cudaStream_t stream;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority));
  return reinterpret_cast<uintptr_t>(stream);
}

}  // namespace sparseconv
