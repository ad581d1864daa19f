// An epilogue that also takes a batch norm's sums over a warp's two slabs, in half types.
#pragma once

#include "cuda/epilogue.cuh"

namespace sparseconv {

// Each lane has sums for eight channels. Lane 4 * i + j gets the warp's total for the ith of lane
// j.
__device__ inline float2 add_across_rows(float2 (&sums)[8]) {
#pragma unroll
  for (int count = 4; count > 0; count /= 2) {
    const bool upper = threadIdx.x & 4 * count;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const float2 kept = upper ? sums[i + count] : sums[i];
      const float2 given = upper ? sums[i] : sums[i + count];
      sums[i] = {kept.x + __shfl_xor_sync(kAllLanes, given.x, 4 * count),
                 kept.y + __shfl_xor_sync(kAllLanes, given.y, 4 * count)};
    }
  }
  return sums[0];
}

// For `Width` of a warp's channels, which it loads at once. A thread has eight channels of four
// rows in each group of 32.
template <class T, int Width>
class SummingEpilogue {
 public:
  __device__ SummingEpilogue(const ImplicitGemm& p, const Slab (&slabs)[2], int channel)
      : p_(p), slabs_(slabs), channel_(channel) {}

  // Otherwise the epilogue would wait for memory for longer than a job's products take.
  __device__ void prefetch() const {
    const int group = threadIdx.x % 4;
    for (const void* matrix : {p_.residual, p_.norm_feats, p_.norm_out}) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (matrix && group < kGroups && is_inside(i, group))
          asm volatile(
              "prefetch.global.L2 [%0];" ::"l"(static_cast<const T*>(matrix) + at(i, group)));
      }
    }
  }

  // The operands are as in `Slab::finish`.
  __device__ void store(int part, const float* scales, const float* shifts, const float* upper,
                        const float* lower) const {
    Bits values[kGroups][kRows];
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      slabs_[slab].template finish<T, Width>(
          p_, channel_, scales, shifts, slab ? lower : upper,
          [&](int half, int group, Bits bits) { values[group][2 * slab + half] = bits; });
    }
    p_.norm_feats ? store_gradients(part, values) : store_features(part, values);
  }

 private:
  using Bits = Vector<uint32_t, 4>;
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  static constexpr int kGroups = Width / 32, kRows = 4;
  static_assert(sizeof(T) == 2);

  __device__ int row(int i) const { return slabs_[i / 2].rows[i % 2]; }
  __device__ int first(int group) const { return channel_ + 32 * group + threadIdx.x % 4 * 8; }
  __device__ int64_t at(int i, int group) const {
    return int64_t(row(i)) * p_.out.cols + first(group);
  }
  __device__ bool is_inside(int i, int group) const {
    return row(i) >= 0 && first(group) < p_.out.cols;
  }

  __device__ static float value(const Bits& bits, int i) {
    const float2 pair = unpack_pair<T>(bits.at + i / 2);
    return i % 2 ? pair.y : pair.x;
  }

  __device__ void write(int part, int group, float2 total) const {
    if (first(group) >= p_.out.cols) return;
    const int channel = first(group) + threadIdx.x % 32 / 4;
    p_.partials.at(channel, part) = total;
    if (part == 0 && channel % Partials::kChannels == 0)
      p_.partials.done[channel / Partials::kChannels] = 0;
  }

  // The sum of the values, and that of their squares about their mean. Both are taken about the
  // first row, so a large mean does not swamp the variance.
  __device__ void store_features(int part, const Bits (&values)[kGroups][kRows]) const {
    int rows = 0;
#pragma unroll
    for (int i = 0; i < kRows; ++i) rows += __popc(__ballot_sync(kAllLanes, row(i) >= 0)) / 4;
    if (channel_ == 0 && threadIdx.x % 32 == 0) p_.partials.rows[part] = rows;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      Bits origin;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        origin.at[i] = __shfl_sync(kAllLanes, rows ? values[group][0].at[i] : 0, threadIdx.x % 4);
      float2 sums[8] = {};
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (!is_inside(i, group)) continue;
        values[group][i].store(static_cast<T*>(p_.out.data) + at(i, group), 0);
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          const float distance = value(values[group][i], j) - value(origin, j);
          sums[j].x += distance, sums[j].y = fmaf(distance, distance, sums[j].y);
        }
      }
      float own = 0;
#pragma unroll
      for (int j = 0; j < 8; ++j) own = j == threadIdx.x % 32 / 4 ? value(origin, j) : own;
      const float2 total = add_across_rows(sums);
      write(part, group,
            {fmaf(rows, own, total.x), fmaf(-total.x, __fdividef(total.x, max(rows, 1)), total.y)});
    }
  }

  // The gradient before the norm's ReLU, its sum times the norm's features, and its sum.
  __device__ void store_gradients(int part, const Bits (&values)[kGroups][kRows]) const {
    Bits feats[kGroups][kRows] = {}, outs[kGroups][kRows] = {};
#pragma unroll
    for (int n = 0; n < kGroups * kRows; ++n) {
      const int group = n / kRows, i = n % kRows;
      if (!is_inside(i, group)) continue;
      feats[group][i] = Bits::load(static_cast<const T*>(p_.norm_feats) + at(i, group), 0);
      if (p_.norm_out)
        outs[group][i] = Bits::load(static_cast<const T*>(p_.norm_out) + at(i, group), 0);
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (p_.norm_affine && first(group) < p_.out.cols) normalise(group, feats[group], outs[group]);
      const uint32_t has_relu = p_.norm_affine || p_.norm_out ? ~0u : 0;
      float2 sums[8] = {};
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (!is_inside(i, group)) continue;
        Bits grads = values[group][i];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          Pair out;
          memcpy(&out, outs[group][i].at + j, sizeof(out));
          grads.at[j] &= ~(__hle2_mask(out, Pair{}) & has_relu);
        }
        grads.store(static_cast<T*>(p_.out.data) + at(i, group), 0);
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          sums[j].x = fmaf(value(grads, j), value(feats[group][i], j), sums[j].x);
          sums[j].y += value(grads, j);
        }
      }
      write(part, group, add_across_rows(sums));
    }
  }

  __device__ void normalise(int group, const Bits (&feats)[kRows], Bits (&outs)[kRows]) const {
    const auto scale = Vector<float, 8>::load(p_.norm_affine, first(group));
    const auto shift = Vector<float, 8>::load(p_.norm_affine, p_.out.cols + first(group));
#pragma unroll
    for (int n = 0; n < 4 * kRows; ++n) {
      const int i = n / 4, j = n % 4 * 2;
      pack_pair<T>(fmaf(value(feats[i], j), scale.at[j], shift.at[j]),
                   fmaf(value(feats[i], j + 1), scale.at[j + 1], shift.at[j + 1]),
                   outs[i].at + j / 2);
    }
  }

  const ImplicitGemm& p_;
  const Slab (&slabs_)[2];
  int channel_;
};

}  // namespace sparseconv
