// A convolution as one gathered GEMM for each offset, summed in fp32 or fp64 and rounded once.
#include "cuda/gather_gemm.h"

namespace sparseconv {

void gather_gemm_scatter(Matrix feats, Matrix weight, Links links, Bytes buffer, Matrix sums,
                         const Context& context) {
  if (context.is_dry) return;
  const Pairs pairs = parts_of<Pairs>(buffer, links);
  fill_bytes(sums.data, 0, sums.rows * sums.cols * size_of(sums.dtype), context.stream);
  with_mode(feats.dtype, context.settings, [&](auto gemm) {
    for (int k = 0; k < links.offsets; ++k) {
      const int64_t matrix = links.mirrored ? links.offsets - 1 - k : k;
      const auto* start = static_cast<std::byte*>(weight.data) +
                          matrix * feats.cols * sums.cols * size_of(weight.dtype);
      gemm.scatter({feats, sums, start, pairs.inputs + k * pairs.pitch,
                    pairs.outputs + k * pairs.pitch, pairs.counts + k},
                   context.stream);
    }
  });
}

}  // namespace sparseconv
