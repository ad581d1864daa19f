// Output rows in tiles, ordered so that a tile's rows have much the same neighbours.
#pragma once

#include "cuda/runtime.cuh"

namespace sparseconv {

constexpr int kTileRows = 128, kMostShares = 256;

struct alignas(8) TileEntry {
  int32_t tile;
  uint32_t mask;  // the offsets at which some row of the tile has a neighbour
};

struct Tiles {
  int64_t pitch;
  const int32_t* sources;         // [offsets, pitch], in tile order; valid where the mask says
  const int32_t* rows = nullptr;  // [pitch]: the output row at each place
  const TileEntry* schedule = nullptr;  // the costliest tiles of each segment first
  // From Hopper on, the same in shares of equal cost, one for each multiprocessor.
  const TileEntry* shares = nullptr;
  const int32_t* share_starts = nullptr;  // [kMostShares + 1]

  Tiles(Arena& arena, Links links)
      : pitch(int64_t(ceil_div(links.rows.capacity, kTileRows)) * kTileRows),
        sources(arena.take<int32_t>(links.offsets * pitch)),
        rows(arena.take<int32_t>(pitch)),
        schedule(arena.take<TileEntry>(pitch / kTileRows)),
        shares(arena.take<TileEntry>(pitch / kTileRows)),
        share_starts(arena.take<int32_t>(kMostShares + 1)) {}

  // The rows as they come, with every offset.
  explicit Tiles(Links links) : pitch(links.rows.capacity), sources(links.table) {}

  // Whether every offset's sources begin on a 16-byte boundary.
  __device__ bool is_aligned() const {
    return (pitch | reinterpret_cast<uintptr_t>(sources) / 4) % 4 == 0;
  }
};

// Rows agree far better on half of their offsets than on all, so each half has its own order.
struct Halves {
  Links links[2];
  Tiles tiles[2];

  Halves(Arena& arena, Links whole)
      : links{some_offsets(whole, 0, whole.offsets / 2),
              some_offsets(whole, whole.offsets / 2, whole.offsets - whole.offsets / 2)},
        tiles{{arena, links[0]}, {arena, links[1]}} {}
};

inline int count_shares(Stream stream) {
  const DeviceInfo device = device_info(stream);
  return device.target >= 90 && device.multiprocessors <= kMostShares ? device.multiprocessors : 0;
}

}  // namespace sparseconv
