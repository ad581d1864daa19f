// Batch norm, fused with a residual and a ReLU.
//
// Each direction reads the features twice: once for two sums a channel, and once to write its
// results. A convolution's epilogue may have taken the sums already. Partial sums are added in a
// fixed order. Blocks that a capacity has beyond the rows in use add zeros, and so change no bit.
#include <algorithm>

#include "common/batch_norm.h"
#include "common/elementwise.h"
#include "common/numbers.h"
#include "cuda/totals.cuh"

namespace sparseconv {
namespace {

constexpr int kMostBlocks = Partials::kRun, kUnroll = 4;

// Values that this pass is the last to need, which should not crowd its results out of the L2
// cache.
template <class Values>
__device__ Values load_last(const void* base, int64_t i) {
  if constexpr (sizeof(Values) == sizeof(uint4)) {
    const auto* first = static_cast<const std::byte*>(base) + i * sizeof(Values::at[0]);
    const uint4 bits = __ldcs(reinterpret_cast<const uint4*>(first));
    Values values;
    memcpy(&values, &bits, sizeof(bits));
    return values;
  } else {
    return Values::load(base, i);
  }
}

// A pass that sums deals the rows out to its blocks in turn. One that writes gives each a run of
// them, and begins with the last, which the kernel before it has left in the L2 cache.
enum Pass { kSums, kWrites };

// A thread keeps to V adjacent channels, so what it knows of them stays in registers.
template <int V>
struct Walk {
  int across, down, channel;
  int64_t row, rows, end, step;

  SC_HOST_DEVICE static int threads_across(int cols) {
    return cols / V < kBlock ? cols / V : kBlock;
  }

  static Launch blocks(Matrix m, int most, Stream stream) {
    const int across = threads_across(m.cols), rows_at_once = kBlock / across * kUnroll;
    const dim3 grid(std::clamp<int64_t>(ceil_div(m.rows, rows_at_once), 1, most),
                    ceil_div(m.cols / V, across));
    return Launch{grid, kBlock, stream}.early();
  }

  __device__ Walk(Matrix m, Pass pass)
      : across(threads_across(m.cols)),
        down(kBlock / across),
        channel((blockIdx.y * across + threadIdx.x % across) * V) {
    await_earlier_kernels();
    end = rows = m.used().size(), step = down * kUnroll;
    if (pass == kSums) {
      row = blockIdx.x * step, step *= gridDim.x;
    } else {
      const int64_t run = ceil_div(uint32_t(rows), uint32_t(gridDim.x * step)) * step;
      row = (gridDim.x - 1 - blockIdx.x) * run, end = min(row + run, rows);
    }
    row += threadIdx.x / across;
    if (channel >= m.cols || threadIdx.x >= across * down) channel = 0, row = rows;
  }

  __device__ Vector<float, V> of_channels(const float* rows, int which, Matrix m) const {
    return Vector<float, V>::load(rows, which * m.cols + channel);
  }

  __device__ int64_t index(int64_t of_row, int pitch) const { return of_row * pitch + channel; }

  // Calls use(load(row), index) for each of the thread's rows, with several loads in flight.
  template <class Load, class Use>
  __device__ void over_rows(Matrix m, Load load, Use use) const {
    for (int64_t first = row; first < end; first += step) {
      decltype(load(0)) loaded[kUnroll];
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        if (first + i * down < rows) loaded[i] = load(first + i * down);
      }
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        if (first + i * down < rows) use(loaded[i], index(first + i * down, m.cols));
      }
    }
  }

  // The block's rows are one part.
  __device__ void reduce(const float2 (&sums)[V], Matrix m, Partials partials) const {
    __shared__ float2 shared[kBlock * V];
#pragma unroll
    for (int i = 0; i < V; ++i) shared[threadIdx.x * V + i] = sums[i];
    __syncthreads();
    for (int own = threadIdx.x; own < across * V; own += kBlock) {
      float2 total{};
      for (int i = 0; i < down; ++i) {
        total.x += shared[i * across * V + own].x, total.y += shared[i * across * V + own].y;
      }
      const int col = blockIdx.y * across * V + own;
      if (col < m.cols) partials.at(col, blockIdx.x) = total;
    }
  }
};

