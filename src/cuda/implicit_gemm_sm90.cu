// The implicit GEMM on wgmma. Blocks are persistent: one warpgroup gathers, and runs ahead across
// offsets and tiles without draining the ring, while the others multiply and store.
#include <algorithm>

#include "cuda/implicit_gemm.cuh"
#include "cuda/ring_sm90.cuh"

namespace sparseconv {
namespace {

// Row numbers reach the gathering warps through shared memory, a few segments ahead of their use.
// A plain load would queue behind all the features in flight, and so drain the ring.
//
// A segment is up to eight of a tile's offsets, which is a whole number of stages.
constexpr int kSegment = kStageChunks, kSegmentsAhead = 2;
using Sources = int32_t[kSegmentsAhead + 1][kSegment][32 + 4];  // a warp's; padded for the banks

// A multiprocessor holds one block with two multiplying warpgroups, or two blocks with one each.
// Two blocks hide each other's epilogues, but have room only for narrow panels.
template <int Width, int Groups>
struct Shape {
  static constexpr int kWidth = Width, kGroups = Groups, kSlabs = 2 / Groups, kBlocks = 2 / Groups;
  static constexpr int kThreads = (1 + Groups) * kWarpgroup;
  static constexpr int kGatherRegisters = Groups == 1 ? 56 : 72;
  static constexpr int kMultiplyRegisters = Groups == 1 ? 200 : 216;

  struct Stage {
    std::byte feats[kStageFeatureBytes];
    uint4 weights[kStageChunks][Width];
  };

  static constexpr int kRoom = (224 << 10) / kBlocks - 4 * sizeof(Sources);
  using Pipeline = Ring<Stage, kRoom / sizeof(Stage), Sources[4]>;
};

// A block's jobs. They come costliest first, so dealing them out back and forth evens the load.
class TileScheduler {
 public:
  __device__ explicit TileScheduler(const ImplicitGemm& p) : count_(Job::count(p)) { load(p); }

  __device__ bool done() const { return index() >= count_; }

  // Also starts loading the job after it.
  __device__ Job take(const ImplicitGemm& p) {
    const Job job = next_;
    ++round_;
    load(p);
    return job;
  }

 private:
  __device__ int index() const {
    return round_ * gridDim.x + (round_ % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  }

  __device__ void load(const ImplicitGemm& p) {
    if (!done()) next_ = Job(p, index());
  }

  int count_, round_ = 0;
  Job next_;
};

struct Segment {
  int offsets;       // below zero after the last job
  int weight_chunk;  // lane n has the first of the nth offset, or the chunk of zeros
};

// Walks a block's jobs, and starts the copies of the row numbers of a warp's 32 places.
class IndexPrefetcher {
 public:
  __device__ explicit IndexPrefetcher(const ImplicitGemm& p)
      : scheduler_(p), rows_(p.rows.size()) {}

  __device__ Segment next(const ImplicitGemm& p, int32_t (&sources)[kSegment][36]) {
    if (nth_ >= offsets_) {
      if (scheduler_.done()) return {-1};
      job_ = scheduler_.take(p), nth_ = 0, offsets_ = job_.offsets(p);
    }
    const int lane = threadIdx.x % 32, place = job_.entry.tile * kTileRows + threadIdx.x;
    const int count = min(offsets_ - nth_, kSegment), k = job_.offset(p, nth_ + lane % kSegment);
    const int32_t* column = p.tiles.sources + place;
#pragma unroll
    for (int n = 0; n < kSegment; ++n) {
      const int32_t* source = column + int64_t(__shfl_sync(kAllLanes, k, n)) * p.tiles.pitch;
      copy_index(&sources[n][lane], source, n < count && place < rows_);
    }
    nth_ += kSegment;
    return {count, job_.panel * p.packed.chunks +
                       (lane < count ? k * p.packed.row_chunks : p.packed.chunks - 1)};
  }

