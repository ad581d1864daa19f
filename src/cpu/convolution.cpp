// Cuts a convolution and its weight gradient into tasks that fit the caches. Each element of a
// result has one writer and a fixed order of summation, whatever the number of threads.
#include "cpu/convolution.h"

#include <cmath>
#include <vector>

#include "common/numbers.h"
#include "cpu/instruction_sets.h"
#include "cpu/parallel.h"

namespace sparseconv::cpu {
namespace {

constexpr int64_t kLineBytes = 64;
// Shares of a 512 KiB L2 cache: for the operand that every tile reads, and for a block's sums.
constexpr int64_t kResidentBytes = 128 << 10;
constexpr int64_t kBlockBytes = 256 << 10;

// Part `i` of `total` things, cut every `size`.
Range part(int64_t i, int64_t size, int64_t total) {
  return {int(i * size), int(std::min((i + 1) * size, total))};
}

template <class T>
int64_t whole_lines(int64_t elements) {
  return round_up(elements, kLineBytes / sizeof(T));
}

// Output channels, in even strips of whole panels: enough that `depth` rows of one stay in cache,
// and about as many as are `wanted` if that is more.
class Strips {
 public:
  template <class T>
  Strips(const Kernels<T>& kernels, int64_t depth, int channels, int64_t wanted = 1)
      : channels_(channels) {
    const int64_t panels = std::max(ceil_div(channels, kernels.panel), 1);
    const int64_t panel_bytes = std::max<int64_t>(depth, 1) * kernels.panel * sizeof(T);
    const int64_t strips =
        std::max(ceil_div(panels, ceil_div(kResidentBytes, panel_bytes)), wanted);
    width_ = int(ceil_div(panels, strips) * kernels.panel);
  }

  int width() const { return width_; }
  int count() const { return ceil_div(channels_, width_); }
  Range operator[](int64_t i) const { return part(i, width_, channels_); }

 private:
  int channels_, width_;
};

// The length of a row of features, in the elements that `convolve` reads.
int depth_of(Matrix feats) { return feats.dtype == DType::kBFloat16 ? feats.cols / 2 : feats.cols; }

template <class T>
Problem<T> make_problem(const Kernels<T>& kernels, Floats feats, Links links, int in, int out) {
  return {static_cast<const T*>(feats.data), links.table, links.rows.size(), links.offsets, in, out,
          round_up(out, kernels.lanes)};
}

// `with_kernels` for features of `dtype`. Those for bfloat16 take the place of fp32's.
template <class Body>
auto with_kernels_for(DType dtype, Stream stream, const Body& body) {
  if (dtype != DType::kBFloat16) return with_kernels(dtype, stream, body);
  const InstructionSet& set = instruction_sets().at(stream.device);
  Kernels<float> kernels = set.fp32;
  kernels.convolve = set.bfloat16.convolve;
  kernels.weight_gradient = set.bfloat16.weight_gradient;
  return body(kernels, float());
}

// The workspace holds the epilogue's vectors and each worker's sums.
template <class T>
struct ConvolutionPlan {
  // An offset needs many pairs in a block to repay reading its weights, so a block has kBlockRows
  // even if its sums leave the cache, and fewer only to share out the last of the work.
  static constexpr int kBlockRows = 1024, kMinBlockRows = 128;

  int threads;
  Strips strips;
  int block_rows;
  int64_t vectors_size, sums_size;
  size_t bytes;

  ConvolutionPlan(const Kernels<T>& kernels, Matrix feats, int out, int threads)
      : threads(threads),
        strips(kernels, depth_of(feats), out),
        block_rows(std::clamp<int64_t>(kBlockBytes / (strips.width() * sizeof(T)), kBlockRows,
                                       kMaxBlockRows)),
        vectors_size(whole_lines<T>(3 * int64_t(out))),
        sums_size(whole_lines<T>(int64_t(block_rows) * strips.width())),
        bytes((vectors_size + threads * sums_size) * sizeof(T)) {}

