// What a session needs of its device, besides kernels. Each of cpu/ and cuda/ implements it.
#pragma once

#include <cstdio>
#include <functional>
#include <memory>
#include <new>

#include "common/context.h"

namespace sparseconv::saved {

// Memory of the device, which is given back with its last owner.
using Block = std::shared_ptr<std::byte>;
using Allocator = std::function<Block(size_t bytes)>;

class OutOfMemory : public std::bad_alloc {
 public:
  explicit OutOfMemory(size_t bytes) {
    std::snprintf(message_, sizeof(message_), "there is no memory for %zu bytes", bytes);
  }

  const char* what() const noexcept override { return message_; }

 private:
  char message_[64];
};

// The system's allocator, on the current device.
Block allocate_block(size_t bytes);

// Either side may be the host's memory. The copy is in the order of the stream.
void copy_bytes(void* to, const void* from, size_t bytes, Stream stream);
void synchronise(Stream stream);

// Makes a device current for its life, and says how to work on it.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope();

  // A GPU takes the `handle`, and a CPU the `threads`, where zero means all.
  Stream stream(void* handle, int threads) const;
  Settings settings(bool tf32) const;

 private:
  int device_;
  void* previous_ = nullptr;
};

// A place in the order of some stream's work.
class Fence {
 public:
  // It moves the fence to the end of `stream`, which first waits for the earlier place.
  class Scope {
   public:
    Scope(Fence& fence, Stream stream);
    Scope(const Scope&) = delete;
    ~Scope();

   private:
    Fence& fence_;
    Stream stream_;
  };

  void wait() const noexcept;

 private:
  std::shared_ptr<void> event_;
};

}  // namespace sparseconv::saved
