// The implicit GEMM on mma.sync, for the product SC_PRODUCT.
//
// A block has one job. All its warps gather, and each multiplies 32 rows by some of the channels.
// Stages are short, so that two blocks of the widest fit in the 99 KB of a consumer card. Where a
// slab of 16 rows has no neighbour, it is neither gathered nor multiplied.
#include "cuda/epilogue_sums.cuh"
#include "cuda/mma_sm80.cuh"

namespace sparseconv {
namespace {

constexpr Product kProduct = Product::SC_PRODUCT;
using T = Value<kProduct>;
constexpr bool kSplit = kProduct == Product::kFloat32;
constexpr int kStageChunks = 4, kSlabs = kTileRows / 16;

template <int Width, int Across, int Stages, int Blocks>
struct Shape {
  static constexpr int kWidth = Width, kWarpWidth = Width / Across, kWarps = 4 * Across;
  static constexpr int kThreads = 32 * kWarps, kStages = Stages, kBlocks = Blocks;
  static constexpr int kVectors = vectors_of_chunk(kProduct, Width);
  static constexpr int kGathered = kSlabs / kWarps;  // slabs for each warp
  static constexpr bool kSharesRows = Across > 1;    // or else a warp multiplies those

  // A stage's features, its weights, and if warps share rows, the `Present` of each slab.
  static constexpr int kWeightsAt = kTileRows * kStageChunks * kChunkBytes;
  static constexpr int kLanesAt = kWeightsAt + kStageChunks * kVectors * kChunkBytes;
  static constexpr int kStageBytes = round_up(kLanesAt + kSharesRows * kSlabs * 4, 128);

