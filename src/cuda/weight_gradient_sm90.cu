// A slice's part of the weight gradient on wgmma. Both operands are gathered rows, which wgmma
// reads transposed.
//
// The slices of an offset take its steps in turn. All blocks then sweep the rows together, and
// share them in the L2 cache.
#include "cuda/async_copy.cuh"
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

  struct Stage {
    Panel feats[Groups], grad[Width / kPanel];
  };
  using Pipeline = Ring<Stage, Stages>;

  struct Shared {
    Pipeline ring;
    alignas(16) Sources sources[4];
  };
};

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

  // Of four rows, which share a swizzle.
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

template <class T, class S>
__device__ void multiply(const GradientProblem& p, Slice slice, int2 corner,
                         typename S::Pipeline& ring, int group) {
  using namespace cute::SM90::GMMA;
  using Size = cute::Shape<cute::_64, cute::Int<S::kWidth>, cute::_64>;
  using Op = decltype(ss_op_selector<T, T, float, Size, Major::MN, Major::MN>());
  float sums[1][S::kWidth / 2];
  typename S::Pipeline::Turn turn;
  int held = -1;
  for (int first = slice.part * Pairs::kStep; first < slice.count;
       first += slice.parts * Pairs::kStep) {
    const auto& stage = ring.await_full(turn);
    const auto describe = [](const Panel& panel, int row) {
      return descriptor(panel + row * kRowBytes, LayoutType::B128, sizeof(Panel), 8 * kRowBytes);
    };
    pin(sums);
    cute::warpgroup_arrive();
#pragma unroll
    for (int row = 0; row < Pairs::kStep; row += 16) {
      const uint64_t a[] = {describe(stage.feats[group], row)};
      wgmma<Op>(a, describe(stage.grad[0], row), sums[0], held >= 0 || row > 0);
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
    if (held >= 0) ring.release(held);
    held = turn.slot;
    turn.advance();
  }
  cute::warpgroup_wait<0>();
  pin(sums);

  float* partial = p.partial<float>(blockIdx.y, corner.x);
  const int first_in = corner.x + kPanel * group + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
#pragma unroll
  for (int i = 0; i < S::kWidth / 4; ++i) {
    const int in = first_in + i % 2 * 8, out = corner.y + i / 2 * 8 + threadIdx.x % 4 * 2;
    if (in >= p.rows() || out >= p.grad.cols) continue;
    float* place = partial + int64_t(in) * p.pitch() + out;
    *reinterpret_cast<float2*>(place) = {sums[0][2 * i], sums[0][2 * i + 1]};
  }
}

template <class T, class S>
__global__ void __launch_bounds__(S::kThreads, S::kBlocks)
    slice_sm90(const __grid_constant__ GradientProblem p) {
  auto& shared = shared_memory<typename S::Shared>();
  shared.ring.initialise(kWarpgroup, 4 * S::kGroups);
  publish_barriers();
  await_earlier_kernels();
  const Slice slice = p.slice();
  if (!slice.parts) return;
  const int2 corner = p.corner(blockIdx.x);
  if (const int group = warpgroup_index(); group == 0) {
    gather<S>(p, slice, corner, shared);
  } else {
    multiply<T, S>(p, slice, corner, shared.ring, group - 1);
  }
}

template <class S>
GradientKernel kernel() {
  const auto start = [](const GradientProblem& p, dim3 grid, Stream stream) {
    const Launch blocks = Launch{grid, S::kThreads, stream, sizeof(typename S::Shared)}.early();
    if (p.feats.dtype == DType::kFloat16) {
      launch<slice_sm90<cutlass::half_t, S>>(blocks, p);
    } else {
      launch<slice_sm90<cutlass::bfloat16_t, S>>(blocks, p);
    }
  };
  return {start, kPanel * S::kGroups, S::kWidth, 132 * S::kBlocks, true};
}

}  // namespace

GradientKernel gradient_sm90(int in, int out) {
  if (in <= 64 && out <= 64) return kernel<Shape<1, 64, 4, 3>>();
  return out <= 128 ? kernel<Shape<2, 128, 6, 1>>() : kernel<Shape<2, 256, 4, 1>>();
}

}  // namespace sparseconv
