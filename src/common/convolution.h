// The unit: a convolution with its epilogue, in any groups and types, and its weight gradient.
// Eager calls and programs both end here. sparseconv/backends/contract.py defines the results.
#pragma once

#include "common/context.h"

namespace sparseconv {

// What a GPU derives from a kernel map, once for all the layers that use it: sorted tiles of
// output rows, a list of pairs for each offset, or such tiles for each half of the offsets.
enum class View : int { kNone, kTiles, kPairs, kHalves };

struct CellMap;  // see octree.h

struct Map {
  Links links;
  Bytes tiles, pairs, halves;
  const CellMap* in_cells = nullptr;  // in place of the table, for a layer that `reads_cells`

  Bytes& operator[](View view) {
    return view == View::kTiles ? tiles : view == View::kHalves ? halves : pairs;
  }
};

// What an epilogue needs to take the sums of a batch norm that reads its result. If that result is
// the gradient of the norm's output, it is also taken back through the norm's ReLU.
struct NormSums {
  Bytes partials;                 // without them, it takes none
  Floats feats, out, statistics;  // for a gradient, as in `batch_norm_backward`
  bool relu = false;
};

struct Convolution {
  Matrix feats, more;  // side by side they are the input; `more` may have no columns
  Weights weight;
  Map map;
  Epilogue epilogue;
  Matrix out;
  NormSums sums;
};

// Kernels read the weights, bias and norm in a packed form, which a call takes from `memory`.
// Packing and running may be separate calls, so that constant weights are packed once.
struct Packing {
  Arena& memory;
  bool packs, runs;
};

// The input of a weight gradient. With `statistics`, it is what a batch norm read, and the kernel
// makes that norm's result again as it multiplies.
struct Normalised : Matrix {
  Floats statistics;  // as `batch_norm` found them
  bool relu = false;
};

View view_for(const Convolution& convolution, Settings settings);
size_t partials_bytes(const Convolution& convolution, Settings settings);  // zero if it takes none
// Whether it needs no table where its map can be a `CellMap` of that size.
bool reads_cells(const Convolution& convolution, int size, Settings settings);
void convolve(Convolution convolution, Packing packing, Context& context);

// Each of cpu/ and cuda/ implements the rest.

// `out` is the gradient of the weights, with the offsets mirrored if the map's are. `more` is as in
// `Convolution`.
View view_for_gradient(Weights out);
// Whether it reads both where they lie. Only then may they have statistics.
bool gradient_reads_parts(Matrix feats, Matrix more, Settings settings);
void weight_gradient(Normalised feats, Normalised more, Matrix grad, Map map, Weights out,
                     Context& context);

size_t view_bytes(Links links, View view);
void make_view(Links links, View view, Bytes buffer, Context& context);

// `convolve` by matrix products, for one group unless the device `takes_groups`.
namespace gemm {

View view_for(const Convolution& convolution, Settings settings);
size_t partials_bytes(const Convolution& convolution, Settings settings);
bool reads_two_parts(const Convolution& convolution, Settings settings);
bool reads_cells(const Convolution& convolution, int size, Settings settings);
bool takes_groups(const Convolution& convolution, Settings settings);
void convolve(Convolution convolution, Packing packing, Context& context);

}  // namespace gemm
}  // namespace sparseconv