  // The swizzle spreads accesses over the banks.
  __device__ static constexpr int chunk_at(int row, int index) {
    return (row * kStageChunks + (index ^ row / 2 % kStageChunks)) * kChunkBytes;
  }
  __device__ static constexpr int weights_at(int index) {
    return kWeightsAt + index * kVectors * kChunkBytes;
  }
};

// For each of a warp's two slabs, the lanes that copied a neighbour.
struct Present {
  unsigned lanes[2];
};

// Keeps a value in a register. The compiler would work it out again at every stage.
__device__ uint32_t kept(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// Loaded in place of a row number that is not there. The warp would wait for a conditional load.
__device__ int32_t no_row = -1;

// Where a lane's chunk of a stage lies on the reduction axis.
struct Position {
  int nth, chunk;

  __device__ explicit Position(int row_chunks)
      : nth(threadIdx.x % kStageChunks / row_chunks),
        chunk(threadIdx.x % kStageChunks % row_chunks) {}

  __device__ void advance(int row_chunks, int whole) {  // so many rows of chunks fit in a stage
    nth += whole, chunk += kStageChunks - whole * row_chunks;
    if (chunk >= row_chunks) ++nth, chunk -= row_chunks;
  }
};

// For each stage, a thread copies one chunk of two rows in each of its warp's slabs.
template <class S>
class Gatherer {
 public:
  struct Sources {
    int at[S::kGathered][2];
  };

  __device__ Gatherer(const ImplicitGemm& p, TileEntry entry, int panel, int used_rows,
                      uint32_t ring)
      : offsets_(p.offsets_of(entry)),
        own_offset_(p.offset_of(entry, threadIdx.x % 32)),
        first_chunk_(p.packed.first_chunk(panel)),
        whole_(kStageChunks / p.packed.row_chunks),
        loading_(p.packed.row_chunks),
        copying_(p.packed.row_chunks) {
    const int warp = threadIdx.x / 32,
              row = 16 * S::kGathered * warp + threadIdx.x % 32 / kStageChunks;
    const int column = threadIdx.x % kStageChunks, vector = first_vector();
    const int place = entry.tile * kTileRows + row;
    rows_left_ = kept(used_rows - place), sources_ = p.tiles.sources + place;
    weights_ = reinterpret_cast<const std::byte*>(p.packed.of_panel(panel) + vector);
    feats_target_ = kept(ring + S::chunk_at(row, column));
    weights_target_ = kept(ring + S::weights_at(threadIdx.x % 32 / 8) + vector * kChunkBytes);
    lanes_target_ = kept(ring + S::kLanesAt + 4 * warp);
  }

  __device__ Sources load_sources(const ImplicitGemm& p) {
    const int32_t* first = sources_ + int64_t(offset_at(p, loading_)) * int(p.tiles.pitch);
    Sources found;
#pragma unroll
    for (int i = 0; i < 2 * S::kGathered; ++i) {
      const int down = 8 * i;
      found.at[i / 2][i % 2] =
          __ldg(loading_.nth < offsets_ && down < rows_left_ ? first + down : &no_row);
    }
    loading_.advance(p.packed.row_chunks, whole_);
    return found;
  }

  __device__ void copy(const ImplicitGemm& p, const Sources& sources, int stage, Present& present) {
    const Column from(p, first_chunk_ + copying_.chunk);
#pragma unroll
    for (int i = 0; i < S::kGathered; ++i) {
      constexpr int kEightRows = 8 * kStageChunks * kChunkBytes;
      const unsigned lanes = __ballot_sync(kAllLanes, (sources.at[i][0] & sources.at[i][1]) >= 0);
      present.lanes[i] = lanes;
      if (S::kSharesRows && threadIdx.x % 32 == 0)
        asm volatile("st.shared.u32 [%0], %1;" ::"r"(lanes_target_ + stage), "r"(lanes));
      if (!lanes) continue;
      const uint32_t target = feats_target_ + stage + 2 * i * kEightRows;
      copy_chunk(target, from.start, sources.at[i][0], from.pitch);
      copy_chunk(target + kEightRows, from.start, sources.at[i][1], from.pitch);
    }
    constexpr int kAtOnce = S::kThreads / kStageChunks;
    const int real = offset_at(p, copying_) * p.packed.row_chunks + copying_.chunk;
    const int own = copying_.nth < offsets_ ? real : p.packed.chunks - kZeroChunks;
    const int chunk = __shfl_sync(kAllLanes, own, threadIdx.x % 32 / 8);
    const std::byte* source = weights_ + int64_t(chunk) * (S::kVectors * kChunkBytes);
#pragma unroll
    for (int n = 0; n < S::kVectors; n += kAtOnce) {
      if (n + kAtOnce <= S::kVectors || first_vector() + n < S::kVectors)
        copy_vector(weights_target_ + stage + n * kChunkBytes, source + n * kChunkBytes);
    }
    copying_.advance(p.packed.row_chunks, whole_);
  }

 private:
  // Eight adjacent lanes copy a whole cache line of one chunk's weights, which is one request.
  __device__ static int first_vector() { return threadIdx.x / 32 * 8 + threadIdx.x % 8; }

  __device__ int offset_at(const ImplicitGemm& p, Position position) const {
    const int listed = __shfl_sync(kAllLanes, own_offset_, position.nth);
    return p.tiles.schedule ? listed : position.nth;
  }

  int offsets_, own_offset_, first_chunk_, whole_, rows_left_;
  Position loading_, copying_;
  const int32_t* sources_;
  const std::byte* weights_;
  uint32_t feats_target_, weights_target_, lanes_target_;
};

// A warp's products.
template <class S>
class Multiplier {
 public:
  __device__ Multiplier(int first_row, int first_column, uint32_t ring) {
    const int lane = threadIdx.x % 32, column = first_column + lane / 16 * 8 + lane % 8;
    for (int step = 0; step < 2; ++step)
      feats_[step] = kept(ring + S::chunk_at(first_row + lane % 16, 2 * step + lane / 16));
    weights_ = kept(ring + S::weights_at(lane / 8 % 2 * (kSplit ? 2 : 1)) + column * kChunkBytes);
    lanes_ = kept(ring + S::kLanesAt + first_row / 16 * 4);
  }

  __device__ void add(int stage, Present present, float (&sums)[2][S::kWarpWidth / 2]) {
    auto& lanes = present.lanes;
    if constexpr (S::kSharesRows) {
      asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];"
                   : "=r"(lanes[0]), "=r"(lanes[1])
                   : "r"(lanes_ + stage));
    }
    const auto load_feats = [&](int slab, int step, uint32_t* fragment) {
      load_matrices(feats_[step] + stage + S::chunk_at(16 * slab, 0), fragment);
    };
    if constexpr (kSplit) {
      if (!(lanes[0] | lanes[1])) return;
      uint32_t b[kParts][S::kWarpWidth / 16][4];
#pragma unroll
      for (int i = 0; i < kParts * S::kWarpWidth / 16; ++i) {
        const int part = i % kParts, n = i / kParts;
        load_matrices(weights_ + stage + (part * S::kWidth + 16 * n) * kChunkBytes, b[part][n]);
      }
#pragma unroll
      for (int slab = 0; slab < 2; ++slab) {
        if (!lanes[slab]) continue;
        uint32_t floats[2][4], a[kParts][4];
        load_feats(slab, 0, floats[0]), load_feats(slab, 1, floats[1]);
        split_fragments(floats, a);
        float* own = steps_[slab];
#pragma unroll
        for (int term = 0; term < kTerms; ++term) {
#pragma unroll
          for (int n = 0; n < S::kWarpWidth / 8; ++n)
            mma<kProduct>(own + 4 * n, a[left_part(term)], b[right_part(term)][n / 2] + n % 2 * 2);
        }
#pragma unroll
        for (int i = 0; i < S::kWarpWidth / 2; ++i) carry(own[i], sums[slab][i]);
      }
    } else {
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const unsigned of_step = 0x33333333u << 2 * step;
        if (!((lanes[0] | lanes[1]) & of_step)) continue;
        uint32_t a[2][4], b[S::kWarpWidth / 16][4];
        load_feats(0, step, a[0]), load_feats(1, step, a[1]);
        const uint32_t weights = weights_ + stage + S::weights_at(2 * step) - S::kWeightsAt;
#pragma unroll
        for (int n = 0; n < S::kWarpWidth / 16; ++n)
          load_matrices(weights + 16 * n * kChunkBytes, b[n]);
#pragma unroll
        for (int slab = 0; slab < 2; ++slab) {
          if (!(lanes[slab] & of_step)) continue;
          if constexpr (kProduct == Product::kTf32) round_to_tf32(a[slab]);
#pragma unroll
          for (int n = 0; n < S::kWarpWidth / 8; ++n)
            mma<kProduct>(sums[slab] + 4 * n, a[slab], b[n / 2] + n % 2 * 2);
        }
      }
    }
  }

