// Chooses a convolution's algorithm, and gives its kernels rows of whole 16-byte chunks.
#include <string>

#include "common/elementwise.h"
#include "cuda/packed.cuh"
#include "cuda/partials.cuh"

namespace sparseconv {
namespace {

// Sorting a map's rows pays for itself from about this many multiply-adds, counting empty ones.
constexpr double kWorthSorting = 0x1p34;
// Pair lists take 8 bytes for each row and offset, so a large kernel's are made a few at a time.
constexpr int kMostListed = 32;
// A kernel too large to sort multiplies every absent neighbour. Past this many weights an offset,
// gather-GEMM-scatter is faster.
constexpr int64_t kWidestUnsorted = 256 * 256;

int chunk_of(DType dtype) { return 16 / size_of(dtype); }

Matrix in_chunks(Matrix matrix, Context& context) {
  return padded(matrix, chunk_of(matrix.dtype), matrix.dtype, context);
}

bool is_implicit(const Convolution& c, Settings settings) {
  const DType dtype = c.feats.dtype;
  const bool possible = settings.target >= 80 && dtype != DType::kFloat64;
  if (settings.algorithm == Algorithm::kImplicitGemm && !possible) {
    constexpr const char* kNames[] = {"float16", "bfloat16", "float32", "float64"};
    throw std::invalid_argument(
        "the implicit GEMM needs an Ampere or later GPU and no float64; got " +
        std::string(kNames[int(dtype)]) + " on sm_" + std::to_string(settings.target));
  }
  if (settings.algorithm != Algorithm::kAuto) return settings.algorithm == Algorithm::kImplicitGemm;
  return possible && (c.weight.offsets <= kMaxSortedOffsets ||
                      int64_t(c.weight.in) * c.weight.out <= kWidestUnsorted);
}

void run_implicit(Convolution c, Packing packing, Context& context) {
  if (!packing.runs) return implicit_gemm(c, packing, context);
  const DType dtype = c.out.dtype;
  c.feats = padded(c.feats, input_step(c, context.settings), dtype, context);
  if (Floats& residual = c.epilogue.residual; residual.data)
    residual = padded({residual, c.out.rows, c.out.cols, c.out.count}, 8, dtype, context);
  const Result out(c.out, 8, dtype, context);
  c.out = out;
  implicit_gemm(c, packing, context);
  out.finish(context);
}

void run_scattered(const Convolution& c, Packing packing, Context& context) {
  const DType dtype = c.feats.dtype;
  const int in = round_up(c.weight.in, chunk_of(dtype));
  const int out = round_up(c.weight.out, chunk_of(dtype));
  const Matrix weight = packing.memory.matrix({nullptr, c.weight.offsets * in}, out, dtype);
  if (packing.packs) weights_to_matrix(c.weight, in, 1, weight, context);
  if (!packing.runs) return;
  const Matrix feats = in_chunks(c.feats, context);
  const Result sums(c.out, chunk_of(dtype), accumulator(dtype), context);
  gather_gemm_scatter(feats, weight, c.map.links, c.map.pairs, sums, context);
  finish_sums(sums, 1, c.epilogue, c.out, context);
}

}  // namespace

void linear(Matrix feats, Floats weight, bool out_first, Floats bias, Matrix out,
            Context& context) {
  int32_t* table = context.take<int32_t>(out.rows);
  number_rows(out.used(), table, context);
  Convolution c{feats};
  c.weight = {
      weight, 1, feats.cols, out.cols, 0, out_first ? 1 : out.cols, out_first ? feats.cols : 1};
  c.map.links = {table, out.used(), 1};
  c.epilogue.bias = bias, c.out = out;
  run_implicit(c, {context, true, true}, context);
}

size_t view_bytes(Links links, View view) {
  return view == View::kPairs ? pairs_bytes(links) : tiles_bytes(links, view);
}

void make_view(Links links, View view, Bytes buffer, Context& context) {
  if (view != View::kPairs) return sort_tiles(links, view, buffer, context);
  if (!context.is_dry) list_pairs(links, buffer, context.stream);
}

namespace gemm {

View view_for(const Convolution& c, Settings settings) {
  if (!is_implicit(c, settings)) return View::kPairs;
  const auto [offsets, rows] = std::pair(c.weight.offsets, c.map.links.rows.capacity);
  if (!rows || offsets == 1 || offsets > kMaxSortedOffsets || is_narrow(c, settings))
    return View::kNone;
  if (goes_by_halves(c, settings)) return View::kHalves;
  // Where each offset fills whole MMAs, skipping one changes no bit. Only then may the choice
  // depend on the number of rows, and not if they are summed by tile, or in true fp32.
  const bool is_seldom_shared = c.feats.rows != c.out.rows;  // as a map between two grids is
  const bool optional = (offsets <= 8 || is_seldom_shared) && c.weight.groups == 1 &&
                        !c.sums.partials.data && c.weight.in * size_of(c.feats.dtype) % 32 == 0 &&
                        product_of(c.feats.dtype, settings) != Product::kFloat32;
  const bool pays = double(rows) * offsets * c.weight.in * c.weight.out >= kWorthSorting;
  return !optional || pays ? View::kTiles : View::kNone;
}

size_t partials_bytes(const Convolution& c, Settings settings) {
  const bool fits = size_of(c.out.dtype) == 2 && c.out.cols % 8 == 0 && c.out.cols <= kWidestSummed;
  return fits && c.weight.groups == 1 && is_implicit(c, settings) ? bytes_of<Partials>(c.out) : 0;
}

bool reads_two_parts(const Convolution& c, Settings settings) {
  const DType dtype = c.feats.dtype;
  const int step = channel_step(product_of(dtype, settings));
  return is_implicit(c, settings) && suits(c.feats, step, dtype) && suits(c.more, step, dtype);
}

bool reads_cells(const Convolution& c, int size, Settings settings) {
  return is_implicit(c, settings) && is_narrow(c, settings) && size == kSizeReadInCells;
}

bool takes_groups(const Convolution& c, Settings settings) { return is_implicit(c, settings); }

void convolve(Convolution c, Packing packing, Context& context) {
  if (is_implicit(c, context.settings)) return run_implicit(c, packing, context);
  run_scattered(c, packing, context);
}

}  // namespace gemm

View view_for_gradient(Weights out) {
  return out.offsets <= kMostListed ? View::kPairs : View::kNone;
}

void weight_gradient(Normalised feats, Normalised more, Matrix grad, Map map, Weights out,
                     Context& context) {
  if (map.links.mirrored) out = out.mirrored();
  if (!gradient_reads_parts(feats, more, context.settings))
    feats = {in_chunks(joined(feats, more, context), context)}, more = {};
  grad = in_chunks(grad, context);
  if (out.offsets <= kMostListed)
    return multiply_pairs(feats, more, grad, map.links, map.pairs, out, context);
  for (int first = 0; first < out.offsets; first += kMostListed) {
    const Arena::Scope scope(context);
    const Links some = some_offsets(map.links, first, std::min(out.offsets - first, kMostListed));
    const Bytes pairs = context.bytes(pairs_bytes(some));
    make_view(some, View::kPairs, pairs, context);
    multiply_pairs(feats, more, grad, some, pairs, out.some_offsets(first, some.offsets), context);
  }
}

}  // namespace sparseconv
