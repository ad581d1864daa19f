// The implicit GEMM on mma.sync, for the product SC_PRODUCT.
//
// A block has one job. All its warps gather, and each multiplies 32 rows by up to 64 channels.
// Stages are short, so that two blocks of the widest fit in the 99 KB of a consumer card. Where a
// slab of 16 rows has no neighbour, it is neither gathered nor multiplied.
#include <cute/arch/mma_sm80.hpp>

#include "cuda/epilogue.cuh"

namespace sparseconv {
namespace {

constexpr Product kProduct = Product::SC_PRODUCT;
constexpr bool kSplit = kProduct == Product::kFloat32;
constexpr int kStages = 3, kStageChunks = 4, kSlabs = kTileRows / 16;

using Instruction = std::conditional_t<
    kProduct == Product::kTf32, cute::SM80_16x8x8_F32TF32TF32F32_TN,
    std::conditional_t<kProduct == Product::kFloat16, cute::SM80_16x8x16_F32F16F16F32_TN,
                       cute::SM80_16x8x16_F32BF16BF16F32_TN>>;

__device__ void mma(float* d, const uint32_t* a, const uint32_t* b) {
  Instruction::fma(d[0], d[1], d[2], d[3], a[0], a[1], a[2], a[3], b[0], b[1], d[0], d[1], d[2],
                   d[3]);
}

template <int Width, int Across>
struct Shape {
  static constexpr int kWidth = Width, kWarpWidth = Width / Across, kWarps = 4 * Across;
  static constexpr int kThreads = 32 * kWarps, kBlocks = Across == 1 ? 3 : 2;
  static constexpr int kVectors = vectors_of_chunk(kProduct, Width);
  static constexpr int kGathered = ceil_div(kSlabs, kWarps);  // slabs for each warp

  struct Stage {
    uint4 feats[kTileRows * kStageChunks], weights[kStageChunks * (kVectors + 2)];
    alignas(16) uint8_t present[kSlabs];  // a bit for each two chunks

    // The swizzle and the padding spread accesses over the banks.
    __device__ uint4* chunk(int row, int index) {
      return feats + row * kStageChunks + (index ^ row / 2 % kStageChunks);
    }
    __device__ uint4* weights_of(int index) {
      return weights + index * kVectors + (kSplit ? index / 2 * 4 : index * 2);
    }
  };
};

// What a thread copies for a stage: one chunk of two rows in each of its warp's slabs.
template <class S>
struct Fetch {
  int sources[S::kGathered][2], chunk, weight_chunk;
};

// Walks the reduction axis, and loads the row numbers.
template <class S>
class Fetcher {
 public:
  __device__ Fetcher(const ImplicitGemm& p, TileEntry entry, int used_rows)
      : offsets_(p.offsets_of(entry)),
        own_offset_(p.offset_of(entry, threadIdx.x % 32)),
        place_(entry.tile * kTileRows + threadIdx.x / 32 * 16 + threadIdx.x % 32 / kStageChunks),
        end_(min(used_rows, (entry.tile + 1) * kTileRows)),
        nth_(threadIdx.x % kStageChunks / p.packed.row_chunks),
        chunk_(threadIdx.x % kStageChunks % p.packed.row_chunks),
        whole_(kStageChunks / p.packed.row_chunks),
        rest_(kStageChunks % p.packed.row_chunks) {}

  __device__ Fetch<S> next(const ImplicitGemm& p) {
    const bool real = nth_ < offsets_;
    const int listed = __shfl_sync(kAllLanes, own_offset_, nth_),
              k = p.tiles.schedule ? listed : nth_;
    const int zeros = p.packed.chunks - kZeroChunks + threadIdx.x % kStageChunks;
    Fetch<S> fetch{{}, chunk_, real ? k * p.packed.row_chunks + chunk_ : zeros};
    const int32_t* sources = p.tiles.sources + k * p.tiles.pitch + place_;
#pragma unroll
    for (int i = 0; i < 2 * S::kGathered; ++i) {
      const int down = i / 2 * 16 * S::kWarps + i % 2 * 8;
      fetch.sources[i / 2][i % 2] = real && place_ + down < end_ ? __ldg(sources + down) : -1;
    }
    nth_ += whole_, chunk_ += rest_;
    if (chunk_ >= p.packed.row_chunks) ++nth_, chunk_ -= p.packed.row_chunks;
    return fetch;
  }

