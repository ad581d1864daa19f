// Gives the CPU's convolution kernels their operands. They work in fp32 and fp64, so half types are
// widened. Only an instruction set with dot products reads bfloat16 as it is.
#include "common/convolution.h"
#include "common/depthwise.h"
#include "common/groups.h"
#include "cpu/convolution.h"
#include "cpu/instruction_sets.h"

namespace sparseconv {
namespace {

// The multiple of channels at which the kernels read features of `dtype` as bfloat16, or zero.
int bfloat16_channels(DType dtype, Stream stream) {
  const cpu::InstructionSet& set = cpu::instruction_sets().at(stream.device);
  return dtype == DType::kBFloat16 ? set.bfloat16.channels : 0;
}

Weights contiguous(Floats values, int offsets, int in, int out) {
  return {values, offsets, in, out, int64_t(in) * out, out, 1};
}

// In the type of the sums. For dot products, each float holds two input channels' bfloat16 weights.
Weights widened(Weights weight, DType wide, int multiple, Context& context) {
  if (!multiple && weight.dtype == wide) return weight;
  const int pair = multiple ? 2 : 1, in = multiple ? round_up(weight.in, multiple) : weight.in;
  const Matrix copy = context.matrix({nullptr, weight.offsets * in}, weight.out,
                                     multiple ? DType::kBFloat16 : wide);
  weights_to_matrix(weight, in, pair, copy, context);
  return contiguous({copy.data, wide}, weight.offsets, in / pair, weight.out);
}

// Row k of `out` goes with row k of the table.
void gradient_of_group(Matrix feats, Matrix grad, Map map, Weights out, Context& context) {
  const Stream stream = context.stream;
  const DType wide = accumulator(feats.dtype);
  const DType dtype = bfloat16_channels(feats.dtype, stream) ? feats.dtype : wide;
  feats = padded(feats, 1, dtype, context), grad = padded(grad, 1, dtype, context);
  const bool is_direct = out.dtype == wide && out.out_stride == 1 && out.in_stride == out.out &&
                         out.offset_stride == int64_t(out.in) * out.out;
  const Rows rows{nullptr, out.offsets * out.in};
  const Matrix sums =
      is_direct ? Matrix{out, rows.capacity, out.out} : context.matrix(rows, out.out, wide);
  const Bytes workspace =
      context.bytes(cpu::weight_gradient_workspace_bytes(feats, grad, map.links, stream));
  if (context.is_dry) return;
  cpu::weight_gradient(feats, grad, map.links, sums, workspace, stream);
  if (!is_direct) matrix_to_weights(sums, out, context);
}

}  // namespace

size_t view_bytes(Links, View) { return 0; }
void make_view(Links, View, Bytes, Context&) {}

namespace gemm {

View view_for(const Convolution&, Settings) { return View::kNone; }
size_t partials_bytes(const Convolution&, Settings) { return 0; }
bool reads_cells(const Convolution&, int, Settings) { return false; }

bool takes_groups(const Convolution&, Settings) { return false; }
bool reads_two_parts(const Convolution&, Settings) { return false; }

void convolve(Convolution c, Packing packing, Context& context) {
  const Stream stream = context.stream;
  const DType wide = accumulator(c.feats.dtype);
  const int multiple = bfloat16_channels(c.feats.dtype, stream);
  Context idle(stream, context.settings);  // dry, for a call that does not pack
  const Weights weight = widened(c.weight, wide, multiple, packing.packs ? context : idle);
  const Bytes packed = packing.memory.bytes(cpu::packed_bytes(weight, stream));
  if (packing.packs && !context.is_dry)
    cpu::pack_weights(weight, c.map.links.mirrored, packed, stream);
  if (!packing.runs) return;

  const Matrix feats =
      padded(c.feats, std::max(multiple, 1), multiple ? c.feats.dtype : wide, context);
  if (Floats& residual = c.epilogue.residual; residual.data)
    residual = padded({residual, c.out.rows, c.out.cols}, 1, wide, context);
  const Result out(c.out, 1, wide, context);
  const Bytes workspace = context.bytes(cpu::convolve_workspace_bytes(feats, out, stream));
  if (context.is_dry) return;
  cpu::convolve(feats, packed, c.map.links, c.epilogue, out, workspace, stream);
  out.finish(context);
}

}  // namespace gemm

View view_for_gradient(Weights) { return View::kNone; }
bool gradient_reads_parts(Matrix, Matrix, Settings) { return false; }

void weight_gradient(Normalised first, Normalised more, Matrix grad, Map map, Weights out,
                     Context& context) {
  Matrix feats = joined(first, more, context);
  if (map.links.mirrored) out = out.mirrored();
  if (out.groups == 1) return gradient_of_group(feats, grad, map, out, context);
  if (is_channelwise(out)) {
    const DType dtype = channelwise_type(feats.dtype);
    feats = repeated(feats, out.out, dtype, context);
    grad = repeated(grad, out.in, dtype, context);
    const Matrix sums = context.matrix({nullptr, out.offsets}, feats.cols, accumulator(dtype));
    const Bytes workspace = context.bytes(depthwise_gradient_bytes(map.links, sums));
    if (context.is_dry) return;
    depthwise_gradient(feats, grad, map.links, sums, workspace, context.stream);
    const Weights target = by_channel(out);
    return matrix_to_weights({sums, out.offsets * target.in, target.out}, target, context);
  }
  for (int group = 0; group < out.groups; ++group) {
    const Arena::Scope scope(context);
    const Matrix inputs = some_columns(feats, group * out.in, out.in, feats.dtype, context);
    const Matrix outputs = some_columns(grad, group * out.out, out.out, grad.dtype, context);
    gradient_of_group(inputs, outputs, map, out.group(group), context);
  }
}

}  // namespace sparseconv
