// Rows are sorted first by the rarest offset that they have. Then by the rest of their masks, read
// as Gray codes whose top bits are the offsets that come most rarely with that one. On lidar, a
// tile then multiplies under two rows for each useful one, where it would multiply three to nine.
//
// Sorting scatters rows that were near in memory, so it stays within segments whose features fit
// in the L2 cache.
//
// The radix sort is written out here. CUB's device-wide one takes three times the launches, which
// is what a cloud of usual size pays for, and cannot read its size from device memory.
#include <algorithm>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_scan.cuh>

#include "cuda/tiles.cuh"

namespace sparseconv {
namespace {

constexpr int kSegmentTiles = 1024, kSegmentRows = kSegmentTiles * kTileRows;
constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits, kMostPasses = 3;
constexpr int kRowsPerThread = 8, kBlockRows = kBlock * kRowsPerThread;
constexpr int kSegmentBlocks = kSegmentRows / kBlockRows;
constexpr int kPairsOfOffsets = kMaxSortedOffsets * kMaxSortedOffsets;
static_assert(kDigits == kBlock, "each thread looks after one digit");

struct Work {
  int blocks, passes;
  int32_t* frequencies;      // [32, 32]: how many rows have both offsets
  int32_t* digit_counts;     // [passes, blocks, kDigits]; zeroed together with the frequencies
  int32_t* sorted_segments;  // and this too
  uint32_t *masks, *tile_masks;
  uint2* entries[2];  // a key and its row; passes go back and forth between the two

  Work(Arena& arena, Links links)
      : blocks(ceil_div(links.rows.capacity, kBlockRows)),
        passes(std::min(ceil_div(links.offsets, kDigitBits), kMostPasses)),
        frequencies(arena.take<int32_t>(counters())),
        digit_counts(frequencies + kPairsOfOffsets),
        sorted_segments(frequencies + counters() - 1),
        masks(arena.take<uint32_t>(links.rows.capacity)),
        tile_masks(arena.take<uint32_t>(ceil_div(links.rows.capacity, kTileRows))),
        entries{arena.take<uint2>(links.rows.capacity), arena.take<uint2>(links.rows.capacity)} {}

  size_t counters() const { return kPairsOfOffsets + size_t(passes) * blocks * kDigits + 1; }

  __device__ uint2* input_of(int pass) const { return pass % 2 ? entries[1] : entries[0]; }

  __device__ int32_t* counts_of(int pass, int block) const {
    return digit_counts + (int64_t(pass) * blocks + block) * kDigits;
  }

