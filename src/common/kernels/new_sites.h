// Grids whose sites are not cells of another's.
//
// Each pair of a site and an offset that lands on the lattice is a candidate, numbered site by
// site. A hash table keeps the first candidate of each new site, and a bit for each candidate says
// whether it is such a first. Counting the bits before it gives its row, whatever the threads'
// order.
#pragma once

#include "common/hash_table.h"
#include "common/kernels/vectors.h"
#include "common/ops.h"

namespace sparseconv {
namespace {

#ifdef __CUDACC__
using Entry = unsigned long long;
SC_DEVICE int count_bits(uint32_t bits) { return __popc(bits); }
SC_DEVICE int lowest_bit(uint32_t bits) { return __ffs(bits) - 1; }
SC_DEVICE void flip_bits(uint32_t* word, uint32_t bits) { atomicXor(word, bits); }
SC_DEVICE Entry claim(Entry* slot, Entry entry) { return atomicCAS(slot, Entry(0), entry); }
SC_DEVICE Entry lower(Entry* slot, Entry entry) { return atomicMin(slot, entry); }
#else
using Entry = uint64_t;
using host::count_bits;
using host::lowest_bit;
inline void flip_bits(uint32_t* word, uint32_t bits) { host::atomic_xor(word, bits); }

// Writes `entry` if the slot is empty. Returns what it held, as `lower` does.
inline Entry claim(Entry* slot, Entry entry) {
  const Entry held = host::atomic_load(slot);
  return held ? held : host::compare_and_swap(slot, Entry(0), entry);
}

inline Entry lower(Entry* slot, Entry entry) { return host::atomic_min(slot, entry); }
#endif

// An entry holds, from the top: a set bit, part of its site's hash, its candidate and its offset.
constexpr int kOffsetBits = 15, kCandidateBits = 30, kHashShift = kOffsetBits + kCandidateBits;
// The bits are counted by words, the words by groups, those by groups again, and so on.
constexpr int kGroupBits = 6, kGroup = 1 << kGroupBits, kMostLevels = 5;

struct ReachWork {
  uint32_t slots;
  int words, levels = 0;
  Entry* table;
  uint32_t* firsts;
  int32_t* overflow;
  size_t cleared_bytes, bytes;
  int32_t* starts[kMostLevels + 1] = {};  // of each item of a level, within its group

  ReachWork(void* memory, int rows, int most) {
    Arena arena(memory);
    const int64_t candidates = int64_t(rows) * most;
    if (candidates >> kCandidateBits)
      throw std::length_error("an expanding layer reaches too many sites");
    slots = uint32_t(candidates + candidates / 2 + 1), words = int(candidates / 32 + 1);
    table = arena.take<Entry>(slots), firsts = arena.take<uint32_t>(words);
    overflow = arena.take<int32_t>(1), cleared_bytes = arena.used();
    int size = words;
    do {
      starts[levels++] = arena.take<int32_t>(size);
    } while ((size = ceil_div(size, kGroup)) > 1);
    starts[levels] = arena.take<int32_t>(1), bytes = arena.used();
  }
};

template <int Width>
class Candidates {
 public:
  Candidates(Sites sites, const Reach& rule)
      : coords_(sites.coords),
        offsets_(rule.offsets),
        stored_bounds_(rule.stored_bounds),
        most_(rule.most),
        divides_(rule.divides),
        is_bounded_(rule.stored_bounds || !rule.bounds.empty()) {
    if (offsets_.rows > 1 << kOffsetBits) throw std::length_error("a kernel has too many offsets");
    for (int i = 0; i < Width - 1; ++i) {
      scale_[i] = rule.scale.empty() ? 1 : rule.scale.at(i);
      bounds_[i] = rule.bounds.empty() ? 0 : rule.bounds.at(i);
      lattice_[i] = rule.lattice.at(i), shift_[i] = host::lowest_bit(lattice_[i]);
      is_binary_ &= lattice_[i] == 1 << shift_[i];
    }
  }

