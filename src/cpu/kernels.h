// The inner loops, which are compiled once for each instruction set. Each runs on one thread.
//
// This header holds only data. A shared inline function would be compiled for every instruction
// set too, and the linker could keep the copy that this processor cannot run.
#pragma once

#include <cstdint>

namespace sparseconv::cpu {

struct Range {
  int begin, end;
};

constexpr int kMaxBlockRows = 2048;  // the most output rows that `convolve` takes at once
constexpr int kBatchRows = 96;       // the most rows that `weight_gradient` copies at once
constexpr int kMaxTaskOffsets = 9;   // and the most offsets that it takes

// What a convolution and its weight gradient both read.
template <class T>
struct Problem {
  const T* feats;        // [inputs, in]
  const int32_t* table;  // [offsets, rows]
  int64_t rows, offsets, in, out;
  int64_t padded_out;  // `out`, rounded up to whole vectors
};

// The epilogue, as (sum - centre) * scale + shift + residual and then the ReLU.
template <class T>
struct Finish {
  const T *centre, *scale, *shift;  // [out]
  const T* residual;                // [rows, out], or null
  bool relu;
};

// In these two, a complex number is two elements, and `width` counts a dense row's elements.
template <class T>
struct SparseProduct {
  const int32_t *row_offsets, *cols;
  const T *values, *dense;
  int64_t width;
  bool is_complex;
};

template <class T>
struct SampledProduct {
  const int32_t *rows, *cols;
  const T *left, *right;
  int64_t width;
  bool is_complex;
};

// A packed matrix [depth, width] is a run of panels, each a contiguous [depth, panel]. The last may
// be narrower, and is padded with zeros to whole vectors. Ranges of channels start at a panel.
template <class T>
struct Kernels {
  int lanes, panel;

  void (*pack)(const T* matrix, int64_t depth, int64_t width, int64_t depth_stride,
               int64_t width_stride, T* packed);

  // Writes one block of `out`. `weights` has a packed matrix for each row of the table, and `sums`
  // has room for the block, with its channels padded.
  void (*convolve)(const Problem<T>& problem, const T* weights, const Finish<T>& finish, Range rows,
                   Range channels, T* sums, T* out);

  // Writes some channels of `sums` [offsets, in, padded_out]: the share of `rows` in the gradient.
  // `scratch` has room for kBatchRows rows of `gathered_stride` and as many of padded channels.
  void (*weight_gradient)(const Problem<T>& problem, const T* grad, Range offsets, Range rows,
                          Range channels, int64_t gathered_stride, T* scratch, T* sums);

  // Writes a row of `out` for each of `rows`, from those of its entries that lie in `entries`.
  void (*spmm)(const SparseProduct<T>& product, Range rows, Range entries, T* out);

  // Writes those `entries` of `out`.
  void (*sddmm)(const SampledProduct<T>& product, Range entries, T* out);
};

// The same two kernels on bfloat16 operands, with sums in fp32. For `convolve`, each float of the
// features and the weights is really two values, of adjacent input channels. For
// `weight_gradient`, the features and `grad` are bfloat16 matrices, whose sizes count their values.
struct Bfloat16Kernels {
  int channels;  // `convolve` takes a multiple of this many input channels
  decltype(Kernels<float>::convolve) convolve;
  decltype(Kernels<float>::weight_gradient) weight_gradient;
};

struct InstructionSet {
  const char* name;
  Kernels<float> fp32;
  Kernels<double> fp64;
  Bfloat16Kernels bfloat16 = {};
};

extern const InstructionSet plain, avx2, avx512, neon;
extern const Bfloat16Kernels avx512bf16, amx, neonbf16;

}  // namespace sparseconv::cpu