 private:
  int offsets_, own_offset_, place_, end_, nth_, chunk_, whole_, rest_;
};

template <class S>
__device__ void gather(const ImplicitGemm& p, const Fetch<S>& fetch, int first_chunk,
                       const uint4* weights, typename S::Stage& stage) {
  const int lane = threadIdx.x % 32, column = lane % kStageChunks;
  const Column from(p, first_chunk + fetch.chunk);
#pragma unroll
  for (int i = 0; i < S::kGathered; ++i) {
    const int slab = threadIdx.x / 32 + i * S::kWarps;
    if (slab >= kSlabs) break;
    const unsigned lanes =
        __ballot_sync(kAllLanes, (fetch.sources[i][0] & fetch.sources[i][1]) >= 0);
    if (lane == 0) stage.present[slab] = bool(lanes & 0x33333333) | bool(lanes & 0xCCCCCCCC) << 1;
    if (!lanes) continue;
    const uint32_t target =
        cute::cast_smem_ptr_to_uint(stage.chunk(16 * slab + lane / kStageChunks, column));
    copy_chunk(target, from.start, fetch.sources[i][0], from.pitch);
    copy_chunk(target + 8 * kStageChunks * kChunkBytes, from.start, fetch.sources[i][1],
               from.pitch);
  }
  constexpr int kAtOnce = S::kThreads / kStageChunks;
  const int first = threadIdx.x / kStageChunks;
  const uint4* source = weights + int64_t(fetch.weight_chunk) * S::kVectors + first;
#pragma unroll
  for (int n = 0; n < S::kVectors; n += kAtOnce) {
    if (n + kAtOnce <= S::kVectors || first + n < S::kVectors)
      copy_vector(stage.weights_of(column) + first + n, source + n);
  }
}

template <class S>
__device__ void multiply(typename S::Stage& stage, int first_row, int first_column,
                         float (&sums)[2][S::kWarpWidth / 2]) {
  const int lane = threadIdx.x % 32, column = first_column + lane / 16 * 8 + lane % 8;
  const unsigned present = reinterpret_cast<const uint16_t*>(stage.present)[first_row / 32];
  const auto load_feats = [&](int slab, int step, uint32_t* fragment) {
    load_matrices(stage.chunk(first_row + 16 * slab + lane % 16, 2 * step + lane / 16), fragment);
  };
  if constexpr (kSplit) {
    if (!present) return;
    uint32_t b[kParts][S::kWarpWidth / 16][4];
#pragma unroll
    for (int i = 0; i < kParts * S::kWarpWidth / 16; ++i) {
      const int part = i % kParts, n = i / kParts;
      load_matrices(stage.weights_of(lane / 8 % 2 * 2) + part * S::kWidth + 16 * n + column,
                    b[part][n]);
    }
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      if (!(present >> 8 * slab & 3)) continue;
      uint32_t floats[2][4], a[kParts][4];
      load_feats(slab, 0, floats[0]), load_feats(slab, 1, floats[1]);
      split_fragments(floats, a);
      float own[S::kWarpWidth / 2] = {};
#pragma unroll
      for (int term = 0; term < kTerms; ++term) {
#pragma unroll
        for (int n = 0; n < S::kWarpWidth / 8; ++n)
          mma(own + 4 * n, a[left_part(term)], b[right_part(term)][n / 2] + n % 2 * 2);
      }
#pragma unroll
      for (int i = 0; i < S::kWarpWidth / 2; ++i) sums[slab][i] += own[i];
    }
  } else {
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      if (!(present >> step & 0x101)) continue;
      uint32_t a[2][4], b[S::kWarpWidth / 16][4];
      load_feats(0, step, a[0]), load_feats(1, step, a[1]);
#pragma unroll
      for (int n = 0; n < S::kWarpWidth / 16; ++n)
        load_matrices(stage.weights_of(2 * step + lane / 8 % 2) + 16 * n + column, b[n]);
#pragma unroll
      for (int slab = 0; slab < 2; ++slab) {
        if (!(present >> (8 * slab + step) & 1)) continue;
        if constexpr (kProduct == Product::kTf32) round_to_tf32(a[slab]);
#pragma unroll
        for (int n = 0; n < S::kWarpWidth / 8; ++n)
          mma(sums[slab] + 4 * n, a[slab], b[n / 2] + n % 2 * 2);
      }
    }
  }
}

