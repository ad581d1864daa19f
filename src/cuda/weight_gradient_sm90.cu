// A slice's part of the weight gradient on wgmma. Both operands are gathered rows, which wgmma
// reads transposed.
//
// The slices of an offset take its steps in turn. All blocks then sweep the rows together, and
// share them in the L2 cache.
#include "common/batch_norm.h"
#include "cuda/async_copy.cuh"
#include "cuda/fragments.cuh"
#include "cuda/ring_sm90.cuh"
#include "cuda/slices.cuh"

namespace sparseconv {
namespace {

constexpr int kPanel = 64;

// Row numbers come through shared memory, further ahead than the ring is long. For each step a
// warp has 16 inputs and then 16 outputs.
constexpr int kAhead = 7;
using Sources = int32_t[kAhead + 1][32];

// 64 channels of a step's rows, in the 128-byte swizzle.
using Panel = std::byte[Pairs::kStep * kRowBytes];

template <int Groups, int Width, int Stages, int Blocks>
struct Shape {
  static constexpr int kGroups = Groups, kWidth = Width, kBlocks = Blocks;
  static constexpr int kThreads = (1 + Groups) * kWarpgroup;
  // With an even share of the registers, so many sums would leave no room for fragments.
  static constexpr bool kTradesRegisters = Width == 256;

  struct Stage {
    Panel feats[Groups], grad[Width / kPanel];
  };
  using Pipeline = Ring<Stage, Stages>;

  struct Shared {
    Pipeline ring;
    alignas(16) Sources sources[4];
  };
};

// Which of a step's pairs a row of its panels holds.
__device__ constexpr int pair_at(int row) { return row / 32 * 32 + row % 8 * 4 + row / 8 % 4; }

// A thread's chunk in each of `Count` panels, of the matrices `first` and `more` side by side.
// Channels past the last are left as they are: they reach only sums that are not stored.
template <int Count>
class Columns {
 public:
  __device__ Columns(Matrix first, Matrix more, int first_channel) {
#pragma unroll
    for (int panel = 0; panel < Count; ++panel) {
      const int channel = first_channel + panel * kPanel + threadIdx.x % 8 * 8;
      const bool is_first = channel < first.cols;
      starts_[panel] = static_cast<const std::byte*>(is_first ? first.data : more.data) +
                       2 * (is_first ? channel : channel - first.cols);
      pitches_[panel] = 2 * (is_first                           ? first.cols
                             : channel < first.cols + more.cols ? more.cols
                                                                : 0);
    }
  }

  // Of four pairs, whose rows share a swizzle. `pair_at` undoes their order.
  __device__ void copy(int4 rows, Panel (&panels)[Count]) const {
    const int row = threadIdx.x / 64 * 32 + threadIdx.x / 8 % 8;
    const uint32_t target = swizzled(panels, row, threadIdx.x % 8);
    const int sources[] = {rows.x, rows.y, rows.z, rows.w};
#pragma unroll
    for (int panel = 0; panel < Count; ++panel) {
      if (!pitches_[panel]) break;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        copy_chunk(target + panel * sizeof(Panel) + 8 * i * kRowBytes, starts_[panel], sources[i],
                   pitches_[panel]);
      }
    }
  }

 private:
  const std::byte* starts_[Count];
  int pitches_[Count];
};

template <class S>
__device__ void gather(const GradientProblem& p, Slice slice, int2 corner,
                       typename S::Shared& shared) {
  auto& ring = shared.ring;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int steps = ceil_div(ceil_div(slice.count, Pairs::kStep) - slice.part, slice.parts);
  const int32_t* list = lane < 16 ? slice.inputs : slice.outputs;
  int64_t pair = slice.part * Pairs::kStep + warp * 16 + lane % 16;
  Sources& sources = shared.sources[warp];
  const Columns<S::kGroups> feats(p.feats, p.more, corner.x);
  const Columns<S::kWidth / kPanel> grad(p.grad, {}, corner.y);
  typename S::Pipeline::Turn turn;
  for (int step = -kAhead; step < steps; ++step) {
    __syncwarp();
    copy_index(&sources[(step + kAhead) & kAhead][lane], list + pair, pair < slice.count);
    cutlass::arch::cp_async_fence();
    pair += slice.parts * Pairs::kStep;
    if (step < 0) continue;
    await_warp_copies<kAhead>();
    const auto* rows = reinterpret_cast<const int4*>(sources[step & kAhead]) + lane / 8;
    const int4 inputs = rows[0], outputs = rows[4];
    auto& stage = ring.await_empty(turn);
    feats.copy(inputs, stage.feats);
    grad.copy(outputs, stage.grad);
    ring.commit_copies(turn);
    turn.advance();
  }
  await_all_copies();
}

// What a norm does to one input channel. Without a norm, that is nothing.
struct ChannelNorm {
  float scale = 1, shift = 0, floor = -INFINITY;

