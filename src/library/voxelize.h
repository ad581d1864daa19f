// Points into voxels, on either device. sparseconv.h says what the results are.
//
// Each point is given its cell, `cells` finds the distinct ones, and a stable sort brings each
// voxel's points together in their order. So every run gives the same bits.
#pragma once

#include <sparseconv/sparseconv.h>

#include <cmath>

#include "saved/workspace.h"

namespace sparseconv::library {

class Voxelizer {
 public:
  explicit Voxelizer(saved::Allocator allocate) : memory_(std::move(allocate)) {}
  ~Voxelizer() { fence_.wait(); }

  int64_t run(sparseconv_points points, const sparseconv_voxel_grid& grid, int32_t* coords,
              float* features, int32_t* inverse, Stream stream);

  size_t bytes() const { return memory_.size(); }

 private:
  saved::Workspace memory_;
  saved::Fence fence_;
};

// Row 0 of `cells` stands for "outside", and so is always the first distinct one. Point p has row
// p + 1.
struct Locate {
  enum Fault { kNotFinite, kTooFar, kFaults };

  const float* positions;
  int step, axes, sample;
  bool is_bounded, reverses_axes;
  double lower[kMaxWidth - 1], size[kMaxWidth - 1], shape[kMaxWidth - 1];
  int32_t* cells;
  int32_t* faults;  // [kFaults], of which each becomes 1 if some point has it

  SC_DEVICE void operator()(int64_t row) const {
    int32_t* cell = cells + row * (axes + 1);
    bool inside = row > 0;
    for (int axis = 0; row > 0 && axis < axes; ++axis) {
      const double position = positions[(row - 1) * step + axis];
      const double at = std::floor((position - lower[axis]) / size[axis]);
      const bool fits =
          is_bounded ? at >= 0 && at < shape[axis] : at >= INT32_MIN && at <= INT32_MAX;
      if (position - position != 0) faults[kNotFinite] = 1;
      if (!fits && !is_bounded) faults[kTooFar] = 1;
      cell[reverses_axes ? axes - axis : axis + 1] = fits ? int32_t(at) : 0;
      inside &= fits;
    }
    cell[0] = inside ? sample : -1;
    for (int axis = 0; !inside && axis < axes; ++axis) cell[axis + 1] = 0;
  }
};

// From each point's distinct cell to its voxel, or -1. The key of one that has none sorts last.
struct NumberPoints {
  const int32_t* found;
  int voxels;
  int32_t *inverse, *keys, *numbers;

  SC_DEVICE void operator()(int64_t point) const {
    const int voxel = found[point + 1] - 1;
    const bool is_kept = voxel >= 0 && voxel < voxels;
    inverse[point] = is_kept ? voxel : -1, keys[point] = is_kept ? voxel : voxels;
    numbers[point] = int32_t(point);
  }
};

// The call for the first of a voxel's sorted points merges them all.
struct MergePoints {
  const int32_t *keys, *points;
  int count, voxels, max_points;
  const float* features;
  int step, channels;
  sparseconv_reduction reduction;
  float* merged;

  SC_DEVICE void operator()(int64_t first) const {
    const int voxel = keys[first];
    if (voxel == voxels || (first && keys[first - 1] == voxel)) return;
    int members = 1;
    while (members < max_points && first + members < count && keys[first + members] == voxel)
      ++members;
    for (int channel = 0; channel < channels; ++channel) {
      double total = features[int64_t(points[first]) * step + channel];
      for (int member = 1; member < members; ++member) {
        const double value = features[int64_t(points[first + member]) * step + channel];
        const bool wins = value > total || value != value;
        total = reduction != SPARSECONV_MAX ? total + value : wins ? value : total;
      }
      merged[int64_t(voxel) * channels + channel] =
          float(reduction == SPARSECONV_MEAN ? total / members : total);
    }
  }
};

// voxelize_cpu.cpp and voxelize_cuda.cu each define the rest.

// Calls `body(index)` for each index below `count`, in any order. It is one of the three above.
template <class Body>
void for_indices(int64_t count, const Body& body, Stream stream);

struct Pairs {
  int32_t *keys, *values;
};

// A stable sort. Keys are from zero to `largest`, which is at most `count`.
size_t sort_workspace_bytes(int count);
void sort_pairs(Pairs from, Pairs to, int count, int largest, Bytes workspace, Stream stream);

}  // namespace sparseconv::library
