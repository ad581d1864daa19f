// Hash tables, cells and neighbour tables.
#include <atomic>
#include <vector>

#include "common/hash_table.h"
#include "common/ops.h"
#include "cpu/parallel.h"
#include "cpu/site_filter.h"

namespace sparseconv {
namespace {

using namespace cpu;

constexpr int kRowsPerTask = 2048;
// Nearby queries find the same sites at different offsets. This few keep those slots in cache.
constexpr int kQueriesPerTask = 256;

HashTable empty_table(Bytes memory, Stream stream) {
  parallel_fill(stream, memory.data, memory.size, std::byte{0xFF});
  return HashTable(memory);
}

void raise_to(std::atomic<int32_t>& largest, int32_t value) {
  for (int32_t held = largest; held < value && !largest.compare_exchange_weak(held, value);) {
  }
}

template <int Width>
Survey insert_sites(Sites sites, HashTable table, Stream stream) {
  const SiteReader<Width> read{sites.coords};
  std::atomic<int32_t> inverted_least{-1}, largest{-1};
  std::atomic<bool> repeats{false};
  parallel_ranges(stream, sites.rows.size(), kRowsPerTask, [&](int begin, int end) {
    int32_t low = 0, high = -1;
    for (int row = begin; row < end; ++row) {
      const Site<Width> site = read(row);
      low = std::min(low, site.at[0]), high = std::max(high, site.at[0]);
      if (!table.insert(site, row, read).is_new) repeats = true;
    }
    raise_to(inverted_least, ~low);
    raise_to(largest, high);
  });

  // Which thread met a repeat is a race, so look again for the earliest.
  int repeated_row = repeats ? 0 : -1;
  while (repeats && table.find(read(repeated_row), read) == repeated_row) ++repeated_row;
  return {repeated_row, inverted_least, largest};
}

// Sets `leaders[row]` to the first row of the same cell. Returns whether a cell overflows.
template <int Width>
bool find_leaders(Sites sites, CellReader<Width> read, HashTable table, int32_t* leaders,
                  Stream stream) {
  const int rows = sites.rows.size();
  std::atomic<bool> overflow{false};
  parallel_ranges(stream, rows, kRowsPerTask, [&](int begin, int end) {
    for (int row = begin; row < end; ++row) {
      Site<Width> cell = Site<Width>::load(read.coords, row);
      if (!cell.snap(read.stride.step)) overflow = true;
      leaders[row] = int32_t(table.insert(cell, row, read).slot);
    }
  });
  parallel_ranges(stream, rows, kRowsPerTask, [&](int begin, int end) {
    for (int row = begin; row < end; ++row) leaders[row] = table.row(leaders[row]);
  });
  return overflow;
}

// Numbers the cells in the order of their leaders. Returns how many there are.
template <int Width>
int number_cells(CellReader<Width> read, int rows, const int32_t* leaders, Array<int32_t> coords,
                 int32_t* inverse, Stream stream) {
  std::vector<int> starts(ceil_div(rows, kRowsPerTask) + 1);
  parallel_ranges(stream, rows, kRowsPerTask, [&](int begin, int end) {
    int count = 0;
    for (int row = begin; row < end; ++row) count += leaders[row] == row;
    starts[begin / kRowsPerTask + 1] = count;
  });
  for (size_t i = 1; i < starts.size(); ++i) starts[i] += starts[i - 1];

  parallel_ranges(stream, rows, kRowsPerTask, [&](int begin, int end) {
    int cell = starts[begin / kRowsPerTask];
    for (int row = begin; row < end; ++row) {
      if (leaders[row] != row) continue;
      if (cell < coords.rows) read(row).store(coords.data, cell);
      if (inverse) inverse[row] = cell;
      ++cell;
    }
  });
  parallel_ranges(stream, inverse ? rows : 0, kRowsPerTask, [&](int begin, int end) {
    for (int row = begin; row < end; ++row) {
      if (leaders[row] != row) inverse[row] = inverse[leaders[row]];
    }
  });
  return starts.back();
}

template <int Width>
void find_neighbours(Sites sites, HashTable hash_table, Sites queries, Array<const int64_t> offsets,
                     Stride scale, bool mirror, int32_t* table, Stream stream) {
  using Filter = SiteFilter<Width>;
  const SiteReader<Width> read_site{sites.coords}, read_query{queries.coords};
  const int64_t rows = queries.rows.size(), volume = offsets.rows;
  const int64_t searched = mirror ? volume / 2 : volume;
  const Filter filter(sites, rows * searched);

  parallel_fill(stream, table, volume * rows, -1);
  parallel_ranges(stream, int(rows), kQueriesPerTask, [&](int begin, int end) {
    uint64_t hashes[kQueriesPerTask];
    int32_t candidates[kQueriesPerTask];
    for (int row = begin; row < end; ++row) {
      const Site<Width> query = read_query(row);
      int64_t growth[Width - 1];
      for (int i = 0; i < Width - 1; ++i)
        growth[i] = int64_t(query.at[i + 1]) * (scale.step[i] - 1);
      hashes[row - begin] = Filter::hash(query) + Filter::hash_step(growth);
    }

    for (int64_t k = 0; k < searched; ++k) {
      const int64_t* offset = offsets.data + k * offsets.cols;
      const uint64_t step = Filter::hash_step(offset);
      int count = 0;
      for (int row = begin; row < end; ++row) {
        candidates[count] = row;
        count += filter.may_hold(hashes[row - begin] + step);
      }
      for (int i = 0; i < count; ++i) {
        Site<Width> site = read_query(candidates[i]);
        if (site.move(offset, scale.step)) hash_table.prefetch(site);
      }
      for (int i = 0; i < count; ++i) {
        const int row = candidates[i];
        Site<Width> site = read_query(row);
        const int found = site.move(offset, scale.step) ? hash_table.find(site, read_site) : -1;
        table[k * rows + row] = found;
        if (mirror && found >= 0) table[(volume - 1 - k) * rows + found] = row;
      }
    }
    // An offset that is its own mirror image is zero.
    if (mirror && volume % 2) {
      for (int row = begin; row < end; ++row) table[searched * rows + row] = row;
    }
  });
}

}  // namespace

size_t hash_table_bytes(int rows) { return HashTable::bytes(rows); }

void build_hash_table(Sites sites, Bytes table, Ptr<Survey> survey, Stream stream) {
  with_width(sites.width, [&](auto width) {
    const Survey found = insert_sites<width>(sites, empty_table(table, stream), stream);
    if (survey) *survey = found;
  });
}

size_t cells_workspace_bytes(int rows) { return HashTable::bytes(rows) + rows * sizeof(int32_t); }

void cells(Sites sites, const std::vector<int32_t>& stride, Array<int32_t> coords,
           Ptr<int32_t> inverse, Ptr<CellStatus> status, Bytes workspace, Stream stream) {
  const int rows = sites.rows.size();
  const Bytes memory{workspace.data, int64_t(HashTable::bytes(rows))};
  auto* leaders = reinterpret_cast<int32_t*>(memory.data + memory.size);
  with_width(sites.width, [&](auto width) {
    const CellReader<width> read{sites.coords, Stride::of(stride)};
    const bool overflow = find_leaders(sites, read, empty_table(memory, stream), leaders, stream);
    const int found = number_cells(read, rows, leaders, coords, inverse, stream);
    *status = {std::min(found, int(coords.rows)), found, overflow};
  });
}

void neighbours(Sites sites, Bytes hash_table, Sites queries, Array<const int64_t> offsets,
                const std::vector<int32_t>& scale, bool mirror, Ptr<int32_t> table, Stream stream) {
  with_width(sites.width, [&](auto width) {
    find_neighbours<width>(sites, HashTable(hash_table), queries, offsets, Stride::of(scale),
                           mirror, table, stream);
  });
}

void transpose(Links links, Array<int32_t> transposed, Stream stream) {
  const int64_t rows = links.rows.size();
  parallel_fill(stream, transposed.data, transposed.rows * transposed.cols, -1);
  parallel_ranges(stream, int(rows), kRowsPerTask, [&](int begin, int end) {
    for (int k = 0; k < links.offsets; ++k) {
      for (int row = begin; row < end; ++row) {
        const int input = links.table[k * rows + row];
        if (input >= 0) transposed.data[k * transposed.cols + input] = row;
      }
    }
  });
}

}  // namespace sparseconv