  __device__ ChannelNorm(const GradientProblem& p, int channel) {
    const bool is_first = channel < p.feats.cols;
    const Normalised& part = is_first ? p.feats : p.more;
    const float* statistics = static_cast<const float*>(part.statistics.data);
    if (!statistics || channel >= p.rows()) return;
    statistics += is_first ? channel : channel - p.feats.cols;
    scale = statistics[kScale * part.cols], shift = statistics[kShift * part.cols];
    if (part.relu) floor = 0;
  }

  // It rounds as the norm's own kernel does.
  template <class T>
  __device__ void apply(uint32_t* bits) const {
    const float2 pair = unpack_pair<T>(bits);
    pack_pair<T>(at_least(fmaf(pair.x, scale, shift), floor),
                 at_least(fmaf(pair.y, scale, shift), floor), bits);
  }
};

// A warp's 16 channels of a step, as wgmma takes them from registers. A thread has two channels.
using Fragments = uint32_t[Pairs::kStep / 16][4];

template <class T>
__device__ void load_normalised(const Panel& panel, const ChannelNorm (&norms)[2], int pairs,
                                Fragments& fragments) {
  const int lane = threadIdx.x % 32, chunk = threadIdx.x / 32 % 4 * 2 + lane / 8 % 2;
#pragma unroll
  for (int i = 0; i < Pairs::kStep / 16; ++i)
    load_transposed(swizzled(panel, lane / 16 * 8 + lane % 8, chunk) + 16 * i * kRowBytes,
                    fragments[i]);
#pragma unroll
  for (int i = 0; i < Pairs::kStep / 4; ++i) norms[i % 2].apply<T>(&fragments[i / 4][i % 4]);
  if (pairs >= Pairs::kStep) return;
  // The zeros past the last pair are now the shift, which may be infinite in this type.
  const int left = pairs - pair_at(lane % 4 * 2);  // from the thread's first row on
#pragma unroll
  for (int i = 0; i < Pairs::kStep / 4; ++i) {
    const int row = i / 2 * 8;
    fragments[i / 4][i % 4] &= pair_at(row + 1) < left ? ~0u : pair_at(row) < left ? 0xFFFF : 0;
  }
}

// sums += feats.T @ grad, over a step. `feats` is a panel, or its fragments.
template <class T, int Width, class Feats>
__device__ void multiply_step(const Feats& feats, const Panel& grad, bool adds,
                              float (&sums)[1][Width / 2]) {
  using namespace cute::SM90::GMMA;
  using Value = std::conditional_t<std::is_same_v<T, __half>, cutlass::half_t, cutlass::bfloat16_t>;
  using Size = cute::Shape<cute::_64, cute::Int<Width>, cute::_64>;
  const auto describe = [](const Panel& panel, int row) {
    return descriptor(panel + row * kRowBytes, LayoutType::B128, sizeof(Panel), 8 * kRowBytes);
  };
  pin(sums);
  cute::warpgroup_arrive();
#pragma unroll
  for (int row = 0; row < Pairs::kStep; row += 16) {
    if constexpr (std::is_same_v<Feats, Fragments>) {
      using Op = decltype(rs_op_selector<Value, Value, float, Size, Major::K, Major::MN>());
      wgmma<Op>(feats[row / 16], describe(grad, row), sums[0], adds || row > 0);
    } else {
      using Op = decltype(ss_op_selector<Value, Value, float, Size, Major::MN, Major::MN>());
      const uint64_t a[] = {describe(feats, row)};
      wgmma<Op>(a, describe(grad, row), sums[0], adds || row > 0);
    }
  }
  cute::warpgroup_commit_batch();
  cute::warpgroup_wait<0>();
}

template <class T, class S, bool Normalises>
__device__ void multiply(const GradientProblem& p, Slice slice, int2 corner,
                         typename S::Pipeline& ring, int group) {
  const int first_in = corner.x + kPanel * group + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
  const ChannelNorm norms[] = {{p, first_in}, {p, first_in + 8}};
  float sums[1][S::kWidth / 2];
  typename S::Pipeline::Turn turn;
  const int start = slice.part * Pairs::kStep;
  for (int first = start; first < slice.count; first += slice.parts * Pairs::kStep) {
    const auto& stage = ring.await_full(turn);
    if constexpr (Normalises) {
      Fragments fragments;
      load_normalised<T>(stage.feats[group], norms, slice.count - first, fragments);
      pin(fragments);
      multiply_step<T, S::kWidth>(fragments, stage.grad[0], first > start, sums);
      ring.release_own(turn.slot);
    } else {
      multiply_step<T, S::kWidth>(stage.feats[group], stage.grad[0], first > start, sums);
      ring.release(turn.slot);
    }
    turn.advance();
  }
  pin(sums);

  float* partial = p.partial<float>(blockIdx.y, corner.x);
#pragma unroll
  for (int i = 0; i < S::kWidth / 4; ++i) {
    const int in = first_in + i % 2 * 8, out = corner.y + i / 2 * 8 + threadIdx.x % 4 * 2;
    if (in >= p.rows() || out >= p.grad.cols) continue;
    float* place = partial + int64_t(in) * p.pitch() + out;
    *reinterpret_cast<float2*>(place) = {sums[0][2 * i], sums[0][2 * i + 1]};
  }
}

// One that `Normalises` is up to a seventh slower, but saves a pass over its input.
template <class T, class S, bool Normalises>
__global__ void __launch_bounds__(S::kThreads, S::kBlocks)
    slice_sm90(const __grid_constant__ GradientProblem p) {
  auto& shared = shared_memory<typename S::Shared>();
  shared.ring.initialise(kWarpgroup, (Normalises ? kWarpgroup : 4) * S::kGroups);
  publish_barriers();
  await_earlier_kernels();
  const Slice slice = p.slice();
  if (!slice.parts) return;
  const int2 corner = p.corner(blockIdx.x);
  if (const int group = warpgroup_index(); group == 0) {
    if constexpr (S::kTradesRegisters) cutlass::arch::warpgroup_reg_dealloc<72>();
    gather<S>(p, slice, corner, shared);
  } else {
    if constexpr (S::kTradesRegisters) cutlass::arch::warpgroup_reg_alloc<216>();
    multiply<T, S, Normalises>(p, slice, corner, shared.ring, group - 1);
  }
}

template <class S>
GradientKernel kernel() {
  const auto start = [](const GradientProblem& p, dim3 grid, Stream stream) {
    const Launch blocks = Launch{grid, S::kThreads, stream, sizeof(typename S::Shared)}.early();
    const auto in_type = [&](auto zero) {
      using T = decltype(zero);
      if (p.feats.statistics.data || p.more.statistics.data)
        return launch<slice_sm90<T, S, true>>(blocks, p);
      launch<slice_sm90<T, S, false>>(blocks, p);
    };
    p.feats.dtype == DType::kFloat16 ? in_type(__half{}) : in_type(__nv_bfloat16{});
  };
  return {start, kPanel * S::kGroups, S::kWidth, 132 * S::kBlocks};
}

}  // namespace

GradientKernel gradient_sm90(int in, int out) {
  if (in <= 64 && out <= 64) return kernel<Shape<1, 64, 4, 3>>();
  return out <= 128 ? kernel<Shape<2, 128, 6, 1>>() : kernel<Shape<2, 256, 4, 1>>();
}

}  // namespace sparseconv
