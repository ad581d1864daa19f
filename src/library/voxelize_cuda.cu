#include <cub/device/device_radix_sort.cuh>

#include "cuda/runtime.cuh"
#include "library/voxelize.h"

namespace sparseconv::library {
namespace {

template <class Body>
__global__ void each_index(int64_t count, const Body body) {
  if (const int64_t index = thread_index(); index < count) body(index);
}

// With no `workspace`, it only says how many bytes that needs.
size_t radix_sort(void* workspace, size_t bytes, Pairs from, Pairs to, int count, int bits,
                  cudaStream_t stream) {
  check(cub::DeviceRadixSort::SortPairs(workspace, bytes, reinterpret_cast<uint32_t*>(from.keys),
                                        reinterpret_cast<uint32_t*>(to.keys), from.values,
                                        to.values, count, 0, bits, stream));
  return bytes;
}

}  // namespace

template <class Body>
void for_indices(int64_t count, const Body& body, Stream stream) {
  launch<each_index<Body>>(for_each(count, stream), count, body);
}

template void for_indices(int64_t, const Locate&, Stream);
template void for_indices(int64_t, const NumberPoints&, Stream);
template void for_indices(int64_t, const MergePoints&, Stream);

size_t sort_workspace_bytes(int count) {
  return radix_sort(nullptr, 0, {}, {}, count, 32, nullptr);
}

void sort_pairs(Pairs from, Pairs to, int count, int largest, Bytes workspace, Stream stream) {
  int bits = 1;
  while (largest >> bits) ++bits;
  radix_sort(workspace.data, workspace.size, from, to, count, bits, native(stream));
}

}  // namespace sparseconv::library