// Sums are taken about the first row, so a large mean does not swamp the variance.
template <class T, int V>
__global__ void __launch_bounds__(kBlock) sum_moments(Matrix feats, Partials partials) {
  using Values = Vector<T, V>;
  const Walk<V> walk(feats, kSums);
  const Values origin = walk.rows ? Values::load(feats.data, walk.channel) : Values{};
  float2 sums[V] = {};
  walk.over_rows(
      feats, [&](int64_t row) { return Values::load(feats.data, walk.index(row, feats.cols)); },
      [&](const Values& x, int64_t) {
#pragma unroll
        for (int i = 0; i < V; ++i) {
          const float distance = float(x.at[i]) - float(origin.at[i]);
          sums[i].x += distance, sums[i].y += distance * distance;
        }
      });
  walk.reduce(sums, feats, partials);
}

__global__ void __launch_bounds__(kBlock) finish_moments(Matrix feats, Partials partials, Norm norm,
                                                         Tracking tracking, float* statistics) {
  await_earlier_kernels();
  const int channel = channel_of_totals(), used = feats.used().size();
  const float origin = used && channel < feats.cols ? element<float>(feats, channel) : 0;
  const int own = min(channel, feats.cols - 1);  // loaded now, to wait for memory once
  const double weight = element_or(norm.weight, own, 1.0), bias = element_or(norm.bias, own, 0.0);
  double2 sum;
  if (!add_up(partials, feats, sum, AboutOrigin{bool(partials.rows), origin})) return;
  const double rows = max(used, 1), distance = sum.x / rows, mean = origin + distance;
  const double var = rectify(sum.y / rows - distance * distance), inverse = rsqrt(var + norm.eps);
  const double scale = inverse * weight;
  statistics[kMean * feats.cols + channel] = mean;
  const double unbiased = var * rows / max(used - 1, 1);
  statistics[kVariance * feats.cols + channel] = unbiased;
  statistics[kInverseDeviation * feats.cols + channel] = inverse;
  statistics[kScale * feats.cols + channel] = scale;
  statistics[kShift * feats.cols + channel] = bias - mean * scale;
  if (used > 1) tracking.update(norm, channel, mean, unbiased);
}

__global__ void copy_running(Norm norm, int cols, float* statistics) {
  await_earlier_kernels();
  const int channel = thread_index();
  if (channel >= cols) return;
  const Affine<float> affine({{}, norm}, channel);
  const float var = element<float>(norm.var, channel);
  statistics[kMean * cols + channel] = element<float>(norm.mean, channel);
  statistics[kVariance * cols + channel] = var;
  statistics[kInverseDeviation * cols + channel] = 1 / sqrtf(var + float(norm.eps));
  statistics[kScale * cols + channel] = affine.scale;
  statistics[kShift * cols + channel] = affine.shift;
}

// Without `statistics`, it reads the running ones, which saves a launch.
template <class T, int V>
__global__ void __launch_bounds__(kBlock)
    write_normalised(Matrix feats, const float* statistics, Norm norm, const void* residual,
                     bool relu, void* out, int64_t* batches) {
  using Values = Vector<T, V>;
  struct Loaded {
    Values x, added;
  };
  const Walk<V> walk(feats, kWrites);
  Vector<float, V> scale, shift;
  if (statistics) {
    scale = walk.of_channels(statistics, kScale, feats);
    shift = walk.of_channels(statistics, kShift, feats);
  } else {
    __shared__ float2 shared[kBlock * V];  // each channel is worked out once for the block
    const int first = blockIdx.y * walk.across * V;
    for (int i = threadIdx.x; i < min(walk.across * V, feats.cols - first); i += kBlock) {
      const Affine<float> affine({{}, norm}, first + i);
      shared[i] = {affine.scale, affine.shift};
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const float2 own = shared[max(walk.channel - first, 0) + i];
      scale.at[i] = own.x, shift.at[i] = own.y;
    }
  }
  if (batches && walk.rows > 1 && thread_index() == 0 && blockIdx.y == 0) ++*batches;
  walk.over_rows(
      feats,
      [&](int64_t row) {
        const int64_t index = walk.index(row, feats.cols);
        return Loaded{load_last<Values>(feats.data, index),
                      residual ? load_last<Values>(residual, index) : Values{}};
      },
      [&](const Loaded& in, int64_t index) {
        Values y;
#pragma unroll
        for (int i = 0; i < V; ++i) {
          const float value =
              fmaf(float(in.x.at[i]), scale.at[i], shift.at[i]) + float(in.added.at[i]);
          y.at[i] = T(relu ? rectify(value) : value);
        }
        y.store(out, index);
      });
}