  // Blocks shrink toward the end, so that the threads finish together.
  std::vector<Range> blocks(int rows) const {
    std::vector<Range> blocks;
    for (int begin = 0; begin < rows; begin = blocks.back().end) {
      const int64_t share = int64_t(rows - begin) * strips.count() / (2 * threads - 1);
      const int size = int(std::clamp<int64_t>(share, kMinBlockRows, block_rows));
      blocks.push_back({begin, std::min(begin + size, rows)});
    }
    return blocks;
  }
};

template <class T>
Finish<T> fold(const Epilogue& epilogue, int64_t channels, T* vectors) {
  T *centre = vectors, *scale = centre + channels, *shift = scale + channels;
  const Norm& norm = epilogue.norm;
  for (int64_t c = 0; c < channels; ++c) {
    const auto read = [c](Floats vector, double absent) { return element_or(vector, c, absent); };
    centre[c] = T(read(norm.mean, 0) - read(epilogue.bias, 0));
    scale[c] = T(read(norm.weight, 1) / std::sqrt(read(norm.var, 1) + norm.eps));
    shift[c] = T(read(norm.bias, 0));
  }
  return {centre, scale, shift, static_cast<const T*>(epilogue.residual.data), epilogue.relu};
}

// Rows are cut into slices, each with its own copy of the gradient, and those are added in order.
// The workspace holds the copies and each worker's scratch.
template <class T>
struct GradientPlan {
  static constexpr int64_t kTasksPerThread = 4;
  static constexpr int64_t kTaskBytes = 384 << 10;  // of sums, which stay in cache

  int64_t slice_rows, slices;
  Strips strips;
  int64_t task_offsets, groups;
  int64_t matrix_size, gathered_stride, partials_size, scratch_size;
  size_t bytes;

  GradientPlan(const Kernels<T>& kernels, const Problem<T>& problem, int threads)
      : slice_rows(rows_in_a_slice(problem)),
        slices(std::max<int64_t>(ceil_div(problem.rows, slice_rows), 1)),
        strips(kernels, kBatchRows, int(problem.out),
               ceil_div(kTasksPerThread * threads, slices * problem.offsets)),
        task_offsets(offsets_in_a_task(problem, slices * strips.count(), strips.width(), threads)),
        groups(ceil_div(problem.offsets, task_offsets)),
        matrix_size(problem.in * problem.padded_out),
        // Gathered rows are read a column at a time. An odd number of lines apart, they use all
        // the sets of a cache.
        gathered_stride(whole_lines<T>(problem.in) | whole_lines<T>(1)),
        partials_size(whole_lines<T>(slices * problem.offsets * matrix_size)),
        scratch_size(kBatchRows * (gathered_stride + strips.width())),
        bytes((partials_size + threads * scratch_size) * sizeof(T)) {}

  // As many as fit the cache and leave the threads enough tasks. It changes no order of summation.
  static int64_t offsets_in_a_task(const Problem<T>& problem, int64_t tasks, int64_t width,
                                   int threads) {
    const int64_t cached = kTaskBytes / ((problem.in * width + 1) * sizeof(T));
    const int64_t shared = tasks * problem.offsets / (kTasksPerThread * threads);
    return std::clamp<int64_t>(std::min(cached, shared), 1, kMaxTaskOffsets);
  }

  // A slice reads at least four times as much as its copy holds. Slices fix the order of summation,
  // so they must not depend on the threads.
  static int64_t rows_in_a_slice(const Problem<T>& problem) {
    const int64_t copy = problem.offsets * problem.in * problem.out;
    return round_up(4 * copy / (problem.in + problem.out + 1) + 1, kMaxBlockRows);
  }
};

// out [rows, cols] = the sum of `copies` matrices [rows, stride]
template <class T>
void add_copies(const T* partials, int64_t copies, int64_t stride, Array<T> out, Stream stream) {
  const int64_t grain = ceil_div(kResidentBytes, copies * stride * int64_t(sizeof(T)) + 1);
  parallel_ranges(stream, out.rows, grain, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      T* sums = out.data + row * out.cols;
      std::copy_n(partials + row * stride, out.cols, sums);
      for (int64_t copy = 1; copy < copies; ++copy) {
        const T* terms = partials + (copy * out.rows + row) * stride;
        for (int64_t c = 0; c < out.cols; ++c) sums[c] += terms[c];
      }
    }
  });
}

}  // namespace

