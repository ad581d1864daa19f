// An open-addressing table from sites to rows, for many threads at once on either device.
//
// A site whose coordinates are small packs into 63 bits, and is its own key. Any other site gets
// a wide key: the top bit, 31 bits of its hash, and a row at which its coordinates can be read and
// compared. The choice is made site by site, so nothing has to be measured first.
#pragma once

#include <vector>

#include "common/intrinsics.h"
#include "common/types.h"

namespace sparseconv {

template <int Width>
struct Site {
  static constexpr int kBatchBits = 12;
  static constexpr int kAxisBits = Width == 2 ? 31 : (63 - kBatchBits) / (Width - 1);

  int32_t at[Width];

  SC_HOST_DEVICE static Site load(const int32_t* coords, int64_t row) {
    Site site;
    for (int i = 0; i < Width; ++i) site.at[i] = coords[row * Width + i];
    return site;
  }

  SC_HOST_DEVICE void store(int32_t* coords, int64_t row) const {
    for (int i = 0; i < Width; ++i) coords[row * Width + i] = at[i];
  }

  SC_HOST_DEVICE bool operator==(const Site& other) const {
    bool same = true;
    for (int i = 0; i < Width; ++i) same &= at[i] == other.at[i];
    return same;
  }

  // Adds `offset`, after multiplying by any `scale`. False if the site leaves the int32 range,
  // where it must not wrap onto another.
  SC_HOST_DEVICE bool move(const int64_t* offset, const int32_t* scale = nullptr) {
    bool fits = true;
    for (int i = 1; i < Width; ++i) {
      const int64_t moved = int64_t(at[i]) * (scale ? scale[i - 1] : 1) + offset[i - 1];
      at[i] = int32_t(moved);
      fits &= at[i] == moved;
    }
    return fits;
  }

  // Moves to the start of the site's cell. False if that is below the int32 range.
  SC_HOST_DEVICE bool snap(const int32_t* stride) {
    int64_t offset[Width - 1];
    for (int i = 1; i < Width; ++i) {
      const int32_t step = stride[i - 1];
      const int32_t rest = step & (step - 1) ? at[i] % step : at[i] & (step - 1);
      offset[i - 1] = -(rest < 0 ? rest + step : rest);
    }
    return move(offset);
  }

  SC_HOST_DEVICE bool pack(uint64_t& key) const {
    uint32_t excess = uint32_t(at[0]) >> kBatchBits;
    key = uint32_t(at[0]);
    for (int i = Width - 1; i > 0; --i) {
      const uint32_t field = uint32_t(at[i]) + (1u << (kAxisBits - 1));
      excess |= field >> kAxisBits;
      key = key << kAxisBits | field;
    }
    return excess == 0;
  }
};

// Reads a row's site, for the comparisons that wide keys need.
template <int Width>
struct SiteReader {
  const int32_t* coords;
  SC_HOST_DEVICE Site<Width> operator()(int row) const { return Site<Width>::load(coords, row); }
};

struct Stride {
  int32_t step[kMaxWidth - 1];

  // An axis that has no step gets one.
  static Stride of(const std::vector<int32_t>& steps) {
    Stride stride;
    for (size_t i = 0; i < kMaxWidth - 1; ++i) stride.step[i] = i < steps.size() ? steps[i] : 1;
    return stride;
  }
};

SC_HOST_DEVICE uint64_t mix_bits(uint64_t bits) {
  constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  bits *= kGoldenRatio;
  return (bits ^ bits >> 32) * kGoldenRatio;
}

// The same, for a table that holds the rows' cells.
template <int Width>
struct CellReader {
  const int32_t* coords;
  Stride stride;
  SC_HOST_DEVICE Site<Width> operator()(int row) const {
    Site<Width> site = Site<Width>::load(coords, row);
    site.snap(stride.step);
    return site;
  }
};

// A table is empty when all its bytes are 0xFF. It is never more than half full.
class HashTable {
 public:
  struct Place {
    uint32_t slot;
    bool is_new;
  };

