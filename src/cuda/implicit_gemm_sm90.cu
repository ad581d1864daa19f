// The implicit GEMM on wgmma, for the product SC_PRODUCT.
//
// Blocks are persistent, and each keeps to one panel. One warp fetches row numbers, three gather
// features and weights, and two warpgroups multiply and store. Rings in shared memory join them, so
// each runs ahead across offsets and tiles.
#include <algorithm>

#include "cuda/epilogue_sums.cuh"
#include "cuda/ring_sm90.cuh"

namespace sparseconv {
namespace {

constexpr Product kProduct = Product::SC_PRODUCT;
using T = Value<kProduct>;
using Operand = std::conditional_t<
    kProduct == Product::kFloat16, cutlass::half_t,
    std::conditional_t<kProduct == Product::kTf32, cutlass::tfloat32_t, cutlass::bfloat16_t>>;

constexpr int kStageChunks = kRowBytes / kChunkBytes, kGatherWarps = 3;
constexpr int kThreads = 3 * kWarpgroup;
static_assert(kStageChunks == kZeroChunks);

// Up to eight of a tile's offsets, which is a whole number of stages. Row numbers reach the
// gathering warps this way, since a plain load would queue behind all the features in flight.
template <int Rows>
struct Segment {
  using Sources = int32_t[Rows + 4];  // padded for the banks
  alignas(16) Sources sources[kStageChunks];
  int32_t first_chunks[kStageChunks];  // of each offset's weights
  int32_t offsets;                     // below zero after the last job
};

template <int Rows, int Width>
struct Shape {
  static constexpr int kRows = Rows, kWidth = Width, kVectors = vectors_of_chunk(kProduct, Width);
  // Where a warpgroup has the registers for a whole job, the two take jobs in turn, and each stores
  // while the other multiplies. Otherwise each has half of every job's rows.
  static constexpr bool kTakeTurns = sizeof(T) == 2 && Width <= 128;
  static constexpr int kSlabs = kTakeTurns ? Rows / 64 : 1;
  static constexpr bool kResumes = sizeof(T) == 2 && Width == kWidthOfHalves;
  static_assert(kTakeTurns || Rows == 128);

  struct Stage {
    alignas(1024) std::byte feats[Rows * kRowBytes];
    uint4 weights[kStageChunks * kVectors];
  };

  // A network's first layers are its narrowest, and run while its maps are built. They leave two
  // fifths of the registers and some shared memory for that. A launch bound holds the former down.
  static constexpr bool kLeavesRoom = sizeof(T) == 2 && Width == 32;
  static constexpr int kBoundThreads = kLeavesRoom ? 5 * kWarpgroup : kThreads;
  static constexpr int kGatherRegisters = kLeavesRoom ? 64 : 72;
  static constexpr int kMultiplyRegisters = kLeavesRoom ? 112 : 216;

  static constexpr int kRoom = (kLeavesRoom ? 186 : 222) << 10;
  static constexpr int kSegmentBytes = sizeof(Segment<Rows>);
  static constexpr int kStages = std::min<int>((kRoom - 4 * kSegmentBytes) / sizeof(Stage), 9);
  static constexpr int kSegments =
      std::min<int>((kRoom - kStages * sizeof(Stage)) / kSegmentBytes, 16);
  using Stages = Ring<Stage, kStages>;
  using Segments = Ring<Segment<Rows>, kSegments>;

  struct Shared {
    Stages stages;
    Segments segments;
    alignas(16) typename Segment<Rows>::Sources absent;
    alignas(16) float scale[Width], shift[Width];
    uint64_t turns[2];
  };
  static_assert(sizeof(Shared) <= 227 << 10);
};

struct Job {
  TileEntry entry;
  int first_place;
};

// A block's jobs: its share of the tiles, if each is one job. Otherwise they are dealt out back and
// forth, which roughly evens the load, as they come costliest first. Each lane loads one of the
// next 32.
template <int Rows>
class TileScheduler {
 public:
  const int used_rows;

  __device__ explicit TileScheduler(const ImplicitGemm& p)
      : used_rows(p.rows.size()),
        count_(ceil_div(used_rows, kTileRows) * kJobsOfTile),
        blocks_(gridDim.x / p.packed.count),
        block_(blockIdx.x / p.packed.count) {
    if (p.tiles.shares) {
      count_ = p.tiles.share_starts[blockIdx.x + 1];
      block_ = p.tiles.share_starts[blockIdx.x], blocks_ = 0;
    }
    load(p);
  }

