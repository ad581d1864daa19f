// These passes wait on memory, so one build serves every instruction set.
#include "common/batch_norm.h"

#include <cmath>
#include <vector>

#include "common/elementwise.h"
#include "cpu/instruction_sets.h"
#include "cpu/parallel.h"

namespace sparseconv {
namespace {

using namespace cpu;

constexpr int64_t kRowsPerTask = 512;

template <class T>
struct Statistics {
  T *mean, *var, *inverse_deviation, *scale, *shift;

  Statistics(Floats rows, int64_t channels)
      : mean(static_cast<T*>(rows.data)),
        var(mean + channels),
        inverse_deviation(var + channels),
        scale(inverse_deviation + channels),
        shift(scale + channels) {}

  void set(const Norm& norm, int64_t c, double centre, double variance, double unbiased) const {
    const double inverse = 1 / std::sqrt(variance + norm.eps);
    mean[c] = T(centre), var[c] = T(unbiased), inverse_deviation[c] = T(inverse);
    scale[c] = T(inverse * element_or(norm.weight, c, 1.0));
    shift[c] = element_or(norm.bias, c, T(0));
  }

  T normalise(T value, int64_t c) const { return (value - mean[c]) * scale[c] + shift[c]; }
};

// Calls `body(i, c)` for each element i of the rows, which is in channel c. The body is a copy, so
// that the compiler knows that no store changes what it has captured.
template <class Body>
void for_elements(int64_t begin, int64_t end, int64_t channels, const Body body) {
  for (int64_t row = begin; row < end; ++row) {
#pragma omp simd
    for (int64_t c = 0; c < channels; ++c) body(row * channels + c, c);
  }
}

template <class Body>
void map_elements(Matrix shape, Stream stream, const Body& body) {
  parallel_ranges(stream, shape.rows, kRowsPerTask,
                  [&](int64_t begin, int64_t end) { for_elements(begin, end, shape.cols, body); });
}

// Two sums for each channel, [2, C], in a fixed order. `add(i, c, first, second)` adds to them.
template <class Add>
std::vector<double> sum_channels(Matrix shape, Stream stream, const Add& add) {
  constexpr int64_t kSpacing = 16;  // keeps two tasks' sums off one cache line
  const int64_t channels = shape.cols, stride = 2 * channels + kSpacing;
  std::vector<double> partials(ceil_div(shape.rows, kRowsPerTask) * stride), sums(2 * channels);
  parallel_ranges(stream, shape.rows, kRowsPerTask, [&](int64_t begin, int64_t end) {
    double* own = partials.data() + begin / kRowsPerTask * stride;
    for_elements(begin, end, channels,
                 [=](int64_t i, int64_t c) { add(i, c, own[c], own[channels + c]); });
  });
  for (size_t start = 0; start < partials.size(); start += stride) {
    for (size_t c = 0; c < sums.size(); ++c) sums[c] += partials[start + c];
  }
  return sums;
}

template <class T>
void measure(Matrix feats, const Norm& norm, Tracking tracking, Statistics<T> statistics,
             Stream stream) {
  // Taken about the first row, the moments do not cancel when the mean dwarfs the deviation.
  const T* x = static_cast<const T*>(feats.data);
  const auto sums =
      sum_channels(feats, stream, [=](int64_t i, int64_t c, double& sum, double& squares) {
        const double distance = double(x[i]) - x[c];
        sum += distance, squares += distance * distance;
      });
  const double rows = std::max<int64_t>(feats.rows, 1);
  for (int c = 0; c < feats.cols; ++c) {
    const double distance = sums[c] / rows, mean = feats.rows ? x[c] + distance : 0;
    const double var = rectify(sums[feats.cols + c] / rows - distance * distance);
    const double unbiased = var * rows / std::max(rows - 1, 1.0);
    statistics.set(norm, c, mean, var, unbiased);
    if (rows > 1) tracking.update(norm, c, mean, unbiased);
  }
  if (rows > 1 && tracking.batches) ++*tracking.batches;
}

// `passed(i, c)` is the gradient that gets through the ReLU.
template <class T, class Passed>
void differentiate(Matrix feats, Statistics<T> statistics, const Passed& passed, bool is_fixed,
                   T* for_feats, T* for_weight, T* for_bias, Stream stream) {
  const T* x = static_cast<const T*>(feats.data);
  const auto sums =
      sum_channels(feats, stream, [=](int64_t i, int64_t c, double& sum, double& dot) {
        const double grad = passed(i, c);
        sum += grad, dot += grad * (x[i] - statistics.mean[c]);
      });

  // What reaches the features through the mean and the variance is a line in each channel.
  std::vector<T> line(sums.size());
  T *const intercept = line.data(), *const slope = intercept + feats.cols;
  for (int c = 0; c < feats.cols; ++c) {
    const double dot = sums[feats.cols + c] * statistics.inverse_deviation[c];
    for_weight[c] = T(dot), for_bias[c] = T(sums[c]);
    intercept[c] = T(sums[c] / feats.rows);
    slope[c] = T(dot * statistics.inverse_deviation[c] / feats.rows);
  }
  if (is_fixed) {
    return map_elements(feats, stream, [=](int64_t i, int64_t c) {
      for_feats[i] = passed(i, c) * statistics.scale[c];
    });
  }
  map_elements(feats, stream, [=](int64_t i, int64_t c) {
    const T shared = intercept[c] + slope[c] * (x[i] - statistics.mean[c]);
    for_feats[i] = (passed(i, c) - shared) * statistics.scale[c];
  });
}

// `value`, unless the ReLU cuts at `sum`. NaN passes.
template <class T>
T gate(T sum, T value) {
  return sum <= 0 ? 0 : value;
}

template <class T>
T* data(Floats floats) {
  return static_cast<T*>(floats.data);
}

// Another matrix of the shape of `like`, or none, in the type of the sums.
Matrix wide_input(Floats values, Matrix like, Context& context) {
  const Matrix given{values, like.rows, like.cols};
  return values.data ? padded(given, 1, accumulator(like.dtype), context) : Matrix{};
}

template <class T>
void write_normalised(Matrix feats, Statistics<T> found, const T* added, bool relu, T* y,
                      Stream stream) {
  const auto write = [&](auto sum) {
    if (!relu) return map_elements(feats, stream, [=](int64_t i, int64_t c) { y[i] = sum(i, c); });
    map_elements(feats, stream, [=](int64_t i, int64_t c) { y[i] = gate(sum(i, c), sum(i, c)); });
  };
  const T* x = data<T>(feats);
  if (!added) return write([=](int64_t i, int64_t c) { return found.normalise(x[i], c); });
  write([=](int64_t i, int64_t c) { return found.normalise(x[i], c) + added[i]; });
}

}  // namespace

void batch_norm(Matrix feats, Norm norm, Source source, Tracking tracking, Floats residual,
                bool relu, Floats out, Floats statistics, Context& context, Bytes) {
  const Matrix x = wide_input(feats, feats, context), added = wide_input(residual, feats, context);
  const DType wide = accumulator(feats.dtype);
  const Result y({out, feats.rows, feats.cols}, 1, wide, context);
  if (!statistics.data) statistics = context.matrix({nullptr, kStatistics}, feats.cols, wide);
  if (context.is_dry) return;
  with_kernels(wide, context.stream, [&](const auto&, auto zero) {
    using T = decltype(zero);
    const Statistics<T> found(statistics, feats.cols);
    const Matrix values{x, feats.rows, feats.cols};
    if (source == Source::kBatch) measure(values, norm, tracking, found, context.stream);
    for (int c = 0; source == Source::kRunning && c < feats.cols; ++c) {
      const double var = element<double>(norm.var, c);
      found.set(norm, c, element<double>(norm.mean, c), var, var);
    }
    write_normalised(values, found, data<T>(added), relu, data<T>(y), context.stream);
  });
  y.finish(context);
}

void batch_norm_backward(Matrix feats, Floats out, Floats statistics, Matrix grad, int first,
                         bool relu, bool is_fixed, Floats for_feats, Floats for_weight,
                         Floats for_bias, Floats for_residual, Context& context, Bytes) {
  const DType wide = accumulator(feats.dtype);
  if (grad.cols != feats.cols) grad = some_columns(grad, first, feats.cols, wide, context);
  const Matrix values{wide_input(feats, feats, context), feats.rows, feats.cols};
  const Matrix outs = wide_input(out, feats, context), grads = wide_input(grad, feats, context);
  const Result through({for_feats, feats.rows, feats.cols}, 1, wide, context);
  const Result masked({for_residual, for_residual.data ? feats.rows : 0, feats.cols}, 1, wide,
                      context);
  if (context.is_dry) return;
  with_kernels(wide, context.stream, [&](const auto&, auto zero) {
    using T = decltype(zero);
    const Statistics<T> found(statistics, feats.cols);
    const auto run = [&](auto passed) {
      differentiate(values, found, passed, is_fixed, data<T>(through), data<T>(for_weight),
                    data<T>(for_bias), context.stream);
    };

    const T *x = data<T>(values), *y = data<T>(outs), *g = data<T>(grads);
    if (T* gated = data<T>(masked); for_residual.data) {
      map_elements(values, context.stream,
                   [=](int64_t i, int64_t) { gated[i] = gate(y[i], g[i]); });
      run([=](int64_t i, int64_t) { return gated[i]; });
    } else if (relu) {
      run([=](int64_t i, int64_t c) { return gate(found.normalise(x[i], c), g[i]); });
    } else {
      run([=](int64_t i, int64_t) { return g[i]; });
    }
  });
  through.finish(context), masked.finish(context);
}

void sum_rows(Matrix matrix, Floats out, Context& context) {
  if (context.is_dry) return;
  with_type(matrix.dtype, [&](auto zero) {
    using T = decltype(zero);
    const T* x = data<T>(matrix);
    const auto sums = sum_channels(
        matrix, context.stream,
        [=](int64_t i, int64_t, double& sum, double&) { sum += Accumulator<T>(x[i]); });
    for (int c = 0; c < matrix.cols; ++c) set_element(out, c, sums[c]);
  });
}

}  // namespace sparseconv
