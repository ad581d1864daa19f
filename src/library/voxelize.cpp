#include "library/voxelize.h"

#include <string>

#include "common/ops.h"
#include "saved/saved_program.h"

namespace sparseconv::library {
namespace {

using saved::copy_bytes;

void require(bool holds, const char* problem) {
  if (!holds) throw std::invalid_argument(std::string("voxelize: ") + problem);
}

// The floats from the first point's first to the last point's last.
size_t extent(int64_t count, int step, int width) { return size_t(count - 1) * step + width; }

struct Report {
  CellStatus status;
  int32_t faults[Locate::kFaults];
};

struct Buffers {
  float *positions, *features, *merged;
  int32_t *cells, *distinct, *found, *inverse;
  Pairs unsorted, sorted;
  Report* report;
  Bytes workspace;

  Buffers(Arena& arena, const sparseconv_points& points) {
    const size_t count = size_t(points.count), width = points.axes + 1;
    positions = arena.take<float>(extent(points.count, points.position_step, points.axes));
    features = arena.take<float>(extent(points.count, points.feature_step, points.channels));
    merged = arena.take<float>(count * points.channels);
    for (int32_t** sites : {&cells, &distinct}) *sites = arena.take<int32_t>((count + 1) * width);
    for (int32_t** numbers :
         {&found, &inverse, &unsorted.keys, &unsorted.values, &sorted.keys, &sorted.values})
      *numbers = arena.take<int32_t>(count + 1);
    report = arena.take<Report>(1);
    workspace = arena.bytes(
        std::max(cells_workspace_bytes(int(count) + 1), sort_workspace_bytes(int(count))));
  }
};

void check_points(const sparseconv_points& points) {
  constexpr int kLongestStep = 1 << 16;
  require(points.count >= 0 && points.count < saved::kMostRows, "count must be below 2^30 - 1");
  require(points.axes >= 1 && points.axes < kMaxWidth, "points must have 1 to 7 axes");
  require(points.channels >= 1, "points must have a channel or more");
  require(points.position_step >= points.axes && points.feature_step >= points.channels,
          "a step cannot be shorter than what it steps over");
  require(std::max(points.position_step, points.feature_step) <= kLongestStep,
          "a point may have 65536 floats");
  require(points.sample >= 0, "a batch index cannot be negative");
}

Locate locator_of(const sparseconv_points& points, const sparseconv_voxel_grid& grid) {
  require(grid.voxel_size, "voxel_size is null");
  require(!grid.lower == !grid.upper, "bounds need both a lower and an upper corner");
  Locate locate{};
  locate.step = points.position_step, locate.axes = points.axes, locate.sample = points.sample;
  locate.is_bounded = grid.lower, locate.reverses_axes = grid.reverses_axes;
  for (int axis = 0; axis < points.axes; ++axis) {
    const double size = locate.size[axis] = grid.voxel_size[axis];
    require(size > 0 && std::isfinite(size), "voxel_size must be positive and finite");
    if (!grid.lower) continue;
    locate.lower[axis] = grid.lower[axis];
    locate.shape[axis] = std::floor((grid.upper[axis] - grid.lower[axis]) / size + 0.5);
    require(locate.shape[axis] >= 1 && locate.shape[axis] <= INT32_MAX,
            "the bounds must hold from 1 to 2^31 - 1 voxels along each axis");
  }
  return locate;
}

}  // namespace

int64_t Voxelizer::run(sparseconv_points points, const sparseconv_voxel_grid& grid, int32_t* coords,
                       float* features, int32_t* inverse, Stream stream) {
  if (!points.position_step) points.position_step = points.axes;
  if (!points.feature_step) points.feature_step = points.channels;
  check_points(points);
  Locate locate = locator_of(points, grid);
  require(grid.reduction >= SPARSECONV_MEAN && grid.reduction <= SPARSECONV_FIRST,
          "there is no such reduction");
  require(grid.max_voxels >= 0 && grid.max_points >= 0, "a limit cannot be negative");
  if (!points.count) return 0;
  require(points.positions && points.features && coords && features, "a buffer is null");

  const saved::Fence::Scope turn(fence_, stream);
  const Buffers own = memory_.divide<Buffers>(stream, points);
  const int count = int(points.count), width = points.axes + 1;
  Report report{};
  copy_bytes(own.report, &report, sizeof(report), stream);
  copy_bytes(own.positions, points.positions,
             sizeof(float) * extent(count, points.position_step, points.axes), stream);
  copy_bytes(own.features, points.features,
             sizeof(float) * extent(count, points.feature_step, points.channels), stream);
  locate.positions = own.positions, locate.cells = own.cells, locate.faults = own.report->faults;
  for_indices(count + 1, locate, stream);
  cells({own.cells, {nullptr, count + 1}, width}, {}, {own.distinct, count + 1, width}, {own.found},
        {&own.report->status}, own.workspace, stream);
  copy_bytes(&report, own.report, sizeof(report), stream);
  saved::synchronise(stream);
  require(!report.faults[Locate::kNotFinite], "points must be finite");
  require(!report.faults[Locate::kTooFar], "points / voxel_size must fit in int32");

  const int voxels = std::min(report.status.found - 1, grid.max_voxels ? grid.max_voxels : count);
  const int members = grid.reduction == SPARSECONV_FIRST ? 1
                      : grid.max_points                  ? grid.max_points
                                                         : count;
  for_indices(count,
              NumberPoints{own.found, voxels, own.inverse, own.unsorted.keys, own.unsorted.values},
              stream);
  sort_pairs(own.unsorted, own.sorted, count, voxels, own.workspace, stream);
  for_indices(count,
              MergePoints{own.sorted.keys, own.sorted.values, count, voxels, members, own.features,
                          points.feature_step, points.channels, grid.reduction, own.merged},
              stream);
  copy_bytes(coords, own.distinct + width, sizeof(int32_t) * voxels * width, stream);
  copy_bytes(features, own.merged, sizeof(float) * voxels * points.channels, stream);
  if (inverse) copy_bytes(inverse, own.inverse, sizeof(int32_t) * count, stream);
  return voxels;
}

}  // namespace sparseconv::library