  __device__ bool done() const { return index(round_) >= count_; }

  __device__ Job take(const ImplicitGemm& p) {
    const int tile = __shfl_sync(kAllLanes, own_.tile, round_);
    const Job job{{tile, __shfl_sync(kAllLanes, own_.mask, round_)},
                  tile * kTileRows + index(round_) % kJobsOfTile * Rows};
    if (++round_ % 32 == 0) load(p);
    return job;
  }

 private:
  static constexpr int kJobsOfTile = kTileRows / Rows;

  __device__ int index(int round) const {
    if (!blocks_) return block_ + round;
    return round * blocks_ + (round % 2 ? blocks_ - 1 - block_ : block_);
  }

  __device__ void load(const ImplicitGemm& p) {
    const int own = index(round_ + threadIdx.x % 32);
    if (own < count_) own_ = p.tiles.shares ? p.tiles.shares[own] : p.tile(own / kJobsOfTile);
  }

  int count_, blocks_, block_, round_ = 0;
  TileEntry own_{};
};

// It reads only the map, and so need not wait for the kernel before this one.
template <class S>
__device__ void fetch_sources(const ImplicitGemm& p, typename S::Shared& shared) {
  const int lane = threadIdx.x % 32;
  const bool is_aligned = p.tiles.is_aligned();
  typename S::Segments::Turn turn;
  const auto publish = [&](Segment<S::kRows>& segment, int offsets) {
    if (lane == 0) segment.offsets = offsets;
    shared.segments.commit_copies(turn);
    shared.segments.commit_stores(turn);
    turn.advance();
  };

  for (TileScheduler<S::kRows> jobs(p); !jobs.done();) {
    const Job job = jobs.take(p);
    const int offsets = p.offsets_of(job.entry);
    const int rows = p.tiles.rows ? S::kRows : jobs.used_rows - job.first_place;
    for (int first = 0; first < max(offsets, 1); first += kStageChunks) {
      const int count = min(offsets - first, kStageChunks);
      const int k = p.offset_of(job.entry, first + lane % kStageChunks);
      auto& segment = shared.segments.await_empty(turn);
      if (lane < kStageChunks)
        segment.first_chunks[lane] = (p.first_offset + k) * p.packed.row_chunks;
      const auto sources = [&](int nth) {
        return p.tiles.sources + __shfl_sync(kAllLanes, k, nth) * p.tiles.pitch + job.first_place;
      };
      if (is_aligned && rows >= S::kRows) {
#pragma unroll
        for (int nth = 0; nth < kStageChunks; ++nth) {
          const int32_t* source = sources(nth) + 4 * lane;
          if (nth < count && 4 * lane < S::kRows)
            copy_vector(cute::cast_smem_ptr_to_uint(&segment.sources[nth][4 * lane]), source);
        }
      } else {
        for (int nth = 0; nth < count; ++nth) {
          const int32_t* source = sources(nth) + lane;
#pragma unroll
          for (int i = 0; i < S::kRows; i += 32)
            copy_index(&segment.sources[nth][lane + i], source + i, lane + i < rows);
        }
      }
      publish(segment, count);
    }
  }
  publish(shared.segments.await_empty(turn), -1);
}

// The first eight lanes know the stage's chunks. Each run of them is one bulk copy.
template <class S>
__device__ void copy_weights(const uint4* weights, int chunk, typename S::Stage& stage,
                             uint64_t* full) {
  const int lane = threadIdx.x % 32;
  const bool continues = __shfl_up_sync(kAllLanes, chunk, 1) + 1 == chunk;
  const unsigned starts = __ballot_sync(kAllLanes, !continues || lane >= kStageChunks);
  if (lane == 0) Barrier::arrive_and_expect_tx(full, sizeof(stage.weights));
  __syncwarp();
  if (lane < kStageChunks && !continues) {
    cute::SM90_BULK_COPY_G2S::copy(weights + int64_t(chunk) * S::kVectors, full,
                                   stage.weights + lane * S::kVectors,
                                   __ffs(starts >> (lane + 1)) * S::kVectors * sizeof(uint4));
  }
  __syncwarp();
}

// The warps take stages in turn, and so share out the work of finding what a stage needs. A lane
// copies one chunk of four adjacent rows in every 16.
template <class S>
__device__ void gather(const ImplicitGemm& p, typename S::Shared& shared, int panel, int warp) {
  const int column = threadIdx.x % kStageChunks, first_row = threadIdx.x % 32 / kStageChunks * 4;
  const int first_chunk = p.packed.first_chunk(panel);
  const uint4* weights = p.packed.of_panel(panel);
  typename S::Stages::Turn turn{warp};
  typename S::Segments::Turn place;
  await_earlier_kernels();
  for (int next = warp;; place.advance()) {
    const auto& segment = shared.segments.await_full(place);
    const int offsets = segment.offsets;
    if (offsets < 0) break;
    const int stages = p.stages_of<kStageChunks>(offsets);
    for (; next < stages; next += kGatherWarps, turn.advance(kGatherWarps)) {
      const unsigned at = next * kStageChunks + column;
      const int nth = at / p.packed.row_chunks, chunk = at % p.packed.row_chunks;
      const bool real = nth < offsets;
      const int32_t* sources = (real ? segment.sources[nth] : shared.absent) + first_row;
      const int weight_chunk =
          real ? segment.first_chunks[nth] + chunk : p.packed.chunks - kZeroChunks + column;
      const Column from(p, first_chunk + chunk);
      auto& stage = shared.stages.await_empty(turn);
      copy_weights<S>(weights, weight_chunk, stage, shared.stages.full + turn.slot);
#pragma unroll
      for (int half = 0; half < S::kRows; half += 64) {
        Vector<int, 4> rows[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) rows[i] = Vector<int, 4>::load(sources, half + 16 * i);
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const uint32_t target = swizzled(stage.feats, first_row + i % 4, column);
          copy_chunk(target + (half + i / 4 * 16) * kRowBytes, from.start, rows[i / 4].at[i % 4],
                     from.pitch);
        }
      }
      shared.stages.commit_copies(turn);
    }
    next -= stages;
    shared.segments.release_own(place.slot);
  }
}

template <class S>
using Size = cute::Shape<cute::_64, cute::Int<S::kWidth>, cute::_64>;

// The B operand that begins `vector` vectors into the stage's weights.
template <class S>
__device__ uint64_t weights_at(const typename S::Stage& stage, int vector) {
  constexpr int kPitch = (kProduct == Product::kFloat32 ? 2 : 1) * S::kVectors * sizeof(uint4);
  return descriptor(stage.weights, cute::SM90::GMMA::LayoutType::INTERLEAVE, kPitch, 128) + vector;
}

// Starts the products of one stage of a half type, for the 64-row slabs from `first_row`.
template <class S>
__device__ void start_products(const typename S::Stage& stage, int first_row, bool add,
                               float (&sums)[S::kSlabs][S::kWidth / 2]) {
  using namespace cute::SM90::GMMA;
  using Op = decltype(ss_op_selector<Operand, Operand, float, Size<S>>());
  const uint64_t feats =
      descriptor(stage.feats + first_row * kRowBytes, LayoutType::B128, 16, 1024);
  pin(sums);
  cute::warpgroup_arrive();
#pragma unroll
  for (int i = 0; i < kStageChunks / 2 * S::kSlabs; ++i) {
    const int step = i / S::kSlabs, slab = i % S::kSlabs;
    const uint64_t a[] = {feats + ((64 * slab * kRowBytes + 32 * step) >> 4)};
    wgmma<Op>(a, weights_at<S>(stage, 2 * step * S::kVectors), sums[slab], add || step > 0);
  }
  cute::warpgroup_commit_batch();
}

// The same for floats, which pass through registers to be rounded or split.
template <class S>
__device__ void start_float_products(const typename S::Stage& stage, int first_row, bool add,
                                     float (&sums)[1][S::kWidth / 2]) {
  using Op = decltype(cute::SM90::GMMA::rs_op_selector<Operand, Operand, float, Size<S>>());
  const int lane = threadIdx.x % 32, row = first_row + threadIdx.x / 32 % 4 * 16 + lane % 16;
  uint32_t floats[2][2][4], parts[2][kParts][4];
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    load_matrices(swizzled(stage.feats, row, 2 * step + lane / 16), floats[step / 2][step % 2]);
    if constexpr (kProduct == Product::kTf32) round_to_tf32(floats[step / 2][step % 2]);
  }
  if constexpr (kProduct == Product::kFloat32) {
    split_fragments(floats[0], parts[0]), split_fragments(floats[1], parts[1]);
    pin(parts[0]), pin(parts[1]);
  }
  pin(sums);
  cute::warpgroup_arrive();
#pragma unroll
  for (int i = 0; i < (kProduct == Product::kTf32 ? 4 : 2 * kTerms); ++i) {
    if constexpr (kProduct == Product::kTf32) {
      wgmma<Op>(floats[i / 2][i % 2], weights_at<S>(stage, 2 * i * S::kVectors), sums[0],
                add || i > 0);
    } else {
      const int vector = i % 2 * 4 * S::kVectors + right_part(i / 2) * S::kWidth;
      wgmma<Op>(parts[i % 2][left_part(i / 2)], weights_at<S>(stage, vector), sums[0], true);
    }
  }
  cute::warpgroup_commit_batch();
}