  // Hands an entry to a pass, and counts its digit there. Whole warps call this.
  __device__ void put(int pass, bool real, int place, uint2 entry) const {
    if (real) input_of(pass)[place] = entry;
    if (pass == passes) return;
    const int counter = place / kBlockRows * kDigits + (entry.x >> pass * kDigitBits) % kDigits;
    const unsigned alike = __match_any_sync(kAllLanes, real ? counter : -1);
    if (real && threadIdx.x % 32 == __ffs(alike) - 1) {
      atomicAdd(counts_of(pass, 0) + counter, __popc(alike));
    }
  }
};

// A block has many rows, since each adds to all the frequencies, and then has to rank them. It has
// half as many threads, which find room beside a convolution.
constexpr int kWideBlock = 512, kWarps = kWideBlock / 32;
constexpr int kRowsOfThread = kPairsOfOffsets / kWideBlock;

__device__ int row_of_thread(int nth) {
  return blockIdx.x * kPairsOfOffsets + nth * kWideBlock + threadIdx.x;
}

__global__ void __launch_bounds__(kWideBlock) make_masks(Links links, Work work) {
  __shared__ uint32_t having[32][32 + 1];  // by 32 rows and offset, those that have it
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, rows = links.rows.size();
  uint32_t masks[kRowsOfThread] = {};
#pragma unroll 9
  for (int k = 0; k < links.offsets; ++k) {
    const int32_t* table = links.table + int64_t(k) * links.rows.capacity;
#pragma unroll
    for (int i = 0; i < kRowsOfThread; ++i)
      masks[i] |= uint32_t((row_of_thread(i) < rows ? table[row_of_thread(i)] : -1) >= 0) << k;
  }
#pragma unroll
  for (int i = 0; i < kRowsOfThread; ++i) {
    if (row_of_thread(i) < rows) work.masks[row_of_thread(i)] = masks[i];
    uint32_t own = 0;
    for (int k = 0; k < links.offsets; ++k) {
      const uint32_t lanes = __ballot_sync(kAllLanes, masks[i] >> k & 1);
      if (lane == k) own = lanes;
    }
    having[i * kWarps + warp][lane] = own;
  }
  __syncthreads();
  for (int k = warp; k < links.offsets; k += kWarps) {
    int both = 0;
#pragma unroll
    for (int other = 0; other < 32; ++other) both += __popc(having[other][k] & having[other][lane]);
    if (both) atomicAdd(work.frequencies + 32 * k + lane, both);
  }
}

// The place of this lane's value among the warp's, from the least. Earlier lanes win ties.
__device__ int rank_in_warp(int value) {
  int rank = 0;
#pragma unroll
  for (int other = 0; other < 32; ++other) {
    const int theirs = __shfl_sync(kAllLanes, value, other);
    rank += theirs < value || (theirs == value && other < threadIdx.x % 32);
  }
  return rank;
}

__global__ void __launch_bounds__(kWideBlock) make_keys(Links links, Work work) {
  // By an offset's rarity, the commoner ones in the order in which they come with it.
  __shared__ uint8_t by_rarity[32], beside[32][32 + 4];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, rows = links.rows.size();
  const bool is_offset = lane < links.offsets;
  uint32_t masks[kRowsOfThread];
  int together[kRowsOfThread];
#pragma unroll
  for (int i = 0; i < kRowsOfThread; ++i) {
    masks[i] = row_of_thread(i) < rows ? work.masks[row_of_thread(i)] : 0;
    together[i] = work.frequencies[i * kWideBlock + threadIdx.x];
  }
  const int rarity = rank_in_warp(is_offset ? work.frequencies[33 * lane] : INT32_MAX);
#pragma unroll
  for (int i = 0; i < kRowsOfThread && work.passes > 1; ++i) {
    const int first = __shfl_sync(kAllLanes, rarity, i * kWarps + warp);
    beside[first][rank_in_warp(is_offset && rarity > first ? together[i] : INT32_MAX)] = lane;
  }
  if (warp == 0) by_rarity[rarity] = lane;
  __syncthreads();

  // One digit holds a short mask whole. A longer one's key begins with its rarest offset.
  uint32_t keys[kRowsOfThread] = {};
  const uint8_t* others[kRowsOfThread];
  for (int rank = links.offsets - 1; rank >= 0 && work.passes > 1; --rank) {
#pragma unroll
    for (int i = 0; i < kRowsOfThread; ++i)
      keys[i] = masks[i] >> by_rarity[rank] & 1 ? rank : keys[i];
  }
#pragma unroll
  for (int i = 0; i < kRowsOfThread; ++i) others[i] = work.passes > 1 ? beside[keys[i]] : by_rarity;
  const int gray_bits =
      work.passes > 1 ? work.passes * kDigitBits - (links.offsets <= 16 ? 4 : 5) : links.offsets;
  for (int rank = 0; rank < gray_bits; ++rank) {
#pragma unroll
    for (int i = 0; i < kRowsOfThread; ++i)
      keys[i] = keys[i] << 1 | ((keys[i] ^ masks[i] >> others[i][rank]) & 1);
  }
#pragma unroll
  for (int i = 0; i < kRowsOfThread; ++i) {
    const int row = row_of_thread(i);
    work.put(0, row < rows, row, {keys[i], uint32_t(row)});
  }
}

// A stable pass. A block sorts its own entries, and the counts say where each digit's run goes.
__global__ void __launch_bounds__(kBlock) sort_pass(Rows rows, Work work, int pass) {
  using Sort = cub::BlockRadixSort<uint32_t, kBlock, kRowsPerThread, uint32_t>;
  using Scan = cub::BlockScan<int, kBlock>;
  __shared__ Sort::TempStorage sorting;
  __shared__ Scan::TempStorage scanning[2];
  __shared__ int shifts[kDigits];  // from a place among the block's entries to one among all
  const int first = blockIdx.x * kBlockRows, count = min(rows.size() - first, kBlockRows);
  if (count <= 0) return;

  uint32_t keys[kRowsPerThread], values[kRowsPerThread];
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    const int index = threadIdx.x * kRowsPerThread + i;
    const uint2 entry = index < count ? work.input_of(pass)[first + index] : uint2{~0u, 0};
    keys[i] = entry.x, values[i] = entry.y;
  }

  const int first_block = blockIdx.x / kSegmentBlocks * kSegmentBlocks;
  int total = 0, earlier = 0, in_segment, in_block;
#pragma unroll 16
  for (int block = first_block; block < min(first_block + kSegmentBlocks, work.blocks); ++block) {
    const int own = work.counts_of(pass, block)[threadIdx.x];
    total += own, earlier += block < blockIdx.x ? own : 0;
  }
  Scan(scanning[0]).ExclusiveSum(total, in_segment);
  Scan(scanning[1]).ExclusiveSum(work.counts_of(pass, blockIdx.x)[threadIdx.x], in_block);
  shifts[threadIdx.x] = first_block * kBlockRows + in_segment + earlier - in_block;