  static size_t bytes(int rows) {
    size_t slots = 16;
    while (slots < 2 * size_t(rows)) slots *= 2;
    return slots * kSlotBytes;
  }

  explicit HashTable(Bytes memory)
      : keys_(reinterpret_cast<uint64_t*>(memory.data)),
        rows_(reinterpret_cast<uint32_t*>(keys_ + memory.size / kSlotBytes)),
        mask_(uint32_t(memory.size / kSlotBytes - 1)) {}

  // A slot keeps the least row that was inserted with its site, whatever the threads' order.
  template <int Width, class Reader>
  SC_HOST_DEVICE Place insert(const Site<Width>& site, int row, const Reader& read) const {
    const Probe probe = start(site);
    const uint64_t key = probe.key & kWide ? probe.key | uint32_t(row) : probe.key;
    for (uint32_t slot = probe.slot;; slot = (slot + 1) & mask_) {
      const uint64_t held = claim(keys_ + slot, key);
      if (held == kEmpty || matches(held, probe.key, site, read)) {
        lower(rows_ + slot, row);
        return {slot, held == kEmpty};
      }
    }
  }

  // The site's row, or -1. All insertions must have finished.
  template <int Width, class Reader>
  SC_HOST_DEVICE int find(const Site<Width>& site, const Reader& read) const {
    const Probe probe = start(site);
    for (uint32_t slot = probe.slot;; slot = (slot + 1) & mask_) {
      const uint64_t held = keys_[slot];
      if (held == kEmpty) return -1;
      if (matches(held, probe.key, site, read)) return row(slot);
    }
  }

  SC_HOST_DEVICE int row(uint32_t slot) const { return int(rows_[slot]); }

  // On the CPU, starts to load the slot at which a search for the site will begin. Unless it is
  // inlined, GCC takes a call to this for one with no effect, and drops it.
  template <int Width>
  SC_INLINE void prefetch(const Site<Width>& site) const {
    const uint32_t slot = start(site).slot;
    host::prefetch(keys_ + slot);
    host::prefetch(rows_ + slot);
  }

 private:
  static constexpr size_t kSlotBytes = sizeof(uint64_t) + sizeof(uint32_t);
  static constexpr uint64_t kEmpty = ~uint64_t(0);
  static constexpr uint64_t kWide = uint64_t(1) << 63;

  struct Probe {
    uint64_t key;
    uint32_t slot;
  };

  template <int Width>
  SC_HOST_DEVICE Probe start(const Site<Width>& site) const {
    uint64_t key;
    if (site.pack(key)) return {key, uint32_t(mix_bits(key) >> 32) & mask_};
    uint64_t hash = 0;
    for (int i = 0; i < Width; ++i) hash = mix_bits(hash + uint32_t(site.at[i]));
    return {kWide | hash >> 32 << 32, uint32_t(mix_bits(hash) >> 32) & mask_};
  }

  template <int Width, class Reader>
  SC_HOST_DEVICE static bool matches(uint64_t held, uint64_t key, const Site<Width>& site,
                                     const Reader& read) {
    if (!(key & kWide)) return held == key;
    return held >> 32 == key >> 32 && read(int(uint32_t(held))) == site;
  }

  // Writes `key` if the slot is empty. Returns what it held.
  SC_HOST_DEVICE static uint64_t claim(uint64_t* slot, uint64_t key) {
#ifdef __CUDA_ARCH__
    return atomicCAS(reinterpret_cast<unsigned long long*>(slot), kEmpty, key);
#else
    return host::compare_and_swap(slot, kEmpty, key);
#endif
  }

  SC_HOST_DEVICE static void lower(uint32_t* slot, uint32_t row) {
#ifdef __CUDA_ARCH__
    atomicMin(slot, row);
#else
    host::atomic_min(slot, row);
#endif
  }

  uint64_t* keys_;
  uint32_t* rows_;
  uint32_t mask_;
};

}  // namespace sparseconv