// Returns once a job's sums are complete. It calls `on_started` when the last products have begun.
template <class S, class Callback>
__device__ void multiply_job(typename S::Stages& ring, typename S::Stages::Turn& turn, int stages,
                             int first_row, float (&sums)[S::kSlabs][S::kWidth / 2],
                             Callback on_started) {
  if constexpr (sizeof(T) == 2) {
    // A stage is released once the next one's products are under way.
    const auto before = turn.previous();
    start_products<S>(ring.await_full(turn), first_row, S::kResumes, sums);
    // Stages must be released in order, or a gathering warp could lap a slot.
    if constexpr (S::kTakeTurns) ring.await_release(before);
#pragma unroll 1
    for (int left = stages - 1; left > 0; --left) {
      const int held = turn.slot;
      turn.advance();
      start_products<S>(ring.await_full(turn), first_row, true, sums);
      cute::warpgroup_wait<1>();
      ring.release(held);
    }
    on_started();
    cute::warpgroup_wait<0>();
    pin(sums);
    ring.release(turn.slot);
    turn.advance();
  } else {
    constexpr bool kSplit = kProduct == Product::kFloat32;
    float own[1][S::kWidth / 2];
#pragma unroll
    for (int i = 0; i < (kSplit ? S::kWidth / 2 : 0); ++i) sums[0][i] = own[0][i] = 0;
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) {
      start_float_products<S>(ring.await_full(turn), first_row, stage > 0, kSplit ? own : sums);
      cute::warpgroup_wait<0>();
      pin(kSplit ? own : sums);
      ring.release_own(turn.slot);
      turn.advance();
#pragma unroll
      for (int i = 0; i < (kSplit ? S::kWidth / 2 : 0); ++i) carry(own[0][i], sums[0][i]);
    }
  }
}