  // Calls visit(candidate, offset, site, whether it fits in int32) for those inside the bounds.
  template <class Visit>
  SC_DEVICE void each(int64_t row, const Visit& visit) const {
    const Site<Width> origin = Site<Width>::load(coords_, row);
    int candidate = int(row) * most_;
    for (int first = 0; first < offsets_.rows; first += 32) {
      const int count = offsets_.rows - first < 32 ? int(offsets_.rows) - first : 32;
      uint32_t landed = 0;
      for (int i = 0; i < count; ++i) landed |= uint32_t(lands(origin, first + i)) << i;
      for (; landed; landed &= landed - 1, ++candidate) {
        const int k = first + lowest_bit(landed);
        Site<Width> site = origin;
        bool inside = true, fits = true;
        for (int i = 0; i < Width - 1; ++i) {
          const int64_t at = reached(origin, k, i);
          site.at[i + 1] = int32_t(at);
          fits &= site.at[i + 1] == at;
          inside &= 0 <= at && at < (stored_bounds_ ? stored_bounds_[i] : bounds_[i]);
        }
        if (inside || !is_bounded_) visit(candidate, k, site, fits);
      }
    }
  }

  SC_DEVICE bool gives(int candidate, int k, const Site<Width>& site) const {
    const Site<Width> origin = Site<Width>::load(coords_, candidate / most_);
    bool same = origin.at[0] == site.at[0];
    for (int i = 0; i < Width - 1; ++i) same &= reached(origin, k, i) == site.at[i + 1];
    return same;
  }

 private:
  SC_DEVICE int64_t moved(const Site<Width>& origin, int k, int axis) const {
    return int64_t(origin.at[axis + 1]) * scale_[axis] + offsets_.data[k * (Width - 1) + axis];
  }

  SC_DEVICE bool lands(const Site<Width>& origin, int k) const {
    uint32_t rest = 0;
    for (int i = 0; i < Width - 1; ++i) {
      const int64_t at = moved(origin, k, i);
      rest |= is_binary_ ? uint32_t(at) & (lattice_[i] - 1) : uint32_t(at % lattice_[i]);
    }
    return !rest;
  }

  SC_DEVICE int64_t reached(const Site<Width>& origin, int k, int axis) const {
    const int64_t at = moved(origin, k, axis);
    return !divides_ ? at : is_binary_ ? at >> shift_[axis] : at / lattice_[axis];
  }

  const int32_t* coords_;
  Array<const int64_t> offsets_;
  const int64_t* stored_bounds_;
  int64_t bounds_[Width - 1];
  int32_t scale_[Width - 1], lattice_[Width - 1], shift_[Width - 1];
  int most_;
  bool divides_, is_bounded_, is_binary_ = true;
};

// A candidate's bit flips when it takes a slot, and again if an earlier one takes that from it.
template <int Width>
struct MarkFirsts {
  Candidates<Width> candidates;
  ReachWork work;

  SC_DEVICE static int candidate_of(Entry entry) {
    return int(entry >> kOffsetBits) & ((1 << kCandidateBits) - 1);
  }

  SC_DEVICE void flip(Entry entry) const {
    const int candidate = candidate_of(entry);
    flip_bits(work.firsts + candidate / 32, 1u << candidate % 32);
  }

  SC_DEVICE void insert(int candidate, int k, const Site<Width>& site) const {
    uint64_t hash = 0;
    for (int i = 0; i < Width; ++i) hash = mix_bits(hash + uint32_t(site.at[i]));
    const Entry entry = Entry(1) << 63 | Entry(hash >> 14) << kHashShift |
                        Entry(candidate) << kOffsetBits | Entry(k);
    uint32_t slot = uint32_t((hash >> 32) * work.slots >> 32);
    for (;; slot = slot + 1 < work.slots ? slot + 1 : 0) {
      Entry held = claim(work.table + slot, entry);
      if (!held) return flip(entry);
      if (held >> kHashShift != entry >> kHashShift) continue;
      if (!candidates.gives(candidate_of(held), int(held) & ((1 << kOffsetBits) - 1), site))
        continue;
      if (held > entry && (held = lower(work.table + slot, entry)) > entry) flip(entry), flip(held);
      return;
    }
  }

