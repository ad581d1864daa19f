// Reduces a convolution to the device's matrix products, or to its kernel for single channels.
#include "common/convolution.h"

#include "common/depthwise.h"
#include "common/groups.h"

namespace sparseconv {
namespace {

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
    part.feats = some_columns(c.feats, group * in, in, c.feats.dtype, copies);
    part.weight = c.weight.group(group);
    part.epilogue = from_channel(c.epilogue, group * out);
    if (const Floats residual = c.epilogue.residual; residual.data) {
      const Matrix whole{residual, c.out.rows, c.out.cols, c.out.count};
      part.epilogue.residual = some_columns(whole, group * out, out, whole.dtype, copies);
    }
    part.out = copies.matrix(c.out.used(), out, c.out.dtype);
    gemm::convolve(part, packing, context);
    copy_columns(part.out, 0, c.out, group * out, out, copies);
  }
}

// Tensor cores outrun the kernel for single channels, though most of their weights are then zeros,
// as long as they skip most absent neighbours.
bool goes_by_channel(const Convolution& c, Settings settings) {
  return is_channelwise(c.weight) &&
         !(size_of(c.feats.dtype) == 2 && gemm::takes_groups(c, settings) &&
           gemm::view_for(c, settings) == View::kTiles);
}

}  // namespace

View view_for(const Convolution& convolution, Settings settings) {
  return goes_by_channel(convolution, settings) ? View::kNone
                                                : gemm::view_for(convolution, settings);
}

size_t partials_bytes(const Convolution& convolution, Settings settings) {
  return goes_by_channel(convolution, settings) ? 0 : gemm::partials_bytes(convolution, settings);
}

bool reads_cells(const Convolution& convolution, int size, Settings settings) {
  return !goes_by_channel(convolution, settings) && gemm::reads_cells(convolution, size, settings);
}

void convolve(Convolution c, Packing packing, Context& context) {
  const bool is_whole = c.weight.groups == 1;
  if (packing.runs && c.more.cols && !(is_whole && gemm::reads_two_parts(c, context.settings)))
    c.feats = joined(c.feats, c.more, context), c.more = {};
  if (goes_by_channel(c, context.settings)) return convolve_channels(c, packing, context);
  if (is_whole || gemm::takes_groups(c, context.settings))
    return gemm::convolve(c, packing, context);
  convolve_groups(c, packing, context);
}

}  // namespace sparseconv
