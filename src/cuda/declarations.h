// What the CUDA module has beyond common/.
//
// A function named `x_bytes` gives the size of the buffer that `x` fills.
#pragma once

#include "common/convolution.h"
#include "common/ops.h"

namespace sparseconv {

constexpr int kMaxDevices = 64;

struct DeviceInfo {
  int target;                         // whose code the device runs: 75, 80 or 90
  int multiprocessors, shared_bytes;  // the latter in each
};

DeviceInfo device_info(Stream stream);
int device_count();

// Makes `device` current, and returns what `leave_device` needs to undo that.
void* enter_device(int device);
void leave_device(void* previous) noexcept;

// The handle of a new stream on the device of `beside`, which is never destroyed.
uintptr_t new_stream(int priority, Stream beside);

inline Links some_offsets(Links links, int first, int count) {
  links.table += int64_t(first) * links.rows.capacity, links.offsets = count;
  return links;
}

// Gather-GEMM-scatter, on each offset's list of pairs

size_t pairs_bytes(Links links);
void list_pairs(Links links, Bytes pairs, Stream stream);

// `weight` is [offsets * feats.cols, sums.cols], of the features' type. `sums` is overwritten.
void gather_gemm_scatter(Matrix feats, Matrix weight, Links links, Bytes pairs, Matrix sums,
                         const Context& context);

// For at most 32 offsets. `out` may have groups, and fewer channels than the padded operands.
void multiply_pairs(Normalised feats, Normalised more, Matrix grad, Links links, Bytes pairs,
                    Weights out, Context& context);

// Implicit GEMM, on tiles of output rows

constexpr int kMaxSortedOffsets = 32;
constexpr int kSizeReadInCells = 5;  // by the kernel for narrow layers

// `view` is kTiles or kHalves.
size_t tiles_bytes(Links links, View view);
void sort_tiles(Links links, View view, Bytes tiles, Context& context);
bool goes_by_halves(const Convolution& convolution, Settings settings);
// Whether a row of its input is so short that a kernel without tiles is quicker.
bool is_narrow(const Convolution& convolution, Settings settings);
int input_step(const Convolution& convolution, Settings settings);

// `feats` and `more` have a multiple of `input_step` columns, and `out` and the residual have a
// multiple of 8 columns. Without tiles, rows keep their order and no offset is skipped.
void implicit_gemm(const Convolution& convolution, Packing packing, Context& context);

// A linear layer, whose `weight` is [out, in] if it has `out_first`, and otherwise [in, out].
void linear(Matrix feats, Floats weight, bool out_first, Floats bias, Matrix out, Context& context);

}  // namespace sparseconv
