// Hash tables, strided grids and neighbour tables.
#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "common/hash_table.h"
#include "cuda/runtime.cuh"
#include "cuda/site_filter.cuh"

namespace sparseconv {
namespace {

constexpr int kOffsetsPerThread = 16, kResidentThreads = 2048;

// Most threads have nothing to add, and find that out without an atomic.
__device__ void raise_to(int32_t* field, int32_t value) {
  if (value > __ldcg(field)) atomicMax(field, value);
}

template <int Width>
__global__ void insert_sites(Sites sites, HashTable table, SiteFilter filter, Survey* survey) {
  const int row = thread_index();
  if (row >= sites.rows.size()) return;
  const SiteReader<Width> read{sites.coords};
  const Site<Width> site = read(row);
  const bool is_new = table.insert(site, row, read).is_new;
  filter.add(SiteFilter::hash<Width>(site.at[0], site.at + 1));
  if (!survey) return;
  if (!is_new) raise_to(&survey->repeated_row, row);
  if (site.at[0] < 0) raise_to(&survey->inverted_least, ~site.at[0]);
  const int next_batch = row + 1 < sites.rows.size() ? sites.coords[(row + 1ll) * Width] : -1;
  if (site.at[0] > next_batch) raise_to(&survey->largest_batch, site.at[0]);
}

// A cell's place in the output is the number of rows before its first that are firsts too.
struct CellWork {
  static constexpr int kRowsPerThread = 4, kBlockRows = kBlock * kRowsPerThread;

  Bytes table;
  uint32_t* slots;
  int32_t *places, *block_counts;