 private:
  TileScheduler scheduler_;
  Job job_;
  int rows_, nth_ = 0, offsets_ = 0;
};

// The first eight lanes know the stage's chunks. Each run of them is one bulk copy.
template <class S>
__device__ void copy_weights(const ImplicitGemm& p, Segment segment, Cursor at,
                             typename S::Stage& stage, uint64_t* full) {
  const int lane = threadIdx.x % 32;
  const int chunk = __shfl_sync(kAllLanes, segment.weight_chunk, at.nth) +
                    (at.nth < segment.offsets ? at.chunk : 0);
  const bool continues = __shfl_up_sync(kAllLanes, chunk, 1) + 1 == chunk;
  const unsigned starts = __ballot_sync(kAllLanes, !continues || lane >= kStageChunks);
  if (lane == 0) S::Pipeline::Barrier::arrive_and_expect_tx(full, sizeof(stage.weights));
  __syncwarp();
  if (lane < kStageChunks && !continues) {
    cute::SM90_BULK_COPY_G2S::copy(p.packed.weights + int64_t(chunk) * S::kWidth, full,
                                   stage.weights[lane],
                                   __ffs(starts >> (lane + 1)) * sizeof(stage.weights[0]));
  }
  __syncwarp();
}

template <class S>
__device__ void gather(const ImplicitGemm& p, typename S::Pipeline& ring) {
  static_assert(kSegmentsAhead == 2);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  Sources& sources = ring.extra[warp];
  const Cursor first(p, Gatherer::column()), step(p, kStageChunks);
  IndexPrefetcher prefetcher(p);
  Segment segment{}, following{};
  typename S::Pipeline::Turn turn;
  for (int round = 0, slot = 0, stages = 0; segment.offsets >= 0; ++round) {
    __syncwarp();
    const Segment latest = prefetcher.next(p, sources[slot]);
    cutlass::arch::cp_async_fence();
    slot = slot == kSegmentsAhead ? 0 : slot + 1;
    await_warp_copies<kSegmentsAhead>();

    Cursor at = first;
    int left = round < kSegmentsAhead ? 0 : max(segment.offsets * p.packed.row_chunks, 1);
    for (; left > 0; left -= kStageChunks) {
      const auto rows = Vector<int, 8>::load(sources[slot][at.nth], Gatherer::first_place() % 32);
      auto& stage = ring.await_empty(turn);
      if (stages++ % 4 == warp) copy_weights<S>(p, segment, at, stage, ring.full + turn.slot);
      Gatherer::copy(p, at.chunk, rows.at, stage.feats);
      ring.commit_copies(turn);
      turn.advance();
      at.advance(p, step);
    }
    segment = following, following = latest;
  }
  cutlass::arch::cp_async_fence();
  cutlass::arch::cp_async_wait<0>();
}

// Starts the products of one stage, for the 64-row slabs from `first_row`.
template <class T, class S>
__device__ void multiply_stage(const typename S::Stage& stage, int first_row, bool add,
                               float (&sums)[S::kSlabs][S::kWidth / 2]) {
  using namespace cute::SM90::GMMA;
  using Size = cute::Shape<cute::_64, cute::Int<S::kWidth>, cute::_64>;
  constexpr int kSteps = kStageChunks / 2, kChunkPitch = sizeof(stage.weights[0]);
  const uint64_t weights = descriptor(stage.weights, LayoutType::INTERLEAVE, kChunkPitch, 128);
  const auto products = [&](auto op, auto operand) {
    pin(sums);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kSteps * S::kSlabs; ++i) {
      const int step = i / S::kSlabs, slab = i % S::kSlabs;
      wgmma<decltype(op)>(operand[slab][step], weights + (2 * step * kChunkPitch >> 4), sums[slab],
                          add || step > 0);
    }
    cute::warpgroup_commit_batch();
  };

