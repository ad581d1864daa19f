// The children of cells, and the tables that follow from them.
#pragma once

#include "common/kernels/vectors.h"
#include "common/neighbourhood.h"

namespace sparseconv {
namespace {

struct ListChildren {
  Level level;

  SC_DEVICE void operator()(int64_t row, int) const {
    const int64_t cell = level.parent(row);
    if (cell >= 0) level.children[cell * kChildren + level.child(row)] = int(row) + 1;
  }
};

template <int Size>
struct WriteTable {
  CellMap map;
  int32_t* table;
  int64_t pitch;

  SC_DEVICE void operator()(int64_t row, int) const {
    const Neighbourhood<Size> neighbours(map, row);
    for (int z = 0; z < Size; ++z)
      neighbours.each_in_plane(z, [&](int k, int found) { table[k * pitch + row] = found; });
  }
};

struct WriteTransposed {
  Level level;
  int32_t* table;

  SC_DEVICE void operator()(int64_t row, int) const {
    const int cell = level.parent(row), own = level.child(row);
    for (int64_t k = 0; k < kChildren; ++k)
      table[k * level.sites.rows.capacity + row] = k == own ? cell : -1;
  }
};

}  // namespace

void list_children(const Level& level, const Context& context) {
  clear_bytes(level.children, int64_t(level.cells.rows.capacity) * kChildren * sizeof(int32_t),
              context);
  for_elements(level.sites.rows, 1, context, ListChildren{level});
}

void write_table(const CellMap& map, int32_t* table, const Context& context) {
  const Rows rows = map.is_for_cells ? map.level.cells.rows : map.level.sites.rows;
  if (map.size == 2)
    return for_elements(rows, 1, context, WriteTable<2>{map, table, rows.capacity});
  if (map.size == 3)
    return for_elements(rows, 1, context, WriteTable<3>{map, table, rows.capacity});
  for_elements(rows, 1, context, WriteTable<5>{map, table, rows.capacity});
}

void write_transposed(const Level& level, int32_t* table, const Context& context) {
  for_elements(level.sites.rows, 1, context, WriteTransposed{level, table});
}

}  // namespace sparseconv
