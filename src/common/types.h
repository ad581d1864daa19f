// The plain views that cross from Python into the native core. None of them owns memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <type_traits>

#ifdef __CUDACC__
#define SC_HOST_DEVICE __host__ __device__ __forceinline__
#define SC_DEVICE __device__ __forceinline__
#else
#define SC_HOST_DEVICE inline
#define SC_DEVICE inline
#endif

namespace sparseconv {

enum class DType : int { kFloat16, kBFloat16, kFloat32, kFloat64 };

SC_HOST_DEVICE constexpr int size_of(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

// The type in which sums of `dtype` values are kept.
constexpr DType accumulator(DType dtype) { return size_of(dtype) == 2 ? DType::kFloat32 : dtype; }

template <class A, class B>
SC_HOST_DEVICE constexpr A ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
constexpr A round_up(A size, B step) {
  return ceil_div(size, step) * step;
}

// A tensor's first element, or null for None.
template <class T>
struct Ptr {
  T* data = nullptr;
  SC_HOST_DEVICE operator T*() const { return data; }
};

// A contiguous tensor whose length matters.
template <class T>
struct Span {
  T* data = nullptr;
  int64_t size = 0;
};

using Bytes = Span<std::byte>;

// A contiguous [rows, cols] tensor.
template <class T>
struct Array {
  T* data = nullptr;
  int64_t rows = 0, cols = 0;
};

// A contiguous tensor of one of the float types; `data` is null for None.
struct Floats {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
};

// How many rows are in use. A count in device memory lets a captured graph replay at another size.
struct Rows {
  const int32_t* count = nullptr;
  int capacity = 0;
  SC_HOST_DEVICE int size() const { return count ? *count : capacity; }
};

struct Matrix : Floats {
  int64_t rows = 0;  // with a count, the capacity
  int cols = 0;
  const int32_t* count = nullptr;

  SC_HOST_DEVICE Rows used() const { return {count, int(rows)}; }
};

// [offsets, groups, in, out], with strides in elements. `in` and `out` count one group's channels.
struct Weights : Floats {
  int offsets = 0, in = 0, out = 0;
  int64_t offset_stride = 0, in_stride = 0, out_stride = 0;
  int groups = 1;
  int64_t group_stride = 0;

  // The same memory, with its output channels divided among groups.
  Weights grouped(int count) const {
    Weights split = *this;
    split.groups = count, split.out = out / count, split.group_stride = split.out * out_stride;
    return split;
  }

  Weights group(int index) const {
    Weights one = moved(index * group_stride);
    one.groups = 1;
    return one;
  }

  // Each matrix's transpose.
  Weights transposed() const {
    Weights other = *this;
    other.in = out, other.out = in, other.in_stride = out_stride, other.out_stride = in_stride;
    return other;
  }

  Weights some_offsets(int first, int count) const {
    Weights part = moved(first * offset_stride);
    part.offsets = count;
    return part;
  }

  Weights mirrored() const {
    Weights other = moved((offsets - 1) * offset_stride);
    other.offset_stride = -offset_stride;
    return other;
  }

  SC_HOST_DEVICE int64_t index(int k, int i, int o) const {
    return k * offset_stride + i * in_stride + o * out_stride;
  }

 private:
  Weights moved(int64_t elements) const {
    Weights other = *this;
    other.data = static_cast<std::byte*>(data) + elements * size_of(dtype);
    return other;
  }
};

// The next five structs mirror the records in sparseconv/backends/contract.py.

constexpr int kMaxWidth = 8;

struct Sites {
  const int32_t* coords;  // [capacity, width]
  Rows rows;
  int width;
};

struct Links {
  const int32_t* table;  // [offsets, capacity]
  Rows rows;
  int offsets;
  bool mirrored;
};

struct Pattern {
  const int32_t *rows, *cols, *row_offsets;
  int num_rows, num_entries;
};

struct Norm {
  Floats mean, var, weight, bias;  // there is no norm where `mean` is null
  double eps = 0;
};

struct Epilogue {
  Floats bias;
  Norm norm;
  Floats residual;
  bool relu = false;
};

struct Stream {
  int device;        // the CUDA device, current for the call; on the CPU, the instruction set
  uintptr_t handle;  // a cudaStream_t; on the CPU, the number of threads
};

// Calls `body` with the coordinate width as a compile-time constant.
template <int Width = 2, class Body>
void with_width(int width, Body&& body) {
  if constexpr (Width > kMaxWidth) {
    throw std::invalid_argument("coordinates must have 2 to 8 columns");
  } else if (width == Width) {
    body(std::integral_constant<int, Width>{});
  } else {
    with_width<Width + 1>(width, body);
  }
}

}  // namespace sparseconv
