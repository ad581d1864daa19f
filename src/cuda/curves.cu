// The order along a curve: a kernel for the keys, and CUB's radix sort of just the bits in use.
#include <cub/device/device_radix_sort.cuh>

#include "common/curve_keys.h"
#include "cuda/runtime.cuh"

namespace sparseconv {
namespace {

// `order` is the result of the keys before this one, or null.
template <class Key>
__global__ void make_keys(Key key, int count, const int64_t* order, uint64_t* keys, int64_t* rows) {
  const int64_t place = thread_index();
  if (place >= count) return;
  const int64_t row = order ? order[place] : place;
  keys[place] = key(row), rows[place] = row;
}

void sort_rows(const uint64_t* keys, const int64_t* rows, int count, int bits, int64_t* order,
               Context& context) {
  const Arena::Scope scope(context);
  uint64_t* sorted_keys = context.take<uint64_t>(count);
  size_t bytes = 0;
  const auto sort = [&](void* scratch) {
    check(cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, sorted_keys, rows, order, count, 0,
                                          std::max(bits, 1), native(context.stream)));
  };
  sort(nullptr);
  void* scratch = context.take<std::byte>(bytes);
  if (!context.is_dry) sort(scratch);
}

}  // namespace

void order_along(Sites sites, const Curve& curve, Ptr<int64_t> order, Context& context) {
  const int count = sites.rows.capacity;
  if (!count) return;
  uint64_t* keys = context.take<uint64_t>(count);
  int64_t* rows = context.take<int64_t>(count);
  for_curve_keys(sites, curve, [&](auto key, bool is_first) {
    const int64_t* earlier = is_first ? nullptr : order.data;
    if (!context.is_dry) {
      launch<make_keys<decltype(key)>>(for_each(count, context.stream), key, count, earlier, keys,
                                       rows);
    }
    sort_rows(keys, rows, count, key.bits, order.data, context);
  });
}

}  // namespace sparseconv
