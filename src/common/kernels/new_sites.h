// Grids whose sites are not cells of another's.
#pragma once

#include "common/hash_table.h"
#include "common/ops.h"

namespace sparseconv {
namespace {

// Each site has `most` rows for the sites that it reaches, and marks those that it does not use.
template <int Width>
struct ListReached {
  Sites sites;
  Array<const int64_t> offsets;
  int most;
  int32_t lattice[Width - 1];
  int64_t bounds[Width - 1];  // zero for none
  int32_t* candidates;

  SC_DEVICE void operator()(int64_t row, int) const {
    const Site<Width> origin = Site<Width>::load(sites.coords, row);
    int64_t next = row * most;
    for (int64_t k = 0; k < offsets.rows; ++k) {
      const int64_t* offset = offsets.data + k * (Width - 1);
      bool wanted = true;
      for (int i = 0; wanted && i < Width - 1; ++i) {
        const int64_t at = origin.at[i + 1] + offset[i], step = lattice[i];
        wanted = (step & (step - 1) ? at % step : at & (step - 1)) == 0 &&
                 (!bounds[i] || (0 <= at && at < bounds[i]));
      }
      if (!wanted) continue;
      Site<Width> site = origin;
      if (!site.move(offset)) site.at[0] = kBeyondRange;
      site.store(candidates, next++);
    }
    for (Site<Width> gap{{kGap}}; next < (row + 1) * most; ++next) gap.store(candidates, next);
  }
};

struct MultiplyCount {
  Rows rows;
  int factor;
  int32_t* product;

  SC_DEVICE void operator()(int64_t, int) const { *product = rows.size() * factor; }
};

struct WriteOrigins {
  Array<int32_t> coords;
  CellStatus* status;

  // The row after the last writes the status, so that there is one for no samples too.
  SC_DEVICE void operator()(int64_t row, int col) const {
    if (row < coords.rows) coords.data[row * coords.cols + col] = col ? 0 : int32_t(row);
    if (row == coords.rows && col == 0) *status = {int32_t(row), int32_t(row), 0};
  }
};

}  // namespace

void reach(Sites sites, const Reach& rule, Array<int32_t> coords, Ptr<CellStatus> status,
           Context& context) {
  const int64_t rows = int64_t(sites.rows.capacity) * rule.most;
  if (rows >= 1 << 30) throw std::length_error("an expanding layer reaches too many sites");
  int32_t* candidates = context.take<int32_t>(rows * sites.width);
  int32_t* count = sites.rows.count ? context.take<int32_t>(1) : nullptr;
  const Bytes workspace = context.bytes(cells_workspace_bytes(int(rows)));
  if (context.is_dry) return;
  if (count) for_elements({nullptr, 1}, 1, context, MultiplyCount{sites.rows, rule.most, count});
  with_width(sites.width, [&](auto width) {
    ListReached<width()> body{sites, rule.offsets, rule.most, {}, {}, candidates};
    std::copy(rule.lattice.begin(), rule.lattice.end(), body.lattice);
    std::copy(rule.bounds.begin(), rule.bounds.end(), body.bounds);
    for_elements(sites.rows, 1, context, body);
  });
  cells({candidates, {count, int(rows)}, sites.width, true},
        std::vector<int32_t>(sites.width - 1, 1), coords, {}, status, workspace, context.stream);
}

void origins(Array<int32_t> coords, Ptr<CellStatus> status, Context& context) {
  for_elements({nullptr, int(coords.rows) + 1}, int(coords.cols), context,
               WriteOrigins{coords, status});
}

}  // namespace sparseconv
