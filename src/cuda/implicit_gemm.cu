#include <algorithm>

#include "common/batch_norm.h"
#include "cuda/implicit_gemm.cuh"

namespace sparseconv {
namespace {

// The costliest tile takes about this many times the average, and no launch ends before it.
constexpr double kCostliestTile = 1.6;
// Jobs with part of a tile's rows and part of its channels wait so much longer on the L2 cache.
constexpr double kSmallJobs = 1.25;
// With fewer, going by halves costs more than it saves. At 256 channels it is a twentieth slower.
constexpr int kLeastInputsOfHalves = 512, kLeastJobsOfHalves = 512;
// The narrow kernel gathers its input again for every 32 output channels.
constexpr int kMostOutputsOfNarrow = 64;

// The quickest of `shapes`. The packed weights depend on it, and results do not.
JobShape quickest(std::vector<JobShape> shapes, const Convolution& c, Product product,
                  bool by_halves, Stream stream) {
  const auto cannot = [&](JobShape shape) {
    return by_halves ? shape.width != kWidthOfHalves : c.sums.partials.data && !shape.can_sum();
  };
  shapes.erase(std::remove_if(shapes.begin(), shapes.end(), cannot), shapes.end());
  const auto work = [&](JobShape shape) {
    const Panels panels(c.weight, product, shape.width);
    return std::pair(double(panels.row_chunks) * shape.time, panels.count);
  };
  const auto total = [&](JobShape shape) {
    return work(shape).first * work(shape).second / shape.rows;
  };
  // With groups the width decides which channels share an MMA, so it must follow no capacity.
  const int width_for_groups =
      std::min_element(shapes.begin(), shapes.end(), [&](JobShape a, JobShape b) {
        return total(a) < total(b);
      })->width;

  const Rows rows = c.map.links.rows;
  const double used = (rows.count ? 0.9 : 1) * rows.capacity;  // as a plan is filled on average
  const double longest = c.weight.offsets > 8 ? kCostliestTile : 1;
  JobShape best{};
  double least = 0;
  for (const JobShape shape : shapes) {
    if (c.weight.groups > 1 && shape.width != width_for_groups) continue;
    const auto [time, panels] = work(shape);
    const double rounds = used / shape.rows * panels / device_info(stream).multiprocessors;
    const double crowding = shape.rows < kTileRows && panels > 1 ? kSmallJobs : 1;
    const double cost = time * std::max(crowding * (rounds + 0.25), longest);
    if (!best.rows || cost < least) best = shape, least = cost;
  }
  return best;
}

template <class Target>
void run(const Convolution& c, Product product, Packing packing, Context& context) {
  static const std::vector<JobShape> shapes = Target::shapes();
  const Links links = c.map.links;
  const bool by_halves = goes_by_halves(c, context.settings);
  const JobShape shape = quickest(shapes, c, product, by_halves, context.stream);
  const Packed packed(packing.memory, Panels(c.weight, product, shape.width), links.offsets);
  int32_t* has_nan = packing.runs && c.weight.groups > 1 ? context.take<int32_t>(1) : nullptr;
  const size_t carried = size_t(links.rows.capacity) * packed.count * packed.width;
  float* unfinished = packing.runs && by_halves ? context.take<float>(carried) : nullptr;
  context.fills_device |= shape.fills_device;
  if (context.is_dry) return;
  if (packing.packs) pack_weights(c.weight, links.mirrored, c.epilogue, packed, context.stream);
  if (!packing.runs || !links.rows.capacity) return;
  const NormSums& sums = c.sums;
  const float* statistics = static_cast<const float*>(sums.statistics.data);
  static_assert(kShift == kScale + 1);
  const bool is_sorted = Target::kReadsTiles && c.map.tiles.data;
  ImplicitGemm problem{static_cast<const std::byte*>(c.feats.data),
                       static_cast<const std::byte*>(c.more.data),
                       c.feats.cols * size_of(c.feats.dtype) / kChunkBytes,
                       packed,
                       is_sorted ? parts_of<Tiles>(c.map.tiles, links) : Tiles(links),
                       links.rows,
                       links.offsets,
                       c.epilogue.residual.data,
                       c.epilogue.relu,
                       c.out,
                       has_nan,
                       sums.partials.data ? parts_of<Partials>(sums.partials, c.out) : Partials(),
                       sums.feats.data,
                       sums.out.data,
                       sums.relu && !sums.out.data ? statistics + kScale * c.out.cols : nullptr};
  problem.in_cells = c.map.in_cells;
  if (by_halves) {
    const Halves halves = parts_of<Halves>(c.map.halves, links);
    problem.tiles = halves.tiles[0], problem.unfinished = unfinished;
    Target::launch(problem, shape, context.stream);
    problem.tiles = halves.tiles[1], problem.first_offset = halves.links[0].offsets;
    std::swap(problem.earlier, problem.unfinished);
  }
  if (has_nan) fill_bytes(has_nan, 0, sizeof(int32_t), context.stream);
  Target::launch(problem, shape, context.stream);
  if (has_nan) mend_groups(problem, links, c.weight.groups * c.weight.out, context.stream);
}

}  // namespace

// It saves a quarter of the products on lidar and a seventh indoors, but the sums go through
// memory. No bit changes: the offsets keep their order, and each fills whole MMAs.
bool goes_by_halves(const Convolution& c, Settings settings) {
  const Weights& weight = c.weight;
  const int64_t jobs = c.map.links.rows.capacity / kTileRows * int64_t(weight.out / kWidthOfHalves);
  const bool can = settings.target == 90 && size_of(c.feats.dtype) == 2 && weight.groups == 1 &&
                   weight.offsets <= kMaxSortedOffsets && weight.in % 16 == 0 &&
                   weight.out % kWidthOfHalves == 0;
  return can && weight.offsets > 16 && weight.in >= kLeastInputsOfHalves &&
         jobs >= kLeastJobsOfHalves;
}

bool is_narrow(const Convolution& c, Settings settings) {
  const Weights& weight = c.weight;
  const Product product = product_of(c.feats.dtype, settings);
  return product != Product::kFloat32 && weight.groups == 1 && weight.offsets > 1 &&
         weight.in <= channel_step(product) && weight.out <= kMostOutputsOfNarrow;
}

int input_step(const Convolution& c, Settings settings) {
  const bool is_half_chunk = is_narrow(c, settings) && c.weight.in <= 4;
  return is_half_chunk ? 4 : channel_step(product_of(c.feats.dtype, settings));
}

void implicit_gemm(const Convolution& c, Packing packing, Context& context) {
  with_product(product_of(c.feats.dtype, context.settings), [&](auto product) {
    if (is_narrow(c, context.settings)) return run<Narrow>(c, product, packing, context);
#ifdef SC_HOPPER
    if (context.settings.target >= 90) return run<Sm90<product()>>(c, product, packing, context);
#endif
    run<Sm80<product()>>(c, product, packing, context);
  });
}

}  // namespace sparseconv
