// What the kernels in this folder share. Each device compiles them once, after it has defined
//
//   template <class Body> void for_elements(Rows rows, int cols, const Context&, Body body);
//
// which calls body(row, col) for each element in any order, and kVectorWidth, the number of
// adjacent values that one call should move where it can.
#pragma once

#include <initializer_list>

#include "common/context.h"
#include "common/numbers.h"

namespace sparseconv {
namespace {

// Calls `body` with kVectorWidth as a constant if the sizes and addresses allow, and else with 1.
template <class Body>
void with_vector_width(std::initializer_list<int> sizes, std::initializer_list<const void*> starts,
                       Body&& body) {
  bool whole = true;
  for (const int size : sizes) whole &= size % kVectorWidth == 0;
  for (const void* start : starts) whole &= reinterpret_cast<uintptr_t>(start) % 16 == 0;
  if (whole) return body(std::integral_constant<int, kVectorWidth>{});
  body(std::integral_constant<int, 1>{});
}

template <class To, class From>
SC_DEVICE To converted(From value) {
  return To(Accumulator<To>(Accumulator<From>(value)));
}

struct ClearBytes {
  static constexpr int kUnitBytes = 16, kUnitsPerRow = 256;
  std::byte* data;
  int64_t size;

  SC_DEVICE void operator()(int64_t row, int col) const {
    const int64_t first = (row * kUnitsPerRow + col) * kUnitBytes;
    if (first + kUnitBytes <= size) return Vector<uint32_t, 4>{}.store(data + first, 0);
    for (int64_t at = first; at < size; ++at) data[at] = std::byte{0};
  }
};

// `data` is aligned to 16 bytes.
void clear_bytes(void* data, int64_t size, const Context& context) {
  const int rows = int(ceil_div(size, ClearBytes::kUnitBytes * ClearBytes::kUnitsPerRow));
  for_elements({nullptr, rows}, ClearBytes::kUnitsPerRow, context,
               ClearBytes{static_cast<std::byte*>(data), size});
}

}  // namespace
}  // namespace sparseconv