template <class S, bool Sums>
__device__ void multiply(const ImplicitGemm& p, typename S::Shared& shared, int panel, int group) {
  const int first_row = S::kTakeTurns ? 0 : 64 * group, channel = panel * S::kWidth;
  TileScheduler<S::kRows> jobs(p);
  await_earlier_kernels();
  if (const int i = threadIdx.x - kWarpgroup; i < S::kWidth)
    shared.scale[i] = p.packed.scale[channel + i], shared.shift[i] = p.packed.shift[channel + i];
  cutlass::arch::NamedBarrier::sync(2 * kWarpgroup, 0);

  float sums[S::kSlabs][S::kWidth / 2];
  typename S::Stages::Turn turn;
  for (int round = 0; !jobs.done(); ++round) {
    const Job job = jobs.take(p);
    const int stages = p.stages_of<kStageChunks>(p.offsets_of(job.entry));
    if (S::kTakeTurns && round % 2 != group) {
      turn.advance(stages);
      continue;
    }
    Slab slabs[S::kSlabs];
#pragma unroll
    for (int i = 0; i < S::kSlabs; ++i) {
      const int place = job.first_place + first_row + 64 * i + threadIdx.x / 32 % 4 * 16;
      slabs[i] = Slab(p, place, jobs.used_rows);
    }
    const auto take_turn = [&] {
      if constexpr (S::kTakeTurns) Barrier::wait(shared.turns + group, (round - 1) >> 1 & 1);
      multiply_job<S>(shared.stages, turn, stages, first_row, sums, [&] {
        if (S::kTakeTurns && threadIdx.x % 32 == 0) Barrier::arrive(shared.turns + 1 - group);
      });
    };
    if constexpr (Sums) {
      constexpr int kAtOnce = S::kWidth == 128 ? 64 : S::kWidth;
      SummingEpilogue<T, S::kWidth>(p, slabs, channel).prefetch();
      take_turn();
#pragma unroll
      for (int i = 0; i < 4; ++i)  // or every address that was prefetched would be kept until now
        asm volatile("" : "+r"(slabs[i / 2].rows[i % 2]));
      const int part = job.entry.tile * Partials::kPartsOfTile + threadIdx.x / 32 % 4;
#pragma unroll
      for (int i = 0; i < S::kWidth; i += kAtOnce) {
        SummingEpilogue<T, kAtOnce>(p, slabs, channel + i)
            .store(part, shared.scale + i, shared.shift + i, sums[0] + i / 2, sums[1] + i / 2);
      }
    } else {
      if constexpr (S::kResumes) slabs[0].template resume<S::kWidth>(p, channel, sums[0]);
      take_turn();
      if (S::kResumes && p.unfinished) {
        slabs[0].template suspend<S::kWidth>(p, channel, sums[0]);
        continue;
      }
      p.look_for_nan(sums);
#pragma unroll
      for (int i = 0; i < S::kSlabs; ++i)
        slabs[i].template store<T, S::kWidth>(p, channel, shared.scale, shared.shift, sums[i]);
    }
  }
}

