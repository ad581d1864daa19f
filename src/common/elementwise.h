// Operations with an independent result for each element. common/kernels defines them once, for
// both devices. They compute in the accumulator's type, and round once.
#pragma once

#include "common/context.h"

namespace sparseconv {

// `width` columns of `to`, from column `at`, become those of `from` from column `first`. Where
// `from` has no more, they become zeros.
void copy_columns(Matrix from, int first, Matrix to, int at, int width, const Context& context);

// Each column of `from` fills a run of equally many columns of `to`.
void repeat_columns(Matrix from, Matrix to, const Context& context);

// Row n of `to` becomes row `order[n]` of `from`, or with `undoes` the other way round. Both have
// one type and one shape.
void permute_rows(Matrix from, const int64_t* order, bool undoes, Matrix to,
                  const Context& context);

// The table of a map by which each row reads itself.
void number_rows(Rows rows, int32_t* table, const Context& context);

// The epilogue on `sums`, of which each `terms` adjacent columns add up to one of `out`. Any
// columns beyond those are ignored.
void finish_sums(Matrix sums, int terms, const Epilogue& epilogue, Matrix out,
                 const Context& context);

// Between weights of one group and a matrix [offsets * in, out], which may be padded in both. With
// `interleave` 2, each two of its rows alternate element by element.
void weights_to_matrix(Weights from, int in, int interleave, Matrix to, const Context& context);
void matrix_to_weights(Matrix from, Weights to, const Context& context);

enum class Activation : int { kNone, kRelu, kLeakyRelu, kElu, kGelu, kSilu, kSigmoid, kTanh };

struct Function {
  Activation kind;
  double slope;  // of a leaky ReLU below zero, or an ELU's alpha
};

// function(a + b), where `b` may be null.
void activate(Matrix a, Floats b, Function function, Floats out, const Context& context);

// `grad` times the slope at `feats`. For a ReLU, its result will do in place of its argument.
void activate_backward(Matrix feats, Floats grad, Function function, Floats out,
                       const Context& context);

inline bool suits(Matrix matrix, int multiple, DType dtype) {
  const bool aligned = kOnHost || reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0;
  return aligned && matrix.dtype == dtype && matrix.cols % multiple == 0;
}

// `matrix` as a kernel wants it: aligned, in `dtype`, and with zeros that fill each row to a
// `multiple` of columns. It is copied only where it has to be.
inline Matrix padded(Matrix matrix, int multiple, DType dtype, Context& context) {
  if (suits(matrix, multiple, dtype)) return matrix;
  const Matrix copy = context.matrix(matrix.used(), round_up(matrix.cols, multiple), dtype);
  copy_columns(matrix, 0, copy, 0, copy.cols, context);
  return copy;
}

// A copy of `count` columns from `first` on, in `dtype`.
inline Matrix some_columns(Matrix matrix, int first, int count, DType dtype, Context& context) {
  const Matrix copy = context.matrix(matrix.used(), count, dtype);
  copy_columns(matrix, first, copy, 0, count, context);
  return copy;
}

// Two matrices side by side, where `more` may have no columns.
inline Matrix joined(Matrix first, Matrix more, Context& context) {
  if (!more.cols) return first;
  const Matrix both = context.matrix(first.used(), first.cols + more.cols, first.dtype);
  copy_columns(first, 0, both, 0, first.cols, context);
  copy_columns(more, 0, both, first.cols, more.cols, context);
  return both;
}

// As `padded`, for a matrix that a kernel writes.
class Result : public Matrix {
 public:
  Result(Matrix out, int multiple, DType dtype, Context& context)
      : Matrix(suits(out, multiple, dtype)
                   ? out
                   : context.matrix(out.used(), round_up(out.cols, multiple), dtype)),
        out_(out) {}

  void finish(const Context& context) const {
    if (data != out_.data) copy_columns(*this, 0, out_, 0, out_.cols, context);
  }

 private:
  Matrix out_;
};

}  // namespace sparseconv