  CellWork(Arena& arena, int rows)
      : table{arena.take<std::byte>(HashTable::bytes(rows)), int64_t(HashTable::bytes(rows))},
        slots(arena.take<uint32_t>(rows)),
        places(arena.take<int32_t>(rows)),
        block_counts(arena.take<int32_t>(ceil_div(rows, kBlockRows))) {}
};

using Scan = cub::BlockScan<int, kBlock>;

template <int Width>
__global__ void insert_cells(Sites sites, CellReader<Width> read, HashTable table, CellWork work) {
  const int row = thread_index();
  if (row >= sites.rows.size()) return;
  work.slots[row] = table.insert(read(row), row, read).slot;
}

// Numbers the firsts within each block, and marks the other rows with -1.
__global__ void number_firsts(Rows rows, HashTable table, CellWork work) {
  __shared__ Scan::TempStorage storage;
  const int start = thread_index() * CellWork::kRowsPerThread, size = rows.size();
  int firsts[CellWork::kRowsPerThread], places[CellWork::kRowsPerThread], total;
#pragma unroll
  for (int i = 0; i < CellWork::kRowsPerThread; ++i)
    firsts[i] = start + i < size && table.row(work.slots[start + i]) == start + i;
  Scan(storage).ExclusiveSum(firsts, places, total);
#pragma unroll
  for (int i = 0; i < CellWork::kRowsPerThread; ++i) {
    if (start + i < size) work.places[start + i] = firsts[i] ? places[i] : -1;
  }
  if (threadIdx.x == 0) work.block_counts[blockIdx.x] = total;
}

// One block turns the counts into starts.
__global__ void sum_blocks(Rows rows, CellWork work, int capacity, CellStatus* status) {
  __shared__ Scan::TempStorage storage;
  const int blocks = ceil_div(rows.size(), CellWork::kBlockRows);
  int found = 0;
  for (int block = threadIdx.x; block < ceil_div(blocks, kBlock) * kBlock; block += kBlock) {
    int start, total;
    Scan(storage).ExclusiveSum(block < blocks ? work.block_counts[block] : 0, start, total);
    if (block < blocks) work.block_counts[block] = found + start;
    found += total;
    __syncthreads();
  }
  if (threadIdx.x == 0) *status = {min(found, capacity), found, 0};
}

template <int Width>
__global__ void write_cells(Sites sites, Stride stride, HashTable table, CellWork work,
                            Array<int32_t> coords, int32_t* inverse, CellStatus* status) {
  const int row = thread_index();
  if (row >= sites.rows.size()) return;
  Site<Width> cell = Site<Width>::load(sites.coords, row);
  if (!cell.snap(stride.step)) status->overflow = 1;
  if (!inverse && work.places[row] < 0) return;
  const int first = inverse ? table.row(work.slots[row]) : row;
  const int place = work.block_counts[first / CellWork::kBlockRows] + work.places[first];
  if (inverse) inverse[row] = place;
  if (first == row && place < coords.rows) cell.store(coords.data, place);
}

// Some queries have many more neighbours than others, so a warp lists all that pass the filter, and
// its lanes take equal shares of those to the hash table.
template <int Width>
__global__ void __launch_bounds__(kBlock)
    find_neighbours(Sites sites, HashTable hash_table, SiteFilter filter, Sites queries,
                    Array<const int64_t> offsets, Stride scale, int searched, int each, bool mirror,
                    int32_t* table) {
  __shared__ SiteFilter::Hash steps[kOffsetsPerThread];
  __shared__ uint16_t lists[kBlock / 32][32 * kOffsetsPerThread];  // 32 * offset + lane
  const int first = blockIdx.y * each, count = min(searched - first, each);
  const auto offset = [&](int i) { return offsets.data + (first + i) * (Width - 1); };
  if (threadIdx.x < kOffsetsPerThread)
    steps[threadIdx.x] = SiteFilter::hash<Width>(0, offset(min(int(threadIdx.x), count - 1)));
  const int lane = threadIdx.x % 32, own = thread_index();
  const bool real = own < queries.rows.size();
  const Site<Width> origin = real ? Site<Width>::load(queries.coords, own) : Site<Width>{};
  __syncthreads();

  const int64_t pitch = queries.rows.capacity;
  uint32_t candidates = 0;
  if (real) {
    uint32_t scaled[Width - 1];
#pragma unroll
    for (int i = 0; i < Width - 1; ++i) scaled[i] = uint32_t(origin.at[i + 1]) * scale.step[i];
    candidates = filter.may_hold(SiteFilter::hash<Width>(origin.at[0], scaled), steps, count);
  }
  uint16_t* list = lists[threadIdx.x / 32];
  int listed = 0;
  for (int i = 0; i < count; ++i) {
    const bool is_centre = mirror && first + i == searched - 1 && offsets.rows % 2;
    const bool is_candidate = candidates >> i & 1 && !is_centre;
    const unsigned lanes = __ballot_sync(kAllLanes, is_candidate);
    if (is_candidate) list[listed + __popc(lanes & ((1u << lane) - 1))] = 32 * i + lane;
    listed += __popc(lanes);
    if (real) table[(first + i) * pitch + own] = is_centre ? own : -1;
  }
  __syncwarp();
  for (int next = lane; next < listed; next += 32) {
    const int i = list[next] / 32, query = own - lane + list[next] % 32, k = first + i;
    Site<Width> site = Site<Width>::load(queries.coords, query);
    if (!site.move(offset(i), scale.step)) continue;
    const int row = hash_table.find(site, SiteReader<Width>{sites.coords});
    if (row < 0) continue;
    table[k * pitch + query] = row;
    if (mirror) table[(offsets.rows - 1 - k) * pitch + row] = query;
  }
}

__global__ void transpose_links(Links links, Array<int32_t> transposed) {
  const int output = thread_index(), k = blockIdx.y;
  if (output >= links.rows.size()) return;
  const int input = links.table[int64_t(k) * links.rows.capacity + output];
  if (input >= 0) transposed.data[k * transposed.cols + input] = output;
}

}  // namespace

size_t hash_table_bytes(int rows) { return SiteFilter::buffer_bytes(rows); }

void build_hash_table(Sites sites, Bytes table, Ptr<Survey> survey, Stream stream) {
  fill_bytes(table.data, 0xFF, table.size, stream);
  if (survey) fill_bytes(survey, 0xFF, sizeof(Survey), stream);
  with_width(sites.width, [&](auto width) {
    launch<insert_sites<width()>>(for_each(sites.rows.capacity, stream), sites,
                                  SiteFilter::table_in(table), SiteFilter(table), survey.data);
  });
}

size_t cells_workspace_bytes(int rows) { return bytes_of<CellWork>(rows); }

void cells(Sites sites, const std::vector<int32_t>& steps, Array<int32_t> coords,
           Ptr<int32_t> inverse, Ptr<CellStatus> status, Bytes workspace, Stream stream) {
  const CellWork work = parts_of<CellWork>(workspace, sites.rows.capacity);
  const HashTable table(work.table);
  const Launch rows = for_each(sites.rows.capacity, stream);
  const Stride stride = Stride::of(steps);
  fill_bytes(work.table.data, 0xFF, work.table.size, stream);
  with_width(sites.width, [&](auto width) {
    launch<insert_cells<width()>>(rows, sites, CellReader<width()>{sites.coords, stride}, table,
                                  work);
    launch<number_firsts>({ceil_div(sites.rows.capacity, CellWork::kBlockRows), kBlock, stream},
                          sites.rows, table, work);
    launch<sum_blocks>({1, kBlock, stream}, sites.rows, work, int(coords.rows), status.data);
    launch<write_cells<width()>>(rows, sites, stride, table, work, coords, inverse.data,
                                 status.data);
  });
}

void neighbours(Sites sites, Bytes hash_table, Sites queries, Array<const int64_t> offsets,
                const std::vector<int32_t>& scale, bool mirror, Ptr<int32_t> table, Stream stream) {
  const int64_t pitch = queries.rows.capacity;
  const int searched = int(mirror ? ceil_div(offsets.rows, 2) : offsets.rows);
  // A thread's probes follow one another, so a small grid's threads each take fewer offsets.
  const int64_t at_once = int64_t(device_info(stream).multiprocessors) * kResidentThreads;
  const int each =
      int(std::clamp<int64_t>(ceil_div(pitch * searched, at_once), 1, kOffsetsPerThread));
  fill_bytes(table + searched * pitch, 0xFF, (offsets.rows - searched) * pitch * 4, stream);
  with_width(sites.width, [&](auto width) {
    launch<find_neighbours<width()>>(for_each(pitch, stream, ceil_div(searched, each)), sites,
                                     SiteFilter::table_in(hash_table), SiteFilter(hash_table),
                                     queries, offsets, Stride::of(scale), searched, each, mirror,
                                     table.data);
  });
}

void transpose(Links links, Array<int32_t> transposed, Stream stream) {
  fill_bytes(transposed.data, 0xFF, transposed.rows * transposed.cols * 4, stream);
  launch<transpose_links>(for_each(links.rows.capacity, stream, links.offsets), links, transposed);
}

}  // namespace sparseconv
