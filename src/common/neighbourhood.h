// One query's window in a `CellMap`. Nearby rows read the same few lines, and nothing is probed.
#pragma once

#include "common/numbers.h"
#include "common/octree.h"

namespace sparseconv {

template <int Size>
class Neighbourhood {
 public:
  // A `row` of -1 has no neighbours.
  SC_DEVICE Neighbourhood(const CellMap& map, int64_t row)
      : map_(map), cell_(row < 0 || map.is_for_cells ? int(row) : map.level.parent(row)) {
    for (int axis = 0; axis < 3; ++axis)
      first_[axis] = (row < 0 || map.is_for_cells ? 0 : map.level.half(row, axis)) - (Size - 1) / 2;
  }

  // Calls use(offset, row or -1) for the taps of one plane. The cells that it meets hold a line and
  // a column more than an odd window needs, and the site's place in its own cell says which those
  // are.
  template <class Use>
  SC_DEVICE void each_in_plane(int z, const Use& use) const {
    constexpr int kCells = (Size + 1) / 2, kSpare = Size % 2;
    using Four = Vector<int32_t, 4>;
    const int height = first_[2] + z;
    int32_t plane[2 * kCells][2 * kCells];
    for (int n = 0; n < kCells * kCells; ++n) {
      const int x = n % kCells, y = n / kCells;
      const int64_t cell = cell_at((first_[0] >> 1) + x, (first_[1] >> 1) + y, height >> 1);
      const Four four =
          cell < 0 ? Four{} : Four::load(map_.level.children, cell * kChildren + 4 * (height & 1));
      for (int i = 0; i < 4; ++i) plane[2 * y + i / 2][2 * x + i % 2] = four.at[i];
    }
    for (int n = 0; n < Size * Size; ++n) {
      const int x = n % Size, y = n / Size;
      const auto in_line = [&](int line) {
        return first_[0] & 1 ? plane[line][x + kSpare] : plane[line][x];
      };
      use(z * Size * Size + n, (first_[1] & 1 ? in_line(y + kSpare) : in_line(y)) - 1);
    }
  }

 private:
  SC_DEVICE int cell_at(int x, int y, int z) const {
    if (Size == 2 || cell_ < 0) return cell_;
    const int64_t k = (x + 1) + 3 * (y + 1) + 9 * (z + 1);
    return map_.around.table[k * map_.around.rows.capacity + cell_];
  }

  const CellMap& map_;
  int cell_, first_[3];  // the latter in steps, from the start of that cell
};

}  // namespace sparseconv
