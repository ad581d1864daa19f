// Batch norm, fused with a residual and a ReLU.
//
// Each direction reads the features twice: once for two sums a channel, and once to write its
// results. Partial sums are added in a fixed order. Blocks that a capacity has beyond the rows in
// use add zeros, and so change no bit.
#include <algorithm>

#include "common/batch_norm.h"
#include "common/elementwise.h"
#include "common/numbers.h"
#include "cuda/runtime.cuh"

namespace sparseconv {
namespace {

constexpr int kMostBlocks = 512, kUnroll = 4;

struct Partials {
  float2* sums;  // [C, blocks]
  Partials(Arena& arena, Matrix feats) : sums(arena.take<float2>(kMostBlocks * feats.cols)) {}
};

// A thread keeps to V adjacent channels, so what it knows of them stays in registers.
template <int V>
struct Walk {
  int across, down, channel;
  int64_t row, rows;

  SC_HOST_DEVICE static int threads_across(int cols) {
    return cols / V < kBlock ? cols / V : kBlock;
  }

  static Launch blocks(Matrix m, int most, Stream stream) {
    const int across = threads_across(m.cols), rows_at_once = kBlock / across * kUnroll;
    const dim3 grid(std::clamp<int64_t>(ceil_div(m.rows, rows_at_once), 1, most),
                    ceil_div(m.cols / V, across));
    return Launch{grid, kBlock, stream}.early();
  }

  __device__ explicit Walk(Matrix m)
      : across(threads_across(m.cols)),
        down(kBlock / across),
        channel((blockIdx.y * across + threadIdx.x % across) * V),
        row(blockIdx.x * down * kUnroll + threadIdx.x / across) {
    await_earlier_kernels();
    rows = m.used().size();
    if (channel >= m.cols || threadIdx.x >= across * down) channel = 0, row = rows;
  }

  __device__ Vector<float, V> of_channels(const float* rows, int which, Matrix m) const {
    return Vector<float, V>::load(rows, which * m.cols + channel);
  }

  // Calls use(load(index), index) for each of the thread's rows, with several loads in flight.
  template <class Load, class Use>
  __device__ void over_rows(Matrix m, Load load, Use use) const {
    for (int64_t first = row; first < rows; first += gridDim.x * down * kUnroll) {
      const auto index = [&](int i) { return (first + i * down) * m.cols + channel; };
      decltype(load(0)) loaded[kUnroll];
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        if (first + i * down < rows) loaded[i] = load(index(i));
      }
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        if (first + i * down < rows) use(loaded[i], index(i));
      }
    }
  }

  // Writes the block's sums to partials[blockIdx.x].
  __device__ void reduce(const float2 (&sums)[V], Matrix m, float2* partials) const {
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
      if (col < m.cols) partials[int64_t(col) * gridDim.x + blockIdx.x] = total;
    }
  }
};

// A warp adds up one channel's partial sums. True in the lane that should go on.
__device__ bool total_of(const float2* partials, int blocks, int cols, int& channel, double2& sum) {
  await_earlier_kernels();
  channel = thread_index() / 32, sum = {};
  if (channel >= cols) return false;
#pragma unroll 8
  for (int block = threadIdx.x % 32; block < blocks; block += 32) {
    const float2 partial = partials[int64_t(channel) * blocks + block];
    sum.x += partial.x, sum.y += partial.y;
  }
  for (int distance = 16; distance > 0; distance /= 2) {
    sum.x += __shfl_xor_sync(kAllLanes, sum.x, distance);
    sum.y += __shfl_xor_sync(kAllLanes, sum.y, distance);
  }
  return threadIdx.x % 32 == 0;
}

Launch warp_per_channel(Matrix m, Stream stream) { return for_each(32 * m.cols, stream).early(); }

