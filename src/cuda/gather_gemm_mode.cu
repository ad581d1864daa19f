// CUTLASS's gathering main loop and scattering epilogue, for the mode SC_MODE.
//
// Its device-level GEMM takes sizes on the host. These kernels wrap the block-level parts
// instead, and read their sizes from device memory.
#include <cutlass/epilogue/thread/linear_combination.h>
#include <cutlass/gemm/kernel/default_gemm.h>
#include <cutlass/gemm/threadblock/threadblock_swizzle.h>

#include <algorithm>

#include "cuda/gather_gemm.h"

namespace sparseconv {
namespace {

namespace arch = cutlass::arch;
using cutlass::gemm::GemmShape;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

template <class T, class Arch_, class Instruction_, int Depth, int Stages>
struct TensorCores {
  using Element = T;
  using Sum = float;
  using Arch = Arch_;
  using Class = arch::OpClassTensorOp;
  using Instruction = Instruction_;
  static constexpr int kDepth = Depth, kStages = Stages, kLoad = 16 / sizeof(T), kStore = 4;
  static constexpr int kWideWarp = 64;
};

template <class T>
struct Fma {
  using Element = T;
  using Sum = T;
  using Arch = arch::Sm50;
  using Class = arch::OpClassSimt;
  using Instruction = GemmShape<1, 1, 1>;
  static constexpr int kDepth = 8, kStages = 2, kLoad = 1, kStore = 1, kWideWarp = 32;
};

// In the order of Mode.
using Config = std::tuple_element_t<
    int(Mode::SC_MODE),
    std::tuple<TensorCores<cutlass::half_t, arch::Sm80, GemmShape<16, 8, 16>, 32, 4>,
               TensorCores<cutlass::half_t, arch::Sm75, GemmShape<16, 8, 8>, 32, 2>,
               TensorCores<cutlass::bfloat16_t, arch::Sm80, GemmShape<16, 8, 16>, 32, 4>,
               TensorCores<float, arch::Sm80, GemmShape<16, 8, 8>, 16, 4>, Fma<float>,
               Fma<double>>>;
using Element = Config::Element;
using Sum = Config::Sum;
using Scale = cutlass::epilogue::thread::LinearCombination<Sum, Config::kStore, Sum, Sum>;

// A square tile. For the weight gradient, A is transposed and both operands are gathered.
template <int Size, bool Gradient>
using Gemm = typename cutlass::gemm::kernel::DefaultGemm<
    Element, std::conditional_t<Gradient, ColumnMajor, RowMajor>, Config::kLoad, Element, RowMajor,
    Config::kLoad, Sum, RowMajor, Sum, Config::Class, Config::Arch,
    GemmShape<Size, Size, Config::kDepth>,
    GemmShape<Size == 64 ? 32 : Config::kWideWarp, Size / 2, Config::kDepth>, Config::Instruction,
    Scale, cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<>, Config::kStages, false,
    arch::OpMultiplyAdd, cutlass::gemm::SharedMemoryClearOption::kNone, true, Gradient,
    !Gradient>::GemmKernel;

struct Operand {
  const void* data;
  int pitch;
  const int32_t* rows;  // null where it is not gathered or scattered
};

// One tile of d = a @ b + beta * d.
template <class Kernel>
__device__ void multiply_tile(cutlass::gemm::GemmCoord size, int m, int n, Operand a, Operand b,
                              Operand d, Sum beta) {
#ifdef __CUDA_ARCH__
  if constexpr (__CUDA_ARCH__ >= 10 * Config::Arch::kMinComputeCapability) {
    using Mma = typename Kernel::Mma;
    using Output = typename Kernel::Epilogue::OutputTileIterator;
    extern __shared__ __align__(16) std::byte memory[];
    auto& shared = *reinterpret_cast<typename Kernel::SharedStorage*>(memory);
    const int thread = threadIdx.x, warp = __shfl_sync(kAllLanes, thread / 32, 0);

    const typename Mma::IteratorA::Params a_params{typename Mma::IteratorA::Layout(a.pitch)};
    const typename Mma::IteratorB::Params b_params{RowMajor(b.pitch)};
    typename Mma::IteratorA a_tile(a_params, (Element*)a.data, size.mk(), thread, {m, 0}, a.rows);
    typename Mma::IteratorB b_tile(b_params, (Element*)b.data, size.kn(), thread, {0, n}, b.rows);
    typename Mma::FragmentC sums;
    sums.clear();
    Mma mma(shared.main_loop, thread, warp, thread % 32);
    mma(ceil_div(size.k(), Config::kDepth), sums, a_tile, b_tile, sums);
    __syncthreads();

    typename Output::Params d_params{RowMajor(d.pitch)};
    // CUTLASS 4.2 adds these to scattered loads, though not to scattered stores.
    if (d.rows) d_params.increment_group = d_params.increment_cluster = 0;
    Output d_tile(d_params, (Sum*)d.data, size.mn(), thread, {m, n}, d.rows);
    typename Kernel::Epilogue epilogue(shared.epilogue, thread, warp, thread % 32);
    epilogue(Scale({Sum(1), beta}), d_tile, sums, d_tile);
    __syncthreads();
  } else {
    __trap();
  }
#endif
}

// No output row stands twice in an offset's list, so the scatter needs no atomics.
template <int Size>
__global__ void __launch_bounds__(Gemm<Size, false>::kThreadCount) scatter_tiles(ScatterProblem p) {
  const int count = *p.count, in = p.feats.cols, out = p.sums.cols;
  for (int m = blockIdx.x * Size; m < count; m += gridDim.x * Size) {
    multiply_tile<Gemm<Size, false>>({count, out, in}, m, blockIdx.y * Size,
                                     {p.feats.data, in, p.inputs}, {p.weight, out, nullptr},
                                     {p.sums.data, out, p.outputs}, 1);
  }
}

template <int Size>
__global__ void __launch_bounds__(Gemm<Size, true>::kThreadCount)
    gradient_tiles(GradientProblem p) {
  const int in = p.feats.cols, out = p.grad.cols;
  const int2 corner = p.corner(blockIdx.x);
  const Slice slice = p.slice();
  if (!slice.parts) return;
  const int first = int64_t(slice.count) * slice.part / slice.parts;
  const int end = int64_t(slice.count) * (slice.part + 1) / slice.parts;
  multiply_tile<Gemm<Size, true>>({in, out, end - first}, corner.x, corner.y,
                                  {p.feats.data, in, slice.inputs + first},
                                  {p.grad.data, out, slice.outputs + first},
                                  {p.partial<Sum>(blockIdx.y, corner.x), p.pitch(), nullptr}, 0);
}

template <class Kernel>
Launch blocks_of(dim3 grid, Stream stream) {
  return {grid, Kernel::kThreadCount, stream, sizeof(typename Kernel::SharedStorage)};
}

template <int Size>
void launch_scatter(const ScatterProblem& p, Stream stream) {
  const int64_t enough = 8 * device_info(stream).multiprocessors;
  const dim3 grid(std::min(ceil_div(p.sums.rows, Size), enough), ceil_div(p.sums.cols, Size));
  launch<scatter_tiles<Size>>(blocks_of<Gemm<Size, false>>(grid, stream), p);
}

template <int Size>
void launch_gradient(const GradientProblem& p, dim3 grid, Stream stream) {
  launch<gradient_tiles<Size>>(blocks_of<Gemm<Size, true>>(grid, stream), p);
}

// A large fp64 tile would not fit in registers.
constexpr int kLarge = std::is_same_v<Element, double> ? 64 : 128;

}  // namespace

template <Mode mode>
void GatherGemm<mode>::scatter(const ScatterProblem& problem, Stream stream) {
  (problem.sums.cols > 64 ? launch_scatter<kLarge> : launch_scatter<64>)(problem, stream);
}

template <Mode mode>
GradientKernel GatherGemm<mode>::gradient(int in, int out) {
  if (in > 64 && out > 64) return {launch_gradient<kLarge>, kLarge, kLarge, 512};
  return {launch_gradient<64>, 64, 64, 1024};
}

template struct GatherGemm<Mode::SC_MODE>;

}  // namespace sparseconv