  if constexpr (std::is_same_v<T, float>) {
    // Features pass through registers, to be rounded to TF32 where wgmma would cut them.
    uint32_t fragments[S::kSlabs][kSteps][4];
#pragma unroll
    for (int i = 0; i < kSteps * S::kSlabs; ++i) {
      const int row = first_row + 64 * (i / kSteps) + threadIdx.x / 32 % 4 * 16;
      load_fragment<T>(stage.feats, row, i % kSteps, fragments[i / kSteps][i % kSteps]);
    }
    products(rs_op_selector<Operand<T>, Operand<T>, float, Size>(), fragments);
  } else {
    const uint64_t first =
        descriptor(stage.feats + first_row * kRowBytes, LayoutType::B128, 16, 1024);
    uint64_t descriptors[S::kSlabs][kSteps][1];
#pragma unroll
    for (int i = 0; i < kSteps * S::kSlabs; ++i) {
      const int slab = i / kSteps, step = i % kSteps;
      descriptors[slab][step][0] = first + ((64 * slab * kRowBytes + 32 * step) >> 4);
    }
    products(ss_op_selector<Operand<T>, Operand<T>, float, Size>(), descriptors);
  }
}

template <class T, class S>
__device__ void multiply(const ImplicitGemm& p, typename S::Pipeline& ring, int group) {
  const int first_row = 64 * group;
  float sums[S::kSlabs][S::kWidth / 2];
  typename S::Pipeline::Turn turn;
  for (TileScheduler scheduler(p); !scheduler.done();) {
    const Job job = scheduler.take(p);
    Slab slabs[S::kSlabs];
#pragma unroll
    for (int i = 0; i < S::kSlabs; ++i) {
      slabs[i] = Slab(p, job, first_row + 64 * i + threadIdx.x / 32 % 4 * 16);
    }

    // A stage is released once the next one's products are under way. But operands in registers
    // must be read before the next are loaded.
    constexpr bool kDrain = std::is_same_v<T, float>;
    int held = -1;
    for (int left = job.stages(p); left > 0; --left) {
      multiply_stage<T, S>(ring.await_full(turn), first_row, held >= 0, sums);
      cute::warpgroup_wait<kDrain ? 0 : 1>();
      if (kDrain || held >= 0) ring.release(kDrain ? turn.slot : held);
      held = turn.slot;
      turn.advance();
    }
    cute::warpgroup_wait<0>();
    pin(sums);
    if (!kDrain) ring.release(held);
#pragma unroll
    for (int i = 0; i < S::kSlabs; ++i)
      slabs[i].template store<T, S::kWidth>(p, job.panel, sums[i]);
  }
}

template <class T, class S>
__global__ void __launch_bounds__(S::kThreads, S::kBlocks)
    convolve_sm90(const __grid_constant__ ImplicitGemm p) {
  auto& ring = S::Pipeline::create(kGatherThreads + 1, 4 * S::kGroups);
  await_earlier_kernels();
  if (const int group = warpgroup_index(); group == 0) {
    cutlass::arch::warpgroup_reg_dealloc<S::kGatherRegisters>();
    gather<S>(p, ring);
  } else {
    cutlass::arch::warpgroup_reg_alloc<S::kMultiplyRegisters>();
    multiply<T, S>(p, ring, group - 1);
  }
}

template <class S>
void launch_shape(const ImplicitGemm& p, Stream stream) {
  const int jobs = ceil_div(p.rows.capacity, kTileRows) * p.packed.panels;
  const Launch blocks{std::min(jobs, S::kBlocks * device_info(stream).multiprocessors), S::kThreads,
                      stream, sizeof(typename S::Pipeline), true};
  with_narrow_type(p.out.dtype,
                   [&](auto zero) { launch<convolve_sm90<decltype(zero), S>>(blocks, p); });
}

template <int Width>
void launch_width(const ImplicitGemm& p, Stream stream) {
  if constexpr (Width <= 64) {
    const bool busy = expected_rounds(p.rows, p.packed.panels, stream) > kCostliestTile;
    if (busy) return launch_shape<Shape<Width, 1>>(p, stream);
  }
  launch_shape<Shape<Width, 2>>(p, stream);
}

}  // namespace

void implicit_gemm_sm90(const ImplicitGemm& problem, Stream stream) {
  switch (problem.packed.width) {
    case 32:
      return launch_width<32>(problem, stream);
    case 64:
      return launch_width<64>(problem, stream);
    case 96:
      return launch_width<96>(problem, stream);
    case 128:
      return launch_width<128>(problem, stream);
    case 256:
      return launch_width<256>(problem, stream);
  }
  throw std::invalid_argument("no wgmma kernel has this tile width");
}

}  // namespace sparseconv
