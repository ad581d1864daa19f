// Copies that change a matrix's type, layout or order.
#pragma once

#include "common/elementwise.h"
#include "common/kernels/vectors.h"

namespace sparseconv {
namespace {

template <class From, class To, int N, bool Pads>
struct CopyColumns {
  const From* from;
  To* to;
  int from_cols, to_cols, available;

  SC_DEVICE void operator()(int64_t row, int step) const {
    Vector<From, N> values{};
    if (!Pads || step * N < available) values = values.load(from, row * from_cols + step * N);
    Vector<To, N> results;
    for (int i = 0; i < N; ++i) results.at[i] = converted<To>(values.at[i]);
    results.store(to, row * to_cols + step * N);
  }
};

template <class From, class To>
struct RepeatColumns {
  const From* from;
  To* to;
  int cols, copies;

  SC_DEVICE void operator()(int64_t row, int col) const {
    const To value = converted<To>(from[row * cols + col]);
    for (int i = 0; i < copies; ++i) to[(row * cols + col) * copies + i] = value;
  }
};

// It moves bits, N of a row's 16-bit `units` at a time.
template <int N>
struct PermuteRows {
  const void* from;
  const int64_t* order;
  bool undoes;
  void* to;
  int units;

  SC_DEVICE void operator()(int64_t row, int step) const {
    const int64_t source = undoes ? row : order[row], target = undoes ? order[row] : row;
    Vector<uint16_t, N>::load(from, source * units + step * N).store(to, target * units + step * N);
  }
};

struct NumberRows {
  int32_t* table;

  SC_DEVICE void operator()(int64_t row, int) const { table[row] = int32_t(row); }
};

template <class From, class To>
struct WeightsToMatrix {
  Weights from;
  To* to;
  int in, cols, interleave;

  SC_DEVICE void operator()(int64_t row, int col) const {
    const int k = int(row) / in, i = int(row) % in, lane = int(row) % interleave;
    const bool real = i < from.in && col < from.out;
    const From value = real ? static_cast<const From*>(from.data)[from.index(k, i, col)] : From{};
    to[(row - lane) * cols + col * interleave + lane] = converted<To>(value);
  }
};

template <class From, class To>
struct MatrixToWeights {
  const From* from;
  Weights to;

  SC_DEVICE void operator()(int64_t row, int col) const {
    static_cast<To*>(to.data)[to.index(int(row) / to.in, int(row) % to.in, col)] =
        converted<To>(from[row * to.out + col]);
  }
};

// Calls `body` with the two addresses, as pointers of their types.
template <class Body>
void with_pointers(Floats from, Floats to, Body&& body) {
  with_type(from.dtype, [&](auto source) {
    with_type(to.dtype, [&](auto target) {
      body(static_cast<decltype(source)*>(from.data), static_cast<decltype(target)*>(to.data));
    });
  });
}

template <class From, class To>
void copy_typed(const From* from, Matrix source, int available, To* to, Matrix target, int width,
                const Context& context) {
  if (available < width) {
    return for_elements(
        target.used(), width, context,
        CopyColumns<From, To, 1, true>{from, to, source.cols, target.cols, available});
  }
  with_vector_width({source.cols, target.cols, width}, {from, to}, [&](auto vector) {
    constexpr int N = decltype(vector)::value;
    for_elements(target.used(), width / N, context,
                 CopyColumns<From, To, N, false>{from, to, source.cols, target.cols, available});
  });
}

template <class Pointer>
using Pointee = std::remove_pointer_t<Pointer>;

}  // namespace

void copy_columns(Matrix from, int first, Matrix to, int at, int width, const Context& context) {
  if (context.is_dry || !to.rows) return;
  const int sizes = from.cols | first | to.cols | at | width, per = 8 / size_of(from.dtype);
  const uintptr_t starts = uintptr_t(from.data) | uintptr_t(to.data);
  if (!kOnHost && from.dtype == to.dtype && sizes % kVectorWidth && !(sizes % per) &&
      !(starts % 8)) {
    from.dtype = to.dtype =
        DType::kFloat64;  // no whole vectors, but at least eight bytes at a time
    from.cols /= per, first /= per, to.cols /= per, at /= per, width /= per;
  }
  with_pointers(from, to, [&](auto* source, auto* target) {
    copy_typed(source + first, from, from.cols - first, target + at, to, width, context);
  });
}

void repeat_columns(Matrix from, Matrix to, const Context& context) {
  with_pointers(from, to, [&](auto* source, auto* target) {
    using Body = RepeatColumns<Pointee<decltype(source)>, Pointee<decltype(target)>>;
    for_elements(to.used(), from.cols, context,
                 Body{source, target, from.cols, to.cols / from.cols});
  });
}

void permute_rows(Matrix from, const int64_t* order, bool undoes, Matrix to,
                  const Context& context) {
  const int units = to.cols * (size_of(to.dtype) / 2);
  with_vector_width({units}, {from.data, to.data}, [&](auto vector) {
    constexpr int N = decltype(vector)::value;
    for_elements(to.used(), units / N, context,
                 PermuteRows<N>{from.data, order, undoes, to.data, units});
  });
}

void number_rows(Rows rows, int32_t* table, const Context& context) {
  for_elements(rows, 1, context, NumberRows{table});
}

void weights_to_matrix(Weights from, int in, int interleave, Matrix to, const Context& context) {
  with_pointers(from, to, [&](auto* source, auto* target) {
    using Body = WeightsToMatrix<Pointee<decltype(source)>, Pointee<decltype(target)>>;
    for_elements(to.used(), to.cols, context, Body{from, target, in, to.cols, interleave});
  });
}

void matrix_to_weights(Matrix from, Weights to, const Context& context) {
  with_pointers(from, to, [&](auto* source, auto* target) {
    using Body = MatrixToWeights<Pointee<decltype(source)>, Pointee<decltype(target)>>;
    for_elements(from.used(), to.out, context, Body{source, to});
  });
}

}  // namespace sparseconv