 private:
  uint32_t feats_[2], weights_, lanes_;
  float steps_[2][S::kWarpWidth / 2] = {};
};

template <class S, bool Sums>
__global__ void __launch_bounds__(S::kThreads, S::kBlocks)
    convolve_sm80(const __grid_constant__ ImplicitGemm p) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) std::byte memory[];
  const uint32_t ring = cute::cast_smem_ptr_to_uint(memory);
  const int used_rows = p.rows.size(), panel = blockIdx.x % p.packed.count;
  if (blockIdx.x / p.packed.count >= ceil_div(used_rows, kTileRows)) return;
  const TileEntry entry = p.tile(blockIdx.x / p.packed.count);
  const int stages = p.stages_of<kStageChunks>(p.offsets_of(entry)), warp = threadIdx.x / 32;
  const int first_row = warp % 4 * 32, first_column = warp / 4 * S::kWarpWidth;
  Gatherer<S> gatherer(p, entry, panel, used_rows, ring);
  Multiplier<S> multiplier(first_row, first_column, ring);

  // Row numbers are loaded a whole lap of the ring ahead, all at once: to wait for one load is to
  // wait for every later one too.
  constexpr int kStages = S::kStages;
  typename Gatherer<S>::Sources now[kStages], next[kStages];
#pragma unroll
  for (auto& sources : next) sources = gatherer.load_sources(p);
  Present present[kStages] = {};
  float sums[2][S::kWarpWidth / 2] = {};
  const int channel = panel * S::kWidth + first_column, place = entry.tile * kTileRows + first_row;
  // What the epilogue reads first, since nothing else of this block's would fill that wait.
  if (threadIdx.x % 32 == 0 && p.tiles.rows) prefetch(p.tiles.rows + place);
  if (threadIdx.x < S::kWidth / 32) {
    prefetch(p.packed.scale + channel + 32 * threadIdx.x);
    prefetch(p.packed.shift + channel + 32 * threadIdx.x);
  }