  Sort(sorting).SortBlockedToStriped(keys, values, pass * kDigitBits, (pass + 1) * kDigitBits);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    const int index = i * kBlock + threadIdx.x, digit = (keys[i] >> pass * kDigitBits) % kDigits;
    work.put(pass + 1, index < count, index + shifts[digit], {keys[i], values[i]});
  }
}

__global__ void fill_tiles(Links links, Work work, Tiles tiles) {
  __shared__ uint32_t tile_mask;
  if (threadIdx.x == 0) tile_mask = 0;
  __syncthreads();
  const int place = thread_index();
  const int row = place < links.rows.size() ? int(work.input_of(work.passes)[place].y) : -1;
  const uint32_t mask = row < 0 ? 0 : work.masks[row];
  atomicOr(&tile_mask, mask);
  const_cast<int32_t*>(tiles.rows)[place] = row;
  __syncthreads();
  if (threadIdx.x == 0) work.tile_masks[blockIdx.x] = tile_mask;
  int32_t sources[kMaxSortedOffsets];
#pragma unroll
  for (int k = 0; k < kMaxSortedOffsets; ++k) {
    sources[k] = mask >> k & 1 ? links.table[int64_t(k) * links.rows.capacity + row] : -1;
  }
#pragma unroll
  for (int k = 0; k < kMaxSortedOffsets; ++k) {
    if (tile_mask >> k & 1)
      const_cast<int32_t*>(tiles.sources)[k * tiles.pitch + place] = sources[k];
  }
}

// A counting sort of `count` tiles from `first`, into `sorted`. Ties fall in any order,
// which no result depends on.
__device__ void sort_by_cost(Work work, int first, int count, TileEntry* sorted) {
  constexpr int kEach = kSegmentTiles / kBlock;
  __shared__ int with_cost[kMaxSortedOffsets + 1];
  if (threadIdx.x <= kMaxSortedOffsets) with_cost[threadIdx.x] = 0;
  __syncthreads();
  uint32_t masks[kEach];
  int places[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (const int tile = i * kBlock + threadIdx.x; tile < count)
      masks[i] = work.tile_masks[first + tile];
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (i * kBlock + threadIdx.x < count) places[i] = atomicAdd(with_cost + __popc(masks[i]), 1);
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (const int tile = i * kBlock + threadIdx.x; tile < count) {
      const int offsets = __popc(masks[i]);
      for (int more = offsets + 1; more <= kMaxSortedOffsets; ++more) places[i] += with_cost[more];
      sorted[places[i]] = {first + tile, masks[i]};
    }
  }
}

// Of the tile at `place` in a schedule that other blocks have written.
__device__ TileEntry scheduled(const Tiles& tiles, int place) {
  const uint2 entry = __ldcg(reinterpret_cast<const uint2*>(tiles.schedule + place));
  return {int32_t(entry.x), entry.y};
}

__device__ int cost_of(TileEntry entry) { return __popc(entry.mask) + 1; }

// A thread for each share. In simulated time, each takes the next tile whenever it is free.
struct Share {
  int now = 0, busy_until, tiles = 0;

  // Notes the share of each of `count` tiles, and its place there.
  __device__ void take(const uint8_t* costs, int count, ushort2* places) {
    __shared__ int free_in_warp[2][kBlock / 32];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    for (int next = 0, side = 0; next < count; side ^= 1) {
      const unsigned free = __ballot_sync(kAllLanes, busy_until <= now);
      if (lane == 0) free_in_warp[side][warp] = __popc(free);
      __syncthreads();
      int own = next + __popc(free & ((1u << lane) - 1));
#pragma unroll
      for (int other = 0; other < kBlock / 32; ++other) {
        own += other < warp ? free_in_warp[side][other] : 0;
        next += free_in_warp[side][other];
      }
      if (busy_until <= now && own < count) {
        places[own] = {uint16_t(threadIdx.x), uint16_t(tiles++)};
        busy_until = now + costs[own];
      }
      now += next <= count;
    }
  }
};

