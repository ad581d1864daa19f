// Finds the maps of a program that can come from a coarser level, as common/octree.h describes.
#pragma once

#include <array>

#include "common/octree.h"
#include "runtime/program.h"

namespace sparseconv::runtime {

// The values and numbers of a `CellMap`.
struct Descent {
  int sites, cells;
  std::array<int32_t, 3> steps;
  int size, around;  // the latter is kAbsent where it is not needed
};

// By the map's value.
std::map<int, Descent> find_descents(const Program& program, const std::vector<int>& capacities);

}  // namespace sparseconv::runtime