#pragma unroll 1
  for (int ahead = 0; ahead < stages + kStages - 1;) {
#pragma unroll
    for (int slot = 0; slot < kStages; ++slot) now[slot] = next[slot];
#pragma unroll
    for (int slot = 0; slot < kStages; ++slot, ++ahead) {
      cutlass::arch::cp_async_wait<kStages - 2>();
      __syncthreads();
      if (ahead < stages) gatherer.copy(p, now[slot], slot * S::kStageBytes, present[slot]);
      cutlass::arch::cp_async_fence();
      if (slot == 0) {
#pragma unroll
        for (auto& sources : next) sources = gatherer.load_sources(p);
      }
      if (unsigned(ahead - (kStages - 1)) < stages)
        multiplier.add((slot + 1) % kStages * S::kStageBytes, present[(slot + 1) % kStages], sums);
    }
  }
  const Slab slabs[] = {{p, place, used_rows}, {p, place + 16, used_rows}};
  const float *scales = p.packed.scale + channel, *shifts = p.packed.shift + channel;
  if constexpr (Sums) {
    const int part = entry.tile * Partials::kPartsOfTile + warp % 4;
#pragma unroll
    for (int i = 0; i < S::kWarpWidth; i += 32) {
      SummingEpilogue<std::enable_if_t<Sums, T>, 32>(p, slabs, channel + i)
          .store(part, scales + i, shifts + i, sums[0] + i / 2, sums[1] + i / 2);
    }
  } else {
    p.look_for_nan(sums);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      slabs[i].store<T, S::kWarpWidth>(p, channel, scales, shifts, sums[i]);
  }
#else
  __trap();
#endif
}

template <int Width, int Across, int Stages, int Blocks, int Time>
struct Choice {
  static constexpr JobShape kShape{kTileRows, Width, Time};

  static void launch_if(JobShape shape, const ImplicitGemm& p, Stream stream) {
    if (shape.width != Width) return;
    using S = Shape<Width, Across, Stages, Blocks>;
    constexpr size_t kBytes = Stages * S::kStageBytes;
    static_assert(S::kBlocks * (kBytes + 1024) <= kLeastSharedBytes);
    Launch jobs{ceil_div(p.rows.capacity, kTileRows) * p.packed.count, S::kThreads, stream, kBytes};
    jobs.shared_in_all = kLeastSharedBytes;
    if constexpr (sizeof(T) == 2) {
      if (p.partials.sums) return launch<convolve_sm80<S, true>>(jobs, p);
    }
    launch<convolve_sm80<S, false>>(jobs, p);
  }
};

using Choices =
    std::conditional_t<kSplit, std::tuple<Choice<32, 1, 2, 3, 700>, Choice<64, 1, 2, 2, 1100>>,
                       std::tuple<Choice<32, 1, 2, 4, 260>, Choice<64, 1, 2, 4, 380>,
                                  Choice<96, 1, 2, 3, 520>, Choice<128, 2, 3, 2, 560>>>;

}  // namespace

template <Product P>
std::vector<JobShape> Sm80<P>::shapes() {
  return std::apply([](auto... choice) { return std::vector{choice.kShape...}; }, Choices{});
}

template <Product P>
void Sm80<P>::launch(const ImplicitGemm& problem, JobShape shape, Stream stream) {
  std::apply([&](auto... choice) { (choice.launch_if(shape, problem, stream), ...); }, Choices{});
}

template struct Sm80<kProduct>;

}  // namespace sparseconv
