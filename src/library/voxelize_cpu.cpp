#include <numeric>

#include "cpu/parallel.h"
#include "library/voxelize.h"

namespace sparseconv::library {

template <class Body>
void for_indices(int64_t count, const Body& body, Stream stream) {
  constexpr int kIndicesPerTask = 4096;
  cpu::parallel_ranges(stream, count, kIndicesPerTask, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) body(index);
  });
}

template void for_indices(int64_t, const Locate&, Stream);
template void for_indices(int64_t, const NumberPoints&, Stream);
template void for_indices(int64_t, const MergePoints&, Stream);

size_t sort_workspace_bytes(int count) { return (size_t(count) + 2) * sizeof(int32_t); }

void sort_pairs(Pairs from, Pairs to, int count, int largest, Bytes workspace, Stream) {
  auto* starts = reinterpret_cast<int32_t*>(workspace.data);
  std::fill_n(starts, largest + 2, 0);
  for (int i = 0; i < count; ++i) ++starts[from.keys[i] + 1];
  std::partial_sum(starts, starts + largest + 2, starts);
  for (int i = 0; i < count; ++i) {
    const int place = starts[from.keys[i]]++;
    to.keys[place] = from.keys[i], to.values[place] = from.values[i];
  }
}

}  // namespace sparseconv::library