// Tiles are dealt out back and forth, but those of the schedule's last segment go to whichever
// share is least so far, which evens out the rest.
__device__ void make_shares(const Tiles& tiles, int count, int shares) {
  static_assert(kMostShares == kBlock);
  using Scan = cub::BlockScan<int, kBlock>;
  __shared__ Scan::TempStorage scanning;
  __shared__ TileEntry last[kSegmentTiles];
  __shared__ uint8_t costs[kSegmentTiles];
  __shared__ ushort2 places[kSegmentTiles];
  __shared__ int least, starts[kMostShares];
  const int own = threadIdx.x, evened = min(count, kSegmentTiles), dealt = count - evened;
  const auto place_in = [&](int round) {
    return round * shares + (round % 2 ? shares - 1 - own : own);
  };
  const int rounds = own < shares ? dealt / shares + (place_in(dealt / shares) < dealt) : 0;
  if (own == 0) least = INT32_MAX;
  for (int i = own; i < evened; i += kBlock)
    costs[i] = cost_of(last[i] = scheduled(tiles, dealt + i));
  int load = own < shares ? 0 : INT32_MAX;
#pragma unroll 8
  for (int round = 0; round < rounds; ++round) load += cost_of(scheduled(tiles, place_in(round)));
  __syncthreads();
  atomicMin(&least, load);
  __syncthreads();
  Share share{least, load};
  share.take(costs, evened, places);

  int start;
  Scan(scanning).ExclusiveSum(rounds + share.tiles, start);
  auto* share_starts = const_cast<int32_t*>(tiles.share_starts);
  share_starts[own] = start, starts[own] = start + rounds;
  if (own == 0) share_starts[kMostShares] = count;
  __syncthreads();
  auto* listed = const_cast<TileEntry*>(tiles.shares);
  for (int i = own; i < evened; i += kBlock) listed[starts[places[i].x] + places[i].y] = last[i];
  constexpr int kAtOnce = 8;
  for (int first = 0; first < rounds; first += kAtOnce) {
    TileEntry entries[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      entries[i] = scheduled(tiles, place_in(min(first + i, rounds - 1)));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i < rounds) listed[start + first + i] = entries[i];
    }
  }
}

// A block for each segment. The last segment goes first, since it may have too few cheap tiles to
// even out its costly ones. The last block to be done makes the shares.
__global__ void __launch_bounds__(kBlock)
    schedule_tiles(Rows rows, Work work, Tiles tiles, int shares) {
  const int count = ceil_div(rows.size(), kTileRows), first = blockIdx.x * kSegmentTiles;
  const int segments = max(ceil_div(count, kSegmentTiles), 1);
  if (blockIdx.x >= segments) return;
  const int in_last = count - (segments - 1) * kSegmentTiles;
  auto* sorted =
      const_cast<TileEntry*>(tiles.schedule) + (blockIdx.x < segments - 1 ? in_last + first : 0);
  sort_by_cost(work, first, min(count - first, kSegmentTiles), sorted);
  if (!shares) return;
  __threadfence();
  __syncthreads();
  if (segments > 1) {
    if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(work.sorted_segments, 1) == segments - 1))
      return;
    __threadfence();
  }
  make_shares(tiles, count, shares);
}

void sort_rows(Links links, Tiles tiles, Context& context) {
  const Arena::Scope scope(context);
  const Work work(context, links);
  if (context.is_dry) return;
  const Stream stream = context.stream;
  const int capacity = links.rows.capacity;
  fill_bytes(work.frequencies, 0, work.counters() * sizeof(int32_t), stream);
  const Launch rows{ceil_div(capacity, kRowsOfThread * kWideBlock), kWideBlock, stream};
  launch<make_masks>(rows, links, work);
  launch<make_keys>(rows, links, work);
  for (int pass = 0; pass < work.passes; ++pass) {
    launch<sort_pass>({work.blocks, kBlock, stream}, links.rows, work, pass);
  }
  launch<fill_tiles>({ceil_div(capacity, kTileRows), kTileRows, stream}, links, work, tiles);
  launch<schedule_tiles>({std::max(ceil_div(capacity, kSegmentRows), 1), kBlock, stream},
                         links.rows, work, tiles, count_shares(stream));
}

}  // namespace

size_t tiles_bytes(Links links, View view) {
  return view == View::kHalves ? bytes_of<Halves>(links) : bytes_of<Tiles>(links);
}

void sort_tiles(Links links, View view, Bytes buffer, Context& context) {
  if (links.offsets > kMaxSortedOffsets) throw std::invalid_argument("too many offsets to sort");
  if (view == View::kTiles) return sort_rows(links, parts_of<Tiles>(buffer, links), context);
  const Halves halves = parts_of<Halves>(buffer, links);
  for (const int half : {0, 1}) sort_rows(halves.links[half], halves.tiles[half], context);
}

}  // namespace sparseconv