template <class S>
__global__ void __launch_bounds__(S::kThreads, S::kBlocks) convolve_sm80(const ImplicitGemm p) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) std::byte memory[];
  auto* ring = reinterpret_cast<typename S::Stage*>(memory);
  const int used_rows = p.rows.size(), panel = blockIdx.x % p.packed.count;
  if (blockIdx.x / p.packed.count >= ceil_div(used_rows, kTileRows)) return;
  const TileEntry entry = p.tile(blockIdx.x / p.packed.count);
  const int stages = p.stages_of<kStageChunks>(p.offsets_of(entry));
  const int first_chunk = p.packed.first_chunk(panel), warp = threadIdx.x / 32;
  const int first_row = warp % 4 * 32, first_column = warp / 4 * S::kWarpWidth;
  const uint4* weights = p.packed.of_panel(panel);

  // Row numbers are loaded three stages before their features, and those two before their products.
  Fetcher<S> fetcher(p, entry, used_rows);
  Fetch<S> fetches[kStages];
#pragma unroll
  for (Fetch<S>& fetch : fetches) fetch = fetcher.next(p);
  float sums[2][S::kWarpWidth / 2] = {};
  for (int ahead = 0; ahead < stages + kStages - 1;) {
#pragma unroll
    for (int slot = 0; slot < kStages; ++slot, ++ahead) {
      cutlass::arch::cp_async_wait<kStages - 2>();
      __syncthreads();
      if (ahead < stages) {
        gather<S>(p, fetches[slot], first_chunk, weights, ring[slot]);
        fetches[slot] = fetcher.next(p);
      }
      cutlass::arch::cp_async_fence();
      if (unsigned(ahead - (kStages - 1)) < stages)
        multiply<S>(ring[(slot + 1) % kStages], first_row, first_column, sums);
    }
  }
  const int channel = panel * S::kWidth + first_column;
#pragma unroll
  for (int slab = 0; slab < 2; ++slab) {
    Slab(p, entry.tile * kTileRows + first_row + 16 * slab, used_rows)
        .store<Value<kProduct>, S::kWarpWidth>(p, channel, p.packed.scale + channel,
                                               p.packed.shift + channel, sums[slab]);
  }
#else
  __trap();
#endif
}

template <int Width, int Across, int Time>
struct Choice {
  static constexpr JobShape kShape{kTileRows, Width, Time};

  static void launch_if(JobShape shape, const ImplicitGemm& p, Stream stream) {
    if (shape.width != Width) return;
    using S = Shape<Width, Across>;
    constexpr size_t kBytes = kStages * sizeof(typename S::Stage);
    static_assert(S::kBlocks * (kBytes + 1024) <= kLeastSharedBytes);
    Launch jobs{ceil_div(p.rows.capacity, kTileRows) * p.packed.count, S::kThreads, stream, kBytes};
    jobs.shared_in_all = kLeastSharedBytes;
    launch<convolve_sm80<S>>(jobs, p);
  }
};

using Choices = std::conditional_t<
    kSplit, std::tuple<Choice<32, 1, 700>, Choice<64, 2, 1100>>,
    std::tuple<Choice<32, 1, 260>, Choice<64, 2, 380>, Choice<96, 3, 520>, Choice<128, 2, 560>>>;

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
