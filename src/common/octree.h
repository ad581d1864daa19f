// Kernel maps without a hash table, for three axes. Where a grid's cells are two steps a side, a
// site's neighbours are the children of its own cell and of that cell's neighbours.
// common/kernels defines the functions for both devices.
#pragma once

#include "common/context.h"

namespace sparseconv {

constexpr int kChildren = 8;

// A grid whose coordinates are multiples of `steps`, and its cells at twice those. Cells past a
// plan's capacity have no row, and the run is then repeated with more room.
struct Level {
  Sites sites, cells;
  int32_t steps[3];
  const int32_t* parents;  // each site's cell, as `cells` gives them
  int32_t* children;       // [cells, kChildren]: one more than a site's row, or zero

  SC_DEVICE int parent(int64_t row) const {
    return parents[row] < cells.rows.size() ? parents[row] : -1;
  }

  // Which half of its cell a site lies in, along an axis.
  SC_DEVICE int half(int64_t row, int axis) const {
    return sites.coords[4 * row + 1 + axis] / steps[axis] & 1;
  }

  SC_DEVICE int child(int64_t row) const {
    return half(row, 0) + 2 * half(row, 1) + 4 * half(row, 2);
  }
};

// Stands for the table of `neighbours` among a level's sites, for those or for their cells. Its
// window has 2, 3 or 5 taps a side, one step apart, with the first axis fastest. An odd one is
// centred, and the other is a cell.
struct CellMap {
  Level level;
  bool is_for_cells;
  int size;
  Links around;  // for an odd size, the cells' own map of size 3
};

void list_children(const Level& level, const Context& context);
void write_table(const CellMap& map, int32_t* table, const Context& context);
// That of the transpose of a map of size 2.
void write_transposed(const Level& level, int32_t* table, const Context& context);

}  // namespace sparseconv
