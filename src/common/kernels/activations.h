// Activations and their slopes, sums, and an epilogue on its own.
#pragma once

#include "common/elementwise.h"
#include "common/kernels/vectors.h"

namespace sparseconv {
namespace {

constexpr double kRootHalf = 0.70710678118654752440;
constexpr double kInverseRootTwoPi = 0.39894228040143267794;

template <class T>
SC_DEVICE T logistic(T x) {
  return 1 / (1 + std::exp(-x));
}

template <class T>
SC_DEVICE T normal_below(T x) {
  return (1 + std::erf(x * T(kRootHalf))) / 2;
}

template <class T>
SC_DEVICE T value_of(Activation kind, T slope, T x) {
  if (kind == Activation::kRelu) return rectify(x);
  if (kind == Activation::kLeakyRelu) return x > 0 ? x : slope * x;
  if (kind == Activation::kElu) return x > 0 ? x : slope * std::expm1(x);
  if (kind == Activation::kGelu) return x * normal_below(x);
  if (kind == Activation::kSilu) return x * logistic(x);
  if (kind == Activation::kSigmoid) return logistic(x);
  return kind == Activation::kTanh ? std::tanh(x) : x;
}

template <class T>
SC_DEVICE T times_slope(Activation kind, T slope, T x, T grad) {
  if (kind == Activation::kRelu) return x <= 0 ? 0 : grad;
  if (kind == Activation::kLeakyRelu) return x > 0 ? grad : slope * grad;
  if (kind == Activation::kElu) return x > 0 ? grad : grad * slope * std::exp(x);
  if (kind == Activation::kGelu)
    return grad * (normal_below(x) + x * T(kInverseRootTwoPi) * std::exp(-x * x / 2));
  if (kind == Activation::kSilu) return grad * logistic(x) * (1 + x * (1 - logistic(x)));
  if (kind == Activation::kSigmoid) return grad * logistic(x) * (1 - logistic(x));
  return kind == Activation::kTanh ? grad * (1 - std::tanh(x) * std::tanh(x)) : grad;
}

template <class T, int N, Activation Kind, bool Backward>
struct Activate {
  const void *a, *b;
  void* out;
  int cols;
  Accumulator<T> slope;

  SC_DEVICE void operator()(int64_t row, int step) const {
    using Sum = Accumulator<T>;
    const int64_t index = row * cols + step * N;
    const auto x = Vector<T, N>::load(a, index), y = b ? x.load(b, index) : Vector<T, N>{};
    Vector<T, N> results;
    for (int i = 0; i < N; ++i) {
      results.at[i] = T(Backward ? times_slope(Kind, slope, Sum(x.at[i]), Sum(y.at[i]))
                                 : value_of(Kind, slope, Sum(x.at[i]) + Sum(y.at[i])));
    }
    results.store(out, index);
  }
};

template <bool Backward, Activation Kind = Activation::kNone>
void run_function(Matrix a, Floats b, Function function, Floats out, const Context& context) {
  if constexpr (Kind != Activation::kTanh) {
    constexpr auto kNext = static_cast<Activation>(static_cast<int>(Kind) + 1);
    if (function.kind != Kind) return run_function<Backward, kNext>(a, b, function, out, context);
  }
  with_type(a.dtype, [&](auto zero) {
    using T = decltype(zero);
    with_vector_width({a.cols}, {a.data, b.data, out.data}, [&](auto vector) {
      constexpr int N = decltype(vector)::value;
      const Activate<T, N, Kind, Backward> body{a.data, b.data, out.data, a.cols,
                                                Accumulator<T>(function.slope)};
      for_elements(a.used(), a.cols / N, context, body);
    });
  });
}

template <class T>
struct FinishSums {
  Matrix sums;
  int terms;
  Epilogue epilogue;
  Matrix out;

  SC_DEVICE void operator()(int64_t row, int col) const {
    using Sum = Accumulator<T>;
    const Sum* own = static_cast<const Sum*>(sums.data) + row * sums.cols + col * terms;
    Sum value = own[0];
    for (int i = 1; i < terms; ++i) value += own[i];
    const Affine<Sum> affine(epilogue, col);
    const int64_t index = row * out.cols + col;
    value = value * affine.scale + affine.shift + element_or(epilogue.residual, index, Sum(0));
    static_cast<T*>(out.data)[index] = T(epilogue.relu ? rectify(value) : value);
  }
};

}  // namespace

void activate(Matrix a, Floats b, Function function, Floats out, const Context& context) {
  run_function<false>(a, b, function, out, context);
}

void activate_backward(Matrix feats, Floats grad, Function function, Floats out,
                       const Context& context) {
  run_function<true>(feats, grad, function, out, context);
}

void finish_sums(Matrix sums, int terms, const Epilogue& epilogue, Matrix out,
                 const Context& context) {
  with_type(out.dtype, [&](auto zero) {
    for_elements(out.used(), out.cols, context,
                 FinishSums<decltype(zero)>{sums, terms, epilogue, out});
  });
}

}  // namespace sparseconv