template <class T, int V>
__global__ void __launch_bounds__(kBlock) sum_values(Matrix matrix, Partials partials) {
  using Values = Vector<T, V>;
  const Walk<V> walk(matrix, kSums);
  float2 sums[V] = {};
  walk.over_rows(
      matrix, [&](int64_t row) { return Values::load(matrix.data, walk.index(row, matrix.cols)); },
      [&](const Values& x, int64_t) {
#pragma unroll
        for (int i = 0; i < V; ++i) sums[i].x += float(x.at[i]);
      });
  walk.reduce(sums, matrix, partials);
}

__global__ void __launch_bounds__(kBlock)
    finish_values(Matrix matrix, Partials partials, float* out) {
  await_earlier_kernels();
  double2 sum;
  if (add_up(partials, matrix, sum, AboutMean{})) out[channel_of_totals()] = sum.x;
}

struct Backward {
  Matrix feats;
  const void *out, *grad;
  int grad_pitch;
  const float* statistics;
  bool relu, is_fixed;
  float *for_weight, *for_bias;
};

// Calls use(i, normalised feature, gradient before the ReLU) for each channel, then done(index).
template <class T, Pass P, int V, class Use, class Done>
__device__ void over_gradients(const Backward& p, const Walk<V>& walk, Use use, Done done) {
  using Values = Vector<T, V>;
  struct Loaded {
    Values x, y, grad;
  };
  const auto mean = walk.of_channels(p.statistics, kMean, p.feats);
  const auto scale = walk.of_channels(p.statistics, kScale, p.feats);
  const auto shift = walk.of_channels(p.statistics, kShift, p.feats);
  walk.over_rows(
      p.feats,
      [&](int64_t row) {
        const auto load = [&](const void* data, int pitch) {
          const int64_t index = walk.index(row, pitch);
          return P == kWrites ? load_last<Values>(data, index) : Values::load(data, index);
        };
        return Loaded{load(p.feats.data, p.feats.cols),
                      p.out ? load(p.out, p.feats.cols) : Values{}, load(p.grad, p.grad_pitch)};
      },
      [&](const Loaded& in, int64_t index) {
#pragma unroll
        for (int i = 0; i < V; ++i) {
          const float x = in.x.at[i];
          const float y = p.out ? float(in.y.at[i]) : fmaf(x, scale.at[i], shift.at[i]);
          use(i, x - mean.at[i], p.relu && y <= 0 ? 0.f : float(in.grad.at[i]));
        }
        done(index);
      });
}

template <class T, int V>
__global__ void __launch_bounds__(kBlock, 2) sum_gradients(Backward p, Partials partials) {
  const Walk<V> walk(p.feats, kSums);
  float2 sums[V] = {};
  over_gradients<T, kSums>(
      p, walk, [&](int i, float centred, float g) { sums[i].x += g * centred, sums[i].y += g; },
      [](int64_t) {});
  walk.reduce(sums, p.feats, partials);
}

__global__ void __launch_bounds__(kBlock) finish_gradients(Backward p, Partials partials) {
  await_earlier_kernels();
  const int channel = channel_of_totals();
  const float mean = p.statistics[kMean * p.feats.cols + min(channel, p.feats.cols - 1)];
  double2 sum;
  if (!add_up(partials, p.feats, sum, AboutMean{bool(partials.rows), mean})) return;
  p.for_weight[channel] = sum.x * p.statistics[kInverseDeviation * p.feats.cols + channel];
  p.for_bias[channel] = sum.y;
}

template <class T, int V>
__global__ void __launch_bounds__(kBlock, 2)
    write_gradients(Backward p, void* for_feats, void* for_residual) {
  const Walk<V> walk(p.feats, kWrites);
  const auto scale = walk.of_channels(p.statistics, kScale, p.feats);
  const auto inverse = walk.of_channels(p.statistics, kInverseDeviation, p.feats);
  auto slope = walk.of_channels(p.for_weight, 0, p.feats);
  auto level = walk.of_channels(p.for_bias, 0, p.feats);
#pragma unroll
  for (int i = 0; i < V; ++i) slope.at[i] *= inverse.at[i] / walk.rows, level.at[i] /= walk.rows;
  Vector<T, V> through, masked;
  over_gradients<T, kWrites>(
      p, walk,
      [&](int i, float centred, float g) {
        through.at[i] = T(scale.at[i] * (p.is_fixed ? g : g - level.at[i] - centred * slope.at[i]));
        masked.at[i] = T(g);
      },
      [&](int64_t index) {
        through.store(for_feats, index);
        if (for_residual) masked.store(for_residual, index);
      });
}

// Calls `body` with a value of the type, and with how many a thread can load at once.
template <class Body>
void with_vector(Matrix m, Body&& body) {
  with_narrow_type(m.dtype, [&](auto zero) {
    constexpr int kWide = 16 / sizeof(zero);
    if (m.cols % kWide == 0) return body(zero, std::integral_constant<int, kWide>{});
    body(zero, std::integral_constant<int, 1>{});
  });
}

