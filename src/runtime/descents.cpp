#include "runtime/descents.h"

namespace sparseconv::runtime {
namespace {

using Numbers = std::vector<int64_t>;

// The first layers would wait for all coarser levels, which are made one after the other. That
// leaves a GPU idle, so it has time to search the hash table of a first level of up to so many
// cells.
constexpr int kMostSearched = 128 << 10;

// The size of a map's window, if that is one that a `CellMap` can have, and otherwise zero.
int size_of_cube(const Step& map, const Numbers& steps) {
  for (const int size : {2, 3, 5}) {
    Numbers offsets;
    for (int k = 0; k < size * size * size; ++k) {
      const int taps[] = {k % size, k / size % size, k / size / size};
      for (int axis = 0; axis < 3; ++axis)
        offsets.push_back((taps[axis] - (size - 1) / 2) * steps[axis]);
    }
    if (map.integers("offsets") == offsets && map.integers("scale").empty()) return size;
  }
  return 0;
}

}  // namespace

std::map<int, Descent> find_descents(const Program& program, const std::vector<int>& capacities) {
  const std::vector<Step>& all = program.stages.at(0).steps;
  std::map<int, Numbers> strides;                // of the grids that are cells
  std::map<int, std::vector<const Step*>> maps;  // by the grid that they read
  for (const Step& step : all) {
    if (step.operation == "cells") strides[step.outputs[0]] = step.integers("stride");
    if (step.operation == "map") maps[step.inputs[0]].push_back(&step);
  }

  std::map<int, Descent> found;
  for (const Step& step : all) {
    if (step.operation != "cells" || step.integers("stride").size() != 3) continue;
    const int sites = step.inputs[0], cells = step.outputs[0];
    const Numbers steps = strides.count(sites) ? strides[sites] : Numbers{1, 1, 1};
    if (strides[cells] != Numbers{2 * steps[0], 2 * steps[1], 2 * steps[2]}) continue;
    int around = kAbsent;
    for (const Step* map : maps[cells]) {
      if (map->inputs[1] == cells && size_of_cube(*map, strides[cells]) == 3)
        around = map->outputs[0];
    }
    if (!kOnHost && steps == Numbers{2, 2, 2} && capacities[sites] <= kMostSearched)
      around = kAbsent;
    for (const Step* map : maps[sites]) {
      const int size = size_of_cube(*map, steps), queries = map->inputs[1];
      const Descent descent{sites,
                            cells,
                            {int32_t(steps[0]), int32_t(steps[1]), int32_t(steps[2])},
                            size,
                            size == 2 ? kAbsent : around};
      const bool is_odd = size % 2 && around != kAbsent && (queries == sites || queries == cells);
      if (is_odd || (size == 2 && queries == cells)) found[map->outputs[0]] = descent;
    }
  }
  return found;
}

}  // namespace sparseconv::runtime
