// Where an operation runs, and the scratch memory that it may use.
#pragma once

#include <algorithm>

#include "common/types.h"

namespace sparseconv {

// Whether this module's kernels run on the host. Each of cpu/ and cuda/ defines it.
extern const bool kOnHost;

constexpr size_t kAlignment = 256;

// Stands for any buffer where only sizes matter. It is aligned, and is not the null of "none".
inline std::byte* const kNowhere = reinterpret_cast<std::byte*>(kAlignment);

// Hands out aligned parts of a buffer. Without a buffer, it only adds up their sizes.
class Arena {
 public:
  explicit Arena(void* base = kNowhere) : base_(reinterpret_cast<uintptr_t>(base)) {}

  template <class T>
  T* take(size_t count) {
    const uintptr_t start = base_ + used_;
    used_ += round_up(count * sizeof(T), kAlignment);
    peak_ = std::max(peak_, used_);
    return reinterpret_cast<T*>(start);
  }

  Bytes bytes(size_t size) { return {take<std::byte>(size), int64_t(size)}; }

  Matrix matrix(Rows rows, int cols, DType dtype) {
    void* data = take<std::byte>(size_t(rows.capacity) * cols * size_of(dtype));
    return {{data, dtype}, rows.capacity, cols, rows.count};
  }

  size_t used() const { return peak_; }

  // What is taken during a scope's life can be handed out again after it.
  class Scope {
   public:
    explicit Scope(Arena& arena) : arena_(arena), used_(arena.used_) {}
    ~Scope() { arena_.used_ = used_; }

   private:
    Arena& arena_;
    size_t used_;
  };

 private:
  uintptr_t base_;
  size_t used_ = 0, peak_ = 0;
};

enum class Algorithm : int { kAuto, kGatherGemmScatter, kImplicitGemm };

// How a GPU computes products. Kernels for an older target also run on a newer one.
struct Settings {
  int target = 0;
  bool tf32 = false;
  Algorithm algorithm = Algorithm::kAuto;
};

// An operation that takes a context is called twice. The dry call does no work, and so tells the
// caller how much scratch memory to lend to the real one.
struct Context : Arena {
  Stream stream;
  Settings settings;
  bool is_dry;
  bool fills_device = false;  // set by an operation beside whose kernels no other has room

  Context(Stream stream, Settings settings) : stream(stream), settings(settings), is_dry(true) {}

  Context(Stream stream, Settings settings, void* scratch)
      : Arena(scratch), stream(stream), settings(settings), is_dry(false) {}
};

}  // namespace sparseconv