  SC_DEVICE void operator()(int64_t row, int) const {
    candidates.each(row, [&](int candidate, int k, const Site<Width>& site, bool fits) {
      if (!fits) return void(*work.overflow = 1);
      insert(candidate, k, site);
    });
  }
};

// Turns the counts of one level into starts, and gives the next level its counts.
struct SumGroups {
  const uint32_t* firsts;  // for the lowest level, whose counts are those of these bits
  int32_t *starts, *totals;
  int size, capacity;
  const int32_t* overflow;
  CellStatus* status;  // for the highest level, which is one group

  SC_DEVICE void operator()(int64_t group, int) const {
    const int begin = int(group) * kGroup;
    int32_t counts[kGroup], total = 0;
    for (int i = 0; i < kGroup; ++i) {
      const int at = begin + i;
      counts[i] = at >= size ? 0 : firsts ? count_bits(firsts[at]) : starts[at];
    }
    for (int i = 0; i < kGroup; ++i) {
      if (begin + i < size) starts[begin + i] = total;
      total += counts[i];
    }
    totals[group] = total;
    if (status) *status = {total < capacity ? total : capacity, total, *overflow};
  }
};

template <int Width>
struct WriteFirsts {
  Candidates<Width> candidates;
  ReachWork work;
  Array<int32_t> coords;

  SC_DEVICE void operator()(int64_t row, int) const {
    candidates.each(row, [&](int candidate, int, const Site<Width>& site, bool) {
      const uint32_t word = work.firsts[candidate / 32], bit = 1u << candidate % 32;
      if (!(word & bit)) return;
      int place = count_bits(word & (bit - 1));
      for (int level = 0; level < kMostLevels; ++level) {
        if (level < work.levels) place += work.starts[level][candidate / 32 >> kGroupBits * level];
      }
      if (place < coords.rows) site.store(coords.data, place);
    });
  }
};

struct ResizeShape {
  const int64_t* root;
  Array<const int64_t> steps;
  int64_t* shape;

  SC_DEVICE void operator()(int64_t, int axis) const {
    int64_t size = root[axis];
    for (int64_t row = 0; row < steps.rows; row += 3) {
      const int64_t* step = steps.data + row * steps.cols + axis;
      size = (size * step[0] + step[steps.cols]) / step[2 * steps.cols];
      size = size < 0 ? 0 : size < kLargestShape ? size : kLargestShape;
    }
    shape[axis] = size;
  }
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

size_t reach_workspace_bytes(int rows, int most) { return ReachWork(kNowhere, rows, most).bytes; }

void count_reached(Sites sites, const Reach& rule, int capacity, Ptr<CellStatus> status,
                   Bytes workspace, Stream stream) {
  const Context context(stream, {}, nullptr);
  const ReachWork work(workspace.data, sites.rows.capacity, rule.most);
  clear_bytes(work.table, work.cleared_bytes, context);
  with_width(sites.width, [&](auto width) {
    for_elements(sites.rows, 1, context, MarkFirsts<width()>{{sites, rule}, work});
  });
  for (int level = 0, size = work.words; level < work.levels; ++level) {
    const int groups = ceil_div(size, kGroup);
    for_elements(
        {nullptr, groups}, 1, context,
        SumGroups{level ? nullptr : work.firsts, work.starts[level], work.starts[level + 1], size,
                  capacity, work.overflow, groups == 1 ? status.data : nullptr});
    size = groups;
  }
}

void write_reached(Sites sites, const Reach& rule, Array<int32_t> coords, Bytes workspace,
                   Stream stream) {
  const ReachWork work(workspace.data, sites.rows.capacity, rule.most);
  with_width(sites.width, [&](auto width) {
    for_elements(sites.rows, 1, Context(stream, {}, nullptr),
                 WriteFirsts<width()>{{sites, rule}, work, coords});
  });
}

void resize_shape(const int64_t* root, Array<const int64_t> steps, int64_t* shape,
                  const Context& context) {
  for_elements({nullptr, 1}, int(steps.cols), context, ResizeShape{root, steps, shape});
}

void origins(Array<int32_t> coords, Ptr<CellStatus> status, Context& context) {
  for_elements({nullptr, int(coords.rows) + 1}, int(coords.cols), context,
               WriteOrigins{coords, status});
}

}  // namespace sparseconv
