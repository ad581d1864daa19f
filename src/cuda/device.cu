#include "saved/device.h"

#include "cuda/runtime.cuh"

namespace sparseconv::saved {
namespace {

// For clean-up, which has nobody to tell.
void ignore(cudaError_t error) noexcept {
  if (error != cudaSuccess) cudaGetLastError();
}

}  // namespace

Block allocate_block(size_t bytes) {
  void* data = nullptr;
  const cudaError_t error = cudaMalloc(&data, bytes);
  if (error == cudaErrorMemoryAllocation) {
    ignore(error);
    throw OutOfMemory(bytes);
  }
  check(error);
  return Block(static_cast<std::byte*>(data), [](std::byte* block) { ignore(cudaFree(block)); });
}

void copy_bytes(void* to, const void* from, size_t bytes, Stream stream) {
  if (bytes) check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, native(stream)));
}

void synchronise(Stream stream) { check(cudaStreamSynchronize(native(stream))); }

DeviceScope::DeviceScope(int device) : device_(device) {
  if (const int count = device_count(); device >= std::min(count, kMaxDevices)) {
    throw std::invalid_argument("there is no CUDA device " + std::to_string(device) + ", only " +
                                std::to_string(count));
  }
  previous_ = enter_device(device);
}

DeviceScope::~DeviceScope() { leave_device(previous_); }

Stream DeviceScope::stream(void* handle, int) const {
  return {device_, reinterpret_cast<uintptr_t>(handle)};
}

Settings DeviceScope::settings(bool tf32) const {
  return {device_info(stream(nullptr, 0)).target, tf32};
}

Fence::Scope::Scope(Fence& fence, Stream stream) : fence_(fence), stream_(stream) {
  if (!fence.event_) {
    cudaEvent_t event;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    fence.event_.reset(event, [](cudaEvent_t made) { ignore(cudaEventDestroy(made)); });
  }
  check(cudaStreamWaitEvent(native(stream), static_cast<cudaEvent_t>(fence.event_.get())));
}

Fence::Scope::~Scope() {
  ignore(cudaEventRecord(static_cast<cudaEvent_t>(fence_.event_.get()), native(stream_)));
}

void Fence::wait() const noexcept {
  if (event_) ignore(cudaEventSynchronize(static_cast<cudaEvent_t>(event_.get())));
}

}  // namespace sparseconv::saved
