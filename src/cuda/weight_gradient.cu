// The weight gradient: one launch multiplies the pairs, slice by slice, and one sums up.
#include <algorithm>

#include "common/elementwise.h"
#include "common/numbers.h"
#include "cuda/gather_gemm.h"

namespace sparseconv {
namespace {

constexpr int kSide = 8, kMostWays = 16;

// A block sums kSide input channels by kSide vectors of output channels, at one offset. Its rows of
// threads take the slices in turn. It writes along whichever axis is contiguous in `out`.
template <class Sum, int V>
__global__ void __launch_bounds__(kSide * kSide * kMostWays)
    sum_slices(GradientProblem p, Weights out) {
  using Sums = Vector<Sum, V>;
  constexpr int kWidth = kSide * V;
  extern __shared__ __align__(16) std::byte memory[];
  Sum* ways = reinterpret_cast<Sum*>(memory);  // [blockDim.y, kSide, kWidth]
  await_earlier_kernels();
  const int k = blockIdx.y, end = p.first_slices[k + 1], across = ceil_div(out.out, kWidth);
  const int first_row = blockIdx.x / across * kSide, first_col = blockIdx.x % across * kWidth;
  const auto is_inside = [&](int row, int col) {
    return row < out.groups * out.in && col < out.out;
  };
  Sums total{};
  const int row = first_row + threadIdx.x / kSide, col = first_col + threadIdx.x % kSide * V;
  if (is_inside(row, col)) {
    const Sum* own =
        p.partial<Sum>(0, row) + int64_t(row) * p.pitch() + row / out.in * out.out + col;
    const int64_t size = int64_t(p.rows()) * p.pitch();
#pragma unroll 4
    for (int slice = p.first_slices[k] + threadIdx.y; slice < end; slice += blockDim.y) {
      const Sums term = Sums::load(own, slice * size);
#pragma unroll
      for (int i = 0; i < V; ++i) total.at[i] += term.at[i];
    }
  }
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  total.store(ways, thread * V);
  __syncthreads();
  for (int i = thread; i < kSide * kWidth; i += blockDim.x * blockDim.y) {
    const int place = out.out_stride == 1 ? i : i % kSide * kWidth + i / kSide;
    const int row = first_row + place / kWidth, col = first_col + place % kWidth;
    if (!is_inside(row, col)) continue;
    Sum sum = 0;
    for (int way = 0; way < blockDim.y; ++way) sum += ways[way * kSide * kWidth + place];
    set_element(out, row / out.in * out.group_stride + out.index(k, row % out.in, col), sum);
  }
}

template <class Sum, int V>
void launch_sums(const GradientProblem& p, Weights out, Stream stream) {
  const int ways = std::clamp(p.most_slices / out.offsets / 2, 1, kMostWays);
  const dim3 grid(ceil_div(out.groups * out.in, kSide) * ceil_div(out.out, kSide * V), out.offsets);
  const Launch blocks{grid, dim3(kSide * kSide, ways), stream,
                      ways * kSide * kSide * V * sizeof(Sum)};
  launch<sum_slices<Sum, V>>(blocks.early(), p, out);
}

bool is_for_hopper(DType dtype, Settings settings) {
  return settings.target >= 90 && size_of(dtype) == 2;
}

GradientKernel kernel_for(DType dtype, Weights out, Settings settings) {
#ifdef SC_HOPPER
  if (is_for_hopper(dtype, settings)) return gradient_sm90(out.in, out.out);
#endif
  const bool is_own = settings.target >= 80 && settings.algorithm != Algorithm::kGatherGemmScatter;
  if (is_own && dtype == DType::kFloat32 && !settings.tf32) return gradient_fp32();
  return with_mode(dtype, settings, [&](auto gemm) { return gemm.gradient(out.in, out.out); });
}

}  // namespace

bool gradient_reads_parts(Matrix feats, Matrix more, Settings settings) {
  const auto is_in_chunks = [&](Matrix part) { return !part.cols || suits(part, 8, feats.dtype); };
  return is_for_hopper(feats.dtype, settings) && is_in_chunks(feats) && is_in_chunks(more);
}

void multiply_pairs(Normalised feats, Normalised more, Matrix grad, Links links, Bytes pairs,
                    Weights out, Context& context) {
  const GradientKernel kernel = kernel_for(feats.dtype, out, context.settings);
  const int in = feats.cols + more.cols;
  const Band band(kernel.tile_in, kernel.tile_out, out, in, grad.cols);
  // Whole waves of blocks, and enough of them to share uneven offsets evenly.
  const int tiles = band.down * band.tiles;
  const int slices = int(round_up(int64_t(2) * links.offsets * tiles, kernel.blocks) / tiles);
  int32_t* first_slices = context.take<int32_t>(links.offsets + 1);
  const size_t sum_bytes = std::max(size_of(feats.dtype), 4);
  void* partials = context.take<std::byte>(sum_bytes * slices * in * band.columns);
  if (context.is_dry) return;
  const GradientProblem problem{feats,  more,         grad,    band, parts_of<Pairs>(pairs, links),
                                slices, first_slices, partials};
  kernel.launch(problem, dim3(tiles, slices), context.stream);
  if (feats.dtype == DType::kFloat64) return launch_sums<double, 1>(problem, out, context.stream);
  (out.out % 4 ? launch_sums<float, 1> : launch_sums<float, 4>)(problem, out, context.stream);
}

}  // namespace sparseconv
