// The order along a curve: keys on all threads, and then a radix sort on one.
#include <array>
#include <utility>

#include "common/curve_keys.h"
#include "cpu/parallel.h"

namespace sparseconv {
namespace {

constexpr int kDigitBits = 11, kDigits = 1 << kDigitBits, kRowsPerTask = 2048;

struct Keyed {
  uint64_t key;
  int64_t row;
};

// A stable sort. Returns whichever of the two buffers has the result.
const Keyed* sorted(Keyed* entries, Keyed* spare, int count, int bits) {
  for (int shift = 0; shift < bits; shift += kDigitBits) {
    std::array<int, kDigits> starts{};
    for (int i = 0; i < count; ++i) ++starts[(entries[i].key >> shift) % kDigits];
    int total = 0;
    for (int& start : starts) total += std::exchange(start, total);
    for (int i = 0; i < count; ++i) {
      spare[starts[(entries[i].key >> shift) % kDigits]++] = entries[i];
    }
    std::swap(entries, spare);
  }
  return entries;
}

}  // namespace

void order_along(Sites sites, const Curve& curve, Ptr<int64_t> order, Context& context) {
  const int count = sites.rows.capacity;
  Keyed* entries = context.take<Keyed>(count);
  Keyed* spare = context.take<Keyed>(count);
  if (context.is_dry) return;
  for_curve_keys(sites, curve, [&](const auto& key, bool is_first) {
    cpu::parallel_ranges(context.stream, count, kRowsPerTask, [&](int begin, int end) {
      for (int i = begin; i < end; ++i) {
        const int64_t row = is_first ? i : order.data[i];
        entries[i] = {key(row), row};
      }
    });
    const Keyed* result = sorted(entries, spare, count, key.bits);
    for (int i = 0; i < count; ++i) order.data[i] = result[i].row;
  });
}

}  // namespace sparseconv