template <class S, bool Sums>
__global__ void __launch_bounds__(S::kBoundThreads, 1)
    convolve_sm90(const __grid_constant__ ImplicitGemm p) {
  auto& shared = shared_memory<typename S::Shared>();
  shared.stages.initialise(32 + 1, sizeof(T) == 4 ? 2 * kWarpgroup : S::kTakeTurns ? 4 : 8);
  shared.segments.initialise(32 + 1, 32 * kGatherWarps);
  if (threadIdx.x == 0) Barrier::init(shared.turns, 4), Barrier::init(shared.turns + 1, 4);
  if (threadIdx.x < S::kRows) shared.absent[threadIdx.x] = -1;
  publish_barriers();

  const int panel = blockIdx.x % p.packed.count, warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<S::kGatherRegisters>();
    warp < kGatherWarps ? gather<S>(p, shared, panel, warp) : fetch_sources<S>(p, shared);
    await_all_copies();
  } else {
    cutlass::arch::warpgroup_reg_alloc<S::kMultiplyRegisters>();
    multiply<S, Sums>(p, shared, panel, warp / 4 - 1);
  }
}

template <int Rows, int Width, int Time>
struct Choice {
  using S = Shape<Rows, Width>;
  static constexpr JobShape kShape{Rows, Width, Time, !S::kLeavesRoom};

  static void launch_if(JobShape shape, ImplicitGemm p, Stream stream) {
    if (shape.rows != Rows || shape.width != Width) return;
    if (Rows < kTileRows || p.packed.count > 1 || !count_shares(stream)) p.tiles.shares = nullptr;
    const int jobs = ceil_div(p.rows.capacity, kTileRows) * (kTileRows / Rows);
    const int sharing = std::clamp(device_info(stream).multiprocessors / p.packed.count, 1, jobs);
    Launch blocks =
        Launch{sharing * p.packed.count, kThreads, stream, sizeof(typename S::Shared)}.early();
    if (S::kLeavesRoom) blocks.shared_in_all = device_info(stream).shared_bytes;
    if constexpr (sizeof(T) == 2 && kShape.can_sum()) {
      if (p.partials.sums) return launch<convolve_sm90<S, true>>(blocks, p);
    }
    launch<convolve_sm90<S, false>>(blocks, p);
  }
};

using Choices = std::conditional_t<
    sizeof(T) == 2,
    std::tuple<Choice<128, 32, 200>, Choice<128, 64, 260>, Choice<128, 96, 320>,
               Choice<128, 128, 370>, Choice<128, 256, 660>, Choice<64, 64, 160>,
               Choice<64, 128, 230>>,
    std::conditional_t<kProduct == Product::kTf32,
                       std::tuple<Choice<128, 32, 250>, Choice<128, 64, 300>, Choice<128, 96, 360>,
                                  Choice<128, 128, 410>, Choice<128, 256, 680>>,
                       std::tuple<Choice<128, 32, 550>, Choice<128, 64, 700>, Choice<128, 96, 850>,
                                  Choice<128, 128, 1050>>>>;

}  // namespace

template <Product P>
std::vector<JobShape> Sm90<P>::shapes() {
  return std::apply([](auto... choice) { return std::vector{choice.kShape...}; }, Choices{});
}

template <Product P>
void Sm90<P>::launch(const ImplicitGemm& problem, JobShape shape, Stream stream) {
  std::apply([&](auto... choice) { (choice.launch_if(shape, problem, stream), ...); }, Choices{});
}

template struct Sm90<kProduct>;

}  // namespace sparseconv
