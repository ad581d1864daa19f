// Memory that only grows, so that a run of clouds soon allocates nothing.
#pragma once

#include "saved/device.h"

namespace sparseconv::saved {

class Workspace {
 public:
  explicit Workspace(Allocator allocate) : allocate_(std::move(allocate)) {}

  // At least so many bytes. If it has to grow, it waits for `stream`, and loses its contents.
  Bytes reserve(size_t bytes, Stream stream, size_t spare = 0) {
    if (bytes > size_ || !block_) {
      synchronise(stream);
      block_.reset(), size_ = 0;
      block_ = allocate_(std::max(bytes + spare, kAlignment));
      size_ = bytes + spare;
    }
    return {block_.get(), int64_t(bytes)};
  }

  // A `Parts`, whose constructor takes its buffers from an Arena.
  template <class Parts, class... Arguments>
  Parts divide(Stream stream, const Arguments&... arguments) {
    Arena sizes;
    Parts{sizes, arguments...};
    Arena memory(reserve(sizes.used(), stream, sizes.used() / 4).data);
    return Parts{memory, arguments...};
  }

  std::byte* data() const { return block_.get(); }
  size_t size() const { return size_; }

 private:
  Allocator allocate_;
  Block block_;
  size_t size_ = 0;
};

}  // namespace sparseconv::saved
