// The weight gradient: one launch shares out the pairs, one multiplies them and one sums up.
#include <algorithm>
#include <cub/warp/warp_scan.cuh>

#include "common/numbers.h"
#include "cuda/gather_gemm.h"

namespace sparseconv {
namespace {

constexpr int kLeastSteps = 4;  // a shorter slice would cost more to sum than to compute

// One warp finds the least number of steps a slice for which the slices are few enough.
__global__ void share_pairs(GradientProblem p) {
  using Scan = cub::WarpScan<int>;
  __shared__ Scan::TempStorage storage;
  await_earlier_kernels();
  const int lane = threadIdx.x, offsets = p.pairs.offsets;
  const auto number_slices = [&](int steps, bool write) {
    int total = 0;
    for (int k = lane; k < ceil_div(offsets, 32) * 32; k += 32) {
      const int own = k < offsets ? ceil_div(ceil_div(p.pairs.counts[k], Pairs::kStep), steps) : 0;
      int end, all;
      Scan(storage).InclusiveSum(own, end, all);
      if (write && k < offsets) p.first_slices[k + 1] = total + end;
      total += all;
    }
    return total;
  };
  int low = kLeastSteps;
  for (int high = p.pairs.pitch / Pairs::kStep; low < high;) {
    const int middle = (low + high) / 2;
    if (number_slices(middle, false) <= p.most_slices) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  number_slices(low, true);
  if (lane == 0) p.first_slices[0] = 0;
}

template <class Sum>
__global__ void sum_slices(GradientProblem p, Weights out) {
  await_earlier_kernels();
  const int k = blockIdx.y, end = p.first_slices[k + 1];
  const int64_t index = thread_index();
  if (index >= int64_t(out.groups) * out.in * out.out) return;
  const int row = index / out.out, col = index % out.out, group = row / out.in;
  const Sum* first = p.partial<Sum>(0, row) + int64_t(row) * p.pitch() + group * out.out + col;
  const int64_t size = int64_t(p.feats.cols) * p.pitch();
  Sum sum = 0;
#pragma unroll 8
  for (int slice = p.first_slices[k]; slice < end; ++slice) sum += first[slice * size];
  set_element(out, group * out.group_stride + out.index(k, row % out.in, col), sum);
}

GradientKernel kernel_for(DType dtype, Weights out, Settings settings) {
#ifdef SC_HOPPER
  if (settings.target >= 90 && size_of(dtype) == 2) return gradient_sm90(out.in, out.out);
#endif
  const bool is_own = settings.target >= 80 && settings.algorithm != Algorithm::kGatherGemmScatter;
  if (is_own && dtype == DType::kFloat32 && !settings.tf32) return gradient_fp32();
  return with_mode(dtype, settings, [&](auto gemm) { return gemm.gradient(out.in, out.out); });
}

struct Work {
  GradientKernel kernel;
  Band band;
  int tiles, slices;
  int32_t* first_slices;
  void* partials;

  // Whole waves of blocks, and enough of them to share uneven offsets evenly.
  Work(Arena& arena, Matrix feats, Matrix grad, Links links, Weights out, Settings settings)
      : kernel(kernel_for(feats.dtype, out, settings)),
        band(kernel.tile_in, kernel.tile_out, out, feats.cols, grad.cols),
        tiles(band.down * band.tiles) {
    const int64_t wanted = links.offsets + std::min(links.offsets, 32);
    slices = int(ceil_div(wanted * tiles, kernel.blocks) * kernel.blocks / tiles);
    first_slices = arena.take<int32_t>(links.offsets + 1);
    const size_t sum_bytes = std::max(size_of(feats.dtype), 4);
    partials = arena.take<std::byte>(sum_bytes * slices * feats.cols * band.columns);
  }
};

}  // namespace

void multiply_pairs(Matrix feats, Matrix grad, Links links, Bytes pairs, Weights out,
                    Context& context) {
  const Work work(context, feats, grad, links, out, context.settings);
  if (context.is_dry) return;
  const Stream stream = context.stream;
  const GradientProblem problem{
      feats,        grad, work.band, parts_of<Pairs>(pairs, links), work.slices, work.first_slices,
      work.partials};
  launch<share_pairs>(Launch{1, 32, stream}.early(), problem);
  work.kernel.launch(problem, dim3(work.tiles, work.slices), stream);
  const Launch elements =
      for_each(int64_t(out.groups) * out.in * out.out, stream, links.offsets).early();
  if (feats.dtype == DType::kFloat64) {
    launch<sum_slices<double>>(elements, problem, out);
  } else {
    launch<sum_slices<float>>(elements, problem, out);
  }
}

}  // namespace sparseconv
