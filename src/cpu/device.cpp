#include "saved/device.h"

#include <cstring>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "cpu/parallel.h"

namespace sparseconv::saved {
namespace {

constexpr size_t kHugePage = 2 << 20;

}  // namespace

// Gathered rows lie far apart, so small pages would miss the TLB.
Block allocate_block(size_t bytes) {
  const std::align_val_t alignment{bytes >= kHugePage ? kHugePage : kAlignment};
  if (bytes > PTRDIFF_MAX) throw OutOfMemory(bytes);  // or rounding it up could wrap around
  auto* data = static_cast<std::byte*>(::operator new(bytes, alignment, std::nothrow));
  if (!data) throw OutOfMemory(bytes);
#ifdef MADV_HUGEPAGE
  if (bytes >= kHugePage) madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return Block(data, [alignment](std::byte* block) { ::operator delete(block, alignment); });
}

void copy_bytes(void* to, const void* from, size_t bytes, Stream stream) {
  cpu::parallel_ranges(stream, bytes, kHugePage, [=](size_t begin, size_t end) {
    std::memcpy(static_cast<std::byte*>(to) + begin, static_cast<const std::byte*>(from) + begin,
                end - begin);
  });
}

void synchronise(Stream) {}

DeviceScope::DeviceScope(int device) : device_(device) {}
DeviceScope::~DeviceScope() {}

Stream DeviceScope::stream(void*, int threads) const {
  constexpr int kFastestInstructions = 0;
  return {kFastestInstructions,
          uintptr_t(threads && cpu::has_team() ? threads : cpu::default_threads())};
}

Settings DeviceScope::settings(bool) const { return {}; }

Fence::Scope::Scope(Fence& fence, Stream stream) : fence_(fence), stream_(stream) {}
Fence::Scope::~Scope() {}
void Fence::wait() const noexcept {}

}  // namespace sparseconv::saved
