// What the CUDA module has beyond common/ops.h.
//
// Feature matrices start on a 16-byte boundary, and convolutions need each row to as well.
// A function named `x_bytes` gives the size of the buffer that `x` fills. One that returns a
// Shortfall finds the size of its workspace itself, which saves a call on the hot path.
#pragma once

#include <optional>
#include <string>

#include "common/ops.h"

namespace sparseconv {

constexpr int kMaxDevices = 64;

// Zero if the work was queued. Otherwise nothing was done, and this many bytes are needed.
using Shortfall = size_t;

struct DeviceInfo {
  int target;  // whose code the device runs: 75, 80 or 90
  int multiprocessors;
};

DeviceInfo device_info(Stream stream);
int device_count();
int current_device();
void set_device(int device);

// The handle of a new stream on the device of `beside`, which is never destroyed.
uintptr_t new_stream(int priority, Stream beside);

// How products are computed. Kernels for an older target also run on a newer one.
struct Math {
  int target;
  bool tf32;
};

// Gather-GEMM-scatter, on each offset's list of pairs

size_t pairs_bytes(Links links);
void list_pairs(Links links, Bytes pairs, Stream stream);

// `weight` is contiguous and of the features' type; `sums` is fp32 or fp64, and is overwritten.
void gather_gemm_scatter(Matrix feats, Weights weight, Links links, Bytes pairs, Matrix sums,
                         Math math, Stream stream);

// `out` may have fewer columns than `sums`.
void apply_epilogue(Matrix sums, Links links, Epilogue epilogue, Matrix out, Stream stream);

// `out` is contiguous, and may have fewer channels than the padded operands.
Shortfall weight_gradient(Matrix feats, Matrix grad, Links links, Bytes pairs, Weights out,
                          Math math, Bytes workspace, Stream stream);

// Implicit GEMM, on tiles of output rows

constexpr int kMaxSortedOffsets = 32;

size_t tiles_bytes(Links links);
Shortfall sort_tiles(Links links, Bytes tiles, Bytes workspace, Stream stream);

// How many output channels a block computes. The packed weights depend on it; results do not.
int tile_width(Links links, int channels, Math math, Stream stream);

// Any input channels that `feats` lacks are in `more_feats`.
// First rounds and packs the weights, bias and norm into `packed`, unless it `is_packed` already.
// `out` and the residual are padded to a multiple of 8 columns. Without `tiles`, rows keep their
// order and no offset is skipped.
Shortfall implicit_gemm(Matrix feats, Floats more_feats, Weights weight, Links links, Bytes tiles,
                        Epilogue epilogue, Matrix out, Math math, bool is_packed, Bytes packed,
                        Stream stream);

// Batch norm in training, with a residual and a ReLU. `statistics` is fp32 [4, C].

// `norm` holds the running statistics, which are updated, or nulls. `batches` is counted up, and
// sets the momentum where none is given.
Shortfall batch_norm(Matrix feats, Norm norm, Ptr<int64_t> batches, std::optional<double> momentum,
                     Floats residual, bool relu, Floats out, Ptr<float> statistics, Bytes workspace,
                     Stream stream);

void normalise_again(Matrix feats, Ptr<const float> statistics, bool relu, Floats out,
                     Stream stream);

// `out` is needed only where there was both a residual and a ReLU.
Shortfall batch_norm_backward(Matrix feats, Floats out, Floats grad, Ptr<const float> statistics,
                              bool relu, Floats for_feats, Ptr<float> for_weight,
                              Ptr<float> for_bias, Floats for_residual, Bytes workspace,
                              Stream stream);

}  // namespace sparseconv