// Sums are taken about the first row, so a large mean does not swamp the variance.
template <class T, int V>
__global__ void __launch_bounds__(kBlock) sum_moments(Matrix feats, float2* partials) {
  using Values = Vector<T, V>;
  const Walk<V> walk(feats);
  const Values origin = walk.rows ? Values::load(feats.data, walk.channel) : Values{};
  float2 sums[V] = {};
  walk.over_rows(
      feats, [&](int64_t index) { return Values::load(feats.data, index); },
      [&](const Values& x, int64_t) {
#pragma unroll
        for (int i = 0; i < V; ++i) {
          const float distance = float(x.at[i]) - float(origin.at[i]);
          sums[i].x += distance, sums[i].y += distance * distance;
        }
      });
  walk.reduce(sums, feats, partials);
}

__global__ void finish_moments(Matrix feats, const float2* partials, int blocks, Norm norm,
                               Tracking tracking, float* statistics) {
  int channel;
  double2 sum;
  if (!total_of(partials, blocks, feats.cols, channel, sum)) return;
  const int used = feats.used().size();
  const double rows = max(used, 1), distance = sum.x / rows;
  const double mean = used ? element<double>(feats, channel) + distance : 0;
  const double var = rectify(sum.y / rows - distance * distance), inverse = rsqrt(var + norm.eps);
  const double scale = inverse * element_or(norm.weight, channel, 1.0);
  statistics[kMean * feats.cols + channel] = mean;
  const double unbiased = var * rows / max(used - 1, 1);
  statistics[kVariance * feats.cols + channel] = unbiased;
  statistics[kInverseDeviation * feats.cols + channel] = inverse;
  statistics[kScale * feats.cols + channel] = scale;
  statistics[kShift * feats.cols + channel] = element_or(norm.bias, channel, 0.0) - mean * scale;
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
  const Walk<V> walk(feats);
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
      [&](int64_t index) {
        return Loaded{Values::load(feats.data, index),
                      residual ? Values::load(residual, index) : Values{}};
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
__global__ void __launch_bounds__(kBlock) sum_values(Matrix matrix, float2* partials) {
  using Values = Vector<T, V>;
  const Walk<V> walk(matrix);
  float2 sums[V] = {};
  walk.over_rows(
      matrix, [&](int64_t index) { return Values::load(matrix.data, index); },
      [&](const Values& x, int64_t) {
#pragma unroll
        for (int i = 0; i < V; ++i) sums[i].x += float(x.at[i]);
      });
  walk.reduce(sums, matrix, partials);
}

__global__ void finish_values(const float2* partials, int blocks, int cols, float* out) {
  int channel;
  double2 sum;
  if (total_of(partials, blocks, cols, channel, sum)) out[channel] = sum.x;
}

struct Backward {
  Matrix feats;
  const void *out, *grad;
  const float* statistics;
  bool relu, is_fixed;
  float *for_weight, *for_bias;
};

// Calls use(i, normalised feature, gradient before the ReLU) for each channel, then done(index).
template <class T, int V, class Use, class Done>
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
      [&](int64_t index) {
        return Loaded{Values::load(p.feats.data, index),
                      p.out ? Values::load(p.out, index) : Values{}, Values::load(p.grad, index)};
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
__global__ void __launch_bounds__(kBlock) sum_gradients(Backward p, float2* partials) {
  const Walk<V> walk(p.feats);
  float2 sums[V] = {};
  over_gradients<T>(
      p, walk, [&](int i, float centred, float g) { sums[i].x += g * centred, sums[i].y += g; },
      [](int64_t) {});
  walk.reduce(sums, p.feats, partials);
}

__global__ void finish_gradients(Backward p, const float2* partials, int blocks) {
  int channel;
  double2 sum;
  if (!total_of(partials, blocks, p.feats.cols, channel, sum)) return;
  p.for_weight[channel] = sum.x * p.statistics[kInverseDeviation * p.feats.cols + channel];
  p.for_bias[channel] = sum.y;
}

template <class T, int V>
__global__ void __launch_bounds__(kBlock)
    write_gradients(Backward p, void* for_feats, void* for_residual) {
  const Walk<V> walk(p.feats);
  const auto scale = walk.of_channels(p.statistics, kScale, p.feats);
  const auto inverse = walk.of_channels(p.statistics, kInverseDeviation, p.feats);
  auto slope = walk.of_channels(p.for_weight, 0, p.feats);
  auto level = walk.of_channels(p.for_bias, 0, p.feats);
#pragma unroll
  for (int i = 0; i < V; ++i) slope.at[i] *= inverse.at[i] / walk.rows, level.at[i] /= walk.rows;
  Vector<T, V> through, masked;
  over_gradients<T>(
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

}  // namespace

void batch_norm(Matrix feats, Norm norm, Source source, Tracking tracking, Floats residual,
                bool relu, Floats out, Floats found, Context& context) {
  if (!feats.cols) return;
  feats = padded(feats, 1, feats.dtype, context);
  const void* added = aligned_data(residual, feats, context);
  float2* partials = source == Source::kBatch ? Partials(context, feats).sums : nullptr;
  if (context.is_dry) return;
  const Stream stream = context.stream;
  float* statistics = static_cast<float*>(found.data);
  with_vector(feats, [&](auto zero, auto width) {
    using T = decltype(zero);
    constexpr int V = decltype(width)::value;
    if (source == Source::kBatch) {
      const Launch sums = Walk<V>::blocks(feats, kMostBlocks, stream);
      launch<sum_moments<T, V>>(sums, feats, partials);
      launch<finish_moments>(warp_per_channel(feats, stream), feats, partials, int(sums.grid.x),
                             norm, tracking, statistics);
    } else if (source == Source::kRunning && statistics) {
      launch<copy_running>(for_each(feats.cols, stream).early(), norm, feats.cols, statistics);
    }
    launch<write_normalised<T, V>>(Walk<V>::blocks(feats, 4 * kMostBlocks, stream), feats,
                                   statistics, norm, added, relu, out.data, tracking.batches);
  });
}

void batch_norm_backward(Matrix feats, Floats out, Floats statistics, Floats grad, bool relu,
                         bool is_fixed, Floats for_feats, Floats for_weight, Floats for_bias,
                         Floats for_residual, Context& context) {
  if (!feats.cols) return;
  feats = padded(feats, 1, feats.dtype, context);
  const Backward problem{feats,
                         aligned_data(out, feats, context),
                         aligned_data(grad, feats, context),
                         static_cast<const float*>(statistics.data),
                         relu,
                         is_fixed,
                         static_cast<float*>(for_weight.data),
                         static_cast<float*>(for_bias.data)};
  float2* partials = Partials(context, feats).sums;
  if (context.is_dry) return;
  const Stream stream = context.stream;
  with_vector(feats, [&](auto zero, auto width) {
    using T = decltype(zero);
    constexpr int V = decltype(width)::value;
    const Launch sums = Walk<V>::blocks(feats, kMostBlocks, stream);
    launch<sum_gradients<T, V>>(sums, problem, partials);
    launch<finish_gradients>(warp_per_channel(feats, stream), problem, partials, int(sums.grid.x));
    launch<write_gradients<T, V>>(Walk<V>::blocks(feats, 4 * kMostBlocks, stream), problem,
                                  for_feats.data, for_residual.data);
  });
}

void sum_rows(Matrix matrix, Floats out, Context& context) {
  matrix = padded(matrix, 1, matrix.dtype, context);
  float2* partials = Partials(context, matrix).sums;
  if (context.is_dry) return;
  with_vector(matrix, [&](auto zero, auto width) {
    constexpr int V = decltype(width)::value;
    const Launch sums = Walk<V>::blocks(matrix, kMostBlocks, context.stream);
    launch<sum_values<decltype(zero), V>>(sums, matrix, partials);
    launch<finish_values>(warp_per_channel(matrix, context.stream), partials, int(sums.grid.x),
                          matrix.cols, static_cast<float*>(out.data));
  });
}

}  // namespace sparseconv
