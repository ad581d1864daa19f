// Reduces a convolution in groups to the device's kernels for one group, or for single channels.
#include "common/convolution.h"

#include "common/depthwise.h"
#include "common/elementwise.h"

namespace sparseconv {
namespace {

// With one input or one output channel a group, every product is between two single channels.
bool is_channelwise(Weights weight) {
  return weight.groups > 1 && (weight.in == 1 || weight.out == 1);
}

// Such weights as [offsets, groups, channels of a group].
Weights by_channel(Weights weight) {
  Weights view = weight.in > 1 ? weight.transposed() : weight;
  view.in = weight.groups, view.in_stride = weight.group_stride, view.groups = 1;
  return view;
}

// The CPU's depthwise kernels read no half types.
DType channelwise_type(DType dtype) { return kOnHost ? accumulator(dtype) : dtype; }

Matrix repeated(Matrix matrix, int copies, DType dtype, Context& context) {
  if (copies == 1) return padded(matrix, 1, dtype, context);
  const Matrix wider = context.matrix(matrix.used(), matrix.cols * copies, dtype);
  repeat_columns(matrix, wider, context);
  return wider;
}

Matrix columns(Matrix matrix, int first, int width, Context& context) {
  const Matrix part = context.matrix(matrix.used(), width, matrix.dtype);
  copy_columns(matrix, first, part, 0, width, context);
  return part;
}

void convolve_channels(const Convolution& c, Packing packing, Context& context) {
  const Weights source = by_channel(c.weight);
  const DType wide = accumulator(c.out.dtype);
  const Epilogue& epilogue = c.epilogue;
  const bool is_plain =
      c.weight.in == 1 && !epilogue.norm.mean.data && !epilogue.residual.data && !epilogue.relu;
  const Matrix weight =
      packing.memory.matrix({nullptr, source.offsets * source.in}, source.out, wide);
  const Matrix bias = is_plain && epilogue.bias.data
                          ? packing.memory.matrix({nullptr, 1}, c.out.cols, wide)
                          : Matrix{};
  if (packing.packs) {
    weights_to_matrix(source, source.in, 1, weight, context);
    copy_columns({epilogue.bias, bias.rows, bias.cols}, 0, bias, 0, bias.cols, context);
  }
  if (!packing.runs) return;

  const DType dtype = is_plain ? channelwise_type(c.feats.dtype) : wide;
  const Matrix feats = repeated(c.feats, c.weight.out, dtype, context);
  if (is_plain) {
    const Result out(c.out, 1, dtype, context);
    if (!context.is_dry) depthwise(feats, weight, bias, c.map.links, out, context.stream);
    return out.finish(context);
  }
  const Matrix sums = context.matrix(c.out.used(), feats.cols, wide);
  if (!context.is_dry) depthwise(feats, weight, {}, c.map.links, sums, context.stream);
  finish_sums(sums, c.weight.in, epilogue, c.out, context);
}

Epilogue from_channel(Epilogue epilogue, int first) {
  Norm& norm = epilogue.norm;
  for (Floats* vector : {&epilogue.bias, &norm.mean, &norm.var, &norm.weight, &norm.bias}) {
    if (vector->data)
      vector->data = static_cast<std::byte*>(vector->data) + first * size_of(vector->dtype);
  }
  return epilogue;
}

void convolve_groups(const Convolution& c, Packing packing, Context& context) {
  const int in = c.weight.in, out = c.weight.out;
  for (int group = 0; group < c.weight.groups; ++group) {
    const Arena::Scope scope(context);
    Context idle(context.stream, context.settings);  // dry, for a call that only packs
    Context& copies = packing.runs ? context : idle;
    Convolution part = c;
    part.feats = columns(c.feats, group * in, in, copies);
    part.weight = c.weight.group(group);
    part.epilogue = from_channel(c.epilogue, group * out);
    if (const Floats residual = c.epilogue.residual; residual.data) {
      const Matrix whole{residual, c.out.rows, c.out.cols, c.out.count};
      part.epilogue.residual = columns(whole, group * out, out, copies);
    }
    part.out = copies.matrix(c.out.used(), out, c.out.dtype);
    ungrouped::convolve(part, packing, context);
    copy_columns(part.out, 0, c.out, group * out, out, copies);
  }
}

}  // namespace

View view_for(const Convolution& convolution, Settings settings) {
  return is_channelwise(convolution.weight) ? View::kNone
                                            : ungrouped::view_for(convolution, settings);
}

void convolve(Convolution c, Packing packing, Context& context) {
  const bool is_whole = c.weight.groups == 1;
  if (packing.runs && c.more.cols &&
      !(is_whole && ungrouped::reads_two_parts(c, context.settings))) {
    const Matrix both = context.matrix(c.feats.used(), c.feats.cols + c.more.cols, c.feats.dtype);
    copy_columns(c.feats, 0, both, 0, c.feats.cols, context);
    copy_columns(c.more, 0, both, c.feats.cols, c.more.cols, context);
    c.feats = both, c.more = {};
  }
  if (is_whole) return ungrouped::convolve(c, packing, context);
  (is_channelwise(c.weight) ? convolve_channels : convolve_groups)(c, packing, context);
}

View view_for_gradient(Weights out) {
  return is_channelwise(out) ? View::kNone : ungrouped::view_for_gradient(out);
}

void weight_gradient(Matrix feats, Matrix grad, Map map, Weights out, Context& context) {
  if (map.links.mirrored) out = out.mirrored();
  if (out.groups == 1) return ungrouped::weight_gradient(feats, grad, map, out, context);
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
    const Matrix inputs = columns(feats, group * out.in, out.in, context);
    const Matrix outputs = columns(grad, group * out.out, out.out, context);
    ungrouped::weight_gradient(inputs, outputs, map, out.group(group), context);
  }
}

}  // namespace sparseconv
