#include <algorithm>

#include "cuda/implicit_gemm.cuh"

namespace sparseconv {
namespace {

// Nanoseconds that a stage takes on an H100: its share of a busy multiprocessor, and alone.
constexpr struct {
  int width, shared, alone;
} kStageTimes[] = {
    {32, 200, 340}, {64, 280, 350}, {96, 360, 380}, {128, 410, 410}, {256, 680, 680}};

// How many output channels a block computes. The packed weights depend on it; results do not.
int tile_width(Rows rows, int channels, const Context& context) {
  int best = 0;
  double least = 0;
  for (const auto [width, shared, alone] : kStageTimes) {
    if (width > 128 && context.settings.target < 90) break;
    const double rounds = expected_rounds(rows, ceil_div(channels, width), context.stream);
    const double cost = std::max(rounds * shared, kCostliestTile * alone);
    if (!best || cost < least) best = width, least = cost;
  }
  return best;
}

}  // namespace

void implicit_gemm(const Convolution& c, Packing packing, const Context& context) {
  const Links links = c.map.links;
  const Packed packed(packing.memory, c.weight, c.feats.dtype,
                      tile_width(links.rows, c.weight.out, context));
  if (context.is_dry) return;
  if (packing.packs)
    pack_weights(c.weight, links.mirrored, c.epilogue, c.feats.dtype, packed, context.stream);
  if (!packing.runs) return;
  const ImplicitGemm problem{static_cast<const std::byte*>(c.feats.data),
                             static_cast<const std::byte*>(c.more.data),
                             c.feats.cols * size_of(c.feats.dtype) / kChunkBytes,
                             packed,
                             c.map.tiles.data ? parts_of<Tiles>(c.map.tiles, links) : Tiles(links),
                             links.rows,
                             links.offsets,
                             c.epilogue.residual.data,
                             c.epilogue.relu,
                             c.out};
#ifdef SC_HOPPER
  if (context.settings.target >= 90) return implicit_gemm_sm90(problem, context.stream);
#endif
  implicit_gemm_sm80(problem, context.stream);
}

}  // namespace sparseconv
