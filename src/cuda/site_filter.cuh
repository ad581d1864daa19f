// A one-hash Bloom filter that lies behind a hash table, in the same buffer.
//
// Most neighbours are absent, and a warp searches the table for as long as its slowest lane. Here
// an absent one costs a bit test. The hash is linear, so a neighbour's is the site's plus the
// offset's, and steps along the first axis stay in one word.
#pragma once

#include <algorithm>

#include "common/hash_table.h"

namespace sparseconv {

class SiteFilter {
 public:
  struct Hash {
    uint32_t along, across;
    __device__ Hash operator+(Hash other) const {
      return {along + other.along, across + other.across};
    }
  };

  // The filter takes a seventh of the buffer: 32 bits or more for each site.
  static size_t buffer_bytes(int rows) { return HashTable::bytes(rows) / 6 * 7; }
  static HashTable table_in(Bytes buffer) { return HashTable({buffer.data, buffer.size / 7 * 6}); }

  explicit SiteFilter(Bytes buffer)
      : words_(reinterpret_cast<uint32_t*>(buffer.data + buffer.size / 7 * 6)),
        mask_(uint32_t(std::min<int64_t>(buffer.size / 7 * 8, int64_t(1) << 32) - 1)),
        shift_(31 - host::highest_bit(mask_)) {}

  // Of a site's or an offset's coordinates, the first of which is `axes[0]`.
  template <int Width, class T>
  __device__ static Hash hash(int32_t batch, const T* axes) {
    constexpr uint32_t kGoldenRatio = 0x9E3779B9;
    uint32_t across = batch * kGoldenRatio;
#pragma unroll
    for (int i = 1; i < Width - 1; ++i) across = (across + uint32_t(axes[i])) * kGoldenRatio;
    return {uint32_t(axes[0]), across};
  }

  // A bit is cleared to set it, since an empty buffer is all ones.
  __device__ void add(Hash hash) const {
    atomicAnd(words_ + bit(hash) / 32, ~(1u << bit(hash) % 32));
  }

  // A bit for each of the first `count` steps from `origin` that may lead to a site. Every lane
  // reads another cache line, so a word is not loaded twice in a row.
  template <int Most>
  __device__ uint32_t may_hold(Hash origin, const Hash (&steps)[Most], int count) const {
    uint32_t bits[Most] = {}, words[Most], found = 0;
    const auto is_new = [&](int i) { return i == 0 || bits[i] / 32 != bits[i - 1] / 32; };
#pragma unroll
    for (int i = 0; i < Most; ++i) {
      bits[i] = bit(origin + steps[i]);
      words[i] = i < count && is_new(i) ? __ldg(words_ + bits[i] / 32) : 0;
    }
#pragma unroll
    for (int i = 0; i < Most; ++i) {
      if (!is_new(i)) words[i] = words[i - 1];
      found |= (~words[i] >> bits[i] % 32 & 1) << i;
    }
    return found & ((1u << count) - 1);
  }

 private:
  __device__ uint32_t bit(Hash hash) const {
    return ((hash.across >> shift_) + hash.along) & mask_;
  }

  uint32_t* words_;
  uint32_t mask_;
  int shift_;
};

}  // namespace sparseconv