size_t packed_bytes(Weights weight, Stream stream) {
  return with_kernels(weight.dtype, stream, [&](const auto& kernels, auto zero) {
    return round_up<int64_t>(weight.out, kernels.lanes) * weight.in * weight.offsets * sizeof(zero);
  });
}

void pack_weights(Weights weight, bool mirrored, Bytes packed, Stream stream) {
  with_kernels(weight.dtype, stream, [&](const auto& kernels, auto zero) {
    using T = decltype(zero);
    const int64_t size = weight.in * round_up<int64_t>(weight.out, kernels.lanes);
    const int64_t grain = ceil_div(kResidentBytes, size * int64_t(sizeof(T)) + 1);
    parallel_ranges(stream, size ? weight.offsets : 0, grain, [&](int begin, int end) {
      for (int k = begin; k < end; ++k) {
        const int source = mirrored ? weight.offsets - 1 - k : k;
        kernels.pack(static_cast<const T*>(weight.data) + source * weight.offset_stride, weight.in,
                     weight.out, weight.in_stride, weight.out_stride,
                     reinterpret_cast<T*>(packed.data) + k * size);
      }
    });
  });
}

size_t convolve_workspace_bytes(Matrix feats, Matrix out, Stream stream) {
  return with_kernels(out.dtype, stream, [&](const auto& kernels, auto) {
    return ConvolutionPlan(kernels, feats, out.cols, thread_count(stream)).bytes;
  });
}

void convolve(Matrix feats, Bytes packed, Links links, Epilogue epilogue, Matrix out,
              Bytes workspace, Stream stream) {
  with_kernels_for(feats.dtype, stream, [&](const auto& kernels, auto zero) {
    using T = decltype(zero);
    const Problem<T> problem = make_problem(kernels, feats, links, depth_of(feats), out.cols);
    const ConvolutionPlan<T> plan(kernels, feats, out.cols, thread_count(stream));
    T* const vectors = reinterpret_cast<T*>(workspace.data);
    T* const sums = vectors + plan.vectors_size;

    const Finish<T> finish = fold(epilogue, out.cols, vectors);
    const std::vector<Range> blocks = plan.blocks(links.rows.size());
    const int strips = plan.strips.count();
    parallel_tasks(stream, blocks.size() * strips, [&](int64_t task, int worker) {
      kernels.convolve(problem, reinterpret_cast<const T*>(packed.data), finish,
                       blocks[task / strips], plan.strips[task % strips],
                       sums + worker * plan.sums_size, static_cast<T*>(out.data));
    });
  });
}

size_t weight_gradient_workspace_bytes(Matrix feats, Matrix grad, Links links, Stream stream) {
  return with_kernels_for(feats.dtype, stream, [&](const auto& kernels, auto) {
    const auto problem = make_problem(kernels, feats, links, feats.cols, grad.cols);
    return GradientPlan(kernels, problem, thread_count(stream)).bytes;
  });
}

void weight_gradient(Matrix feats, Matrix grad, Links links, Floats out, Bytes workspace,
                     Stream stream) {
  with_kernels_for(feats.dtype, stream, [&](const auto& kernels, auto zero) {
    using T = decltype(zero);
    const Problem<T> problem = make_problem(kernels, feats, links, feats.cols, grad.cols);
    const GradientPlan<T> plan(kernels, problem, thread_count(stream));
    T* const partials = reinterpret_cast<T*>(workspace.data);
    T* const scratch = partials + plan.partials_size;

    // A slice's tasks follow one another, so its rows are read from memory once.
    const int strips = plan.strips.count();
    parallel_tasks(stream, plan.slices * plan.groups * strips, [&](int64_t task, int worker) {
      const int64_t slice = task / strips / plan.groups, group = task / strips % plan.groups;
      const Range offsets = part(group, plan.task_offsets, problem.offsets);
      kernels.weight_gradient(
          problem, static_cast<const T*>(grad.data), offsets,
          part(slice, plan.slice_rows, problem.rows), plan.strips[task % strips],
          plan.gathered_stride, scratch + worker * plan.scratch_size,
          partials + (slice * problem.offsets + offsets.begin) * plan.matrix_size);
    });

    const Array<T> result{static_cast<T*>(out.data), problem.offsets * problem.in, problem.out};
    add_copies(partials, plan.slices, problem.padded_out, result, stream);
  });
}

}  // namespace sparseconv::cpu