// Another matrix of the shape and type of `like`, or none, on a 16-byte boundary.
const void* aligned_data(Floats values, Matrix like, Context& context) {
  if (!values.data) return nullptr;
  return padded({values, like.rows, like.cols, like.count}, 1, like.dtype, context).data;
}

// An epilogue's, or else room for a part from each block of a pass over `m`.
Partials partials_of(Matrix m, Bytes given, Context& context) {
  if (given.data) return parts_of<Partials>(given, m);
  Partials partials(context, kMostBlocks, m.cols);
  with_vector(m, [&](auto, auto width) {
    partials.parts = Walk<width()>::blocks(m, kMostBlocks, context.stream).grid.x;
  });
  return partials;
}

}  // namespace

void batch_norm(Matrix feats, Norm norm, Source source, Tracking tracking, Floats residual,
                bool relu, Floats out, Floats found, Context& context, Bytes given) {
  if (!feats.cols) return;
  feats = padded(feats, 1, feats.dtype, context);
  const void* added = aligned_data(residual, feats, context);
  const Partials partials =
      source == Source::kBatch ? partials_of(feats, given, context) : Partials();
  if (context.is_dry) return;
  const Stream stream = context.stream;
  float* statistics = static_cast<float*>(found.data);
  with_vector(feats, [&](auto zero, auto width) {
    using T = decltype(zero);
    constexpr int V = decltype(width)::value;
    if (source == Source::kBatch) {
      if (!given.data)
        launch<sum_moments<T, V>>(Walk<V>::blocks(feats, kMostBlocks, stream), feats, partials);
      launch<finish_moments>(for_totals(feats, partials, stream), feats, partials, norm, tracking,
                             statistics);
    } else if (source == Source::kRunning && statistics) {
      launch<copy_running>(for_each(feats.cols, stream).early(), norm, feats.cols, statistics);
    }
    launch<write_normalised<T, V>>(Walk<V>::blocks(feats, 4 * kMostBlocks, stream), feats,
                                   statistics, norm, added, relu, out.data, tracking.batches);
  });
}

void batch_norm_backward(Matrix feats, Floats out, Floats statistics, Matrix grad, int first,
                         bool relu, bool is_fixed, Floats for_feats, Floats for_weight,
                         Floats for_bias, Floats for_residual, Context& context, Bytes given) {
  if (!feats.cols) return;
  feats = padded(feats, 1, feats.dtype, context);
  int at_once = 1;
  with_vector(feats, [&](auto, auto width) { at_once = width(); });
  if (!suits(grad, at_once, feats.dtype) || first % at_once)
    grad = some_columns(grad, first, feats.cols, feats.dtype, context), first = 0;
  const Backward problem{feats,
                         aligned_data(out, feats, context),
                         static_cast<const std::byte*>(grad.data) + first * size_of(grad.dtype),
                         grad.cols,
                         static_cast<const float*>(statistics.data),
                         relu,
                         is_fixed,
                         static_cast<float*>(for_weight.data),
                         static_cast<float*>(for_bias.data)};
  const Partials partials = partials_of(feats, given, context);
  if (context.is_dry) return;
  const Stream stream = context.stream;
  with_vector(feats, [&](auto zero, auto width) {
    using T = decltype(zero);
    constexpr int V = decltype(width)::value;
    if (!given.data)
      launch<sum_gradients<T, V>>(Walk<V>::blocks(feats, kMostBlocks, stream), problem, partials);
    launch<finish_gradients>(for_totals(feats, partials, stream), problem, partials);
    launch<write_gradients<T, V>>(Walk<V>::blocks(feats, 4 * kMostBlocks, stream), problem,
                                  for_feats.data, for_residual.data);
  });
}

void sum_rows(Matrix matrix, Floats out, Context& context) {
  matrix = padded(matrix, 1, matrix.dtype, context);
  const Partials partials = partials_of(matrix, {}, context);
  if (context.is_dry) return;
  with_vector(matrix, [&](auto zero, auto width) {
    constexpr int V = decltype(width)::value;
    const Launch sums = Walk<V>::blocks(matrix, kMostBlocks, context.stream);
    launch<sum_values<decltype(zero), V>>(sums, matrix, partials);
    launch<finish_values>(for_totals(matrix, partials, context.stream), matrix, partials,
                          static_cast<float*>(out.data));
  });
}

}  // namespace sparseconv
