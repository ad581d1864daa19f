// Operations on features. sparseconv/program/operations.py lists each one's inputs and outputs.
#include <array>

#include "common/batch_norm.h"
#include "common/elementwise.h"
#include "common/pooling.h"
#include "runtime/builder.h"

namespace sparseconv::runtime {
namespace {

template <size_t N>
std::array<int, N> exactly(const std::vector<int>& values) {
  if (values.size() != N) throw std::invalid_argument("a step has the wrong number of values");
  std::array<int, N> copy{};
  std::copy(values.begin(), values.end(), copy.begin());
  return copy;
}

// An array as a layer's weights: [offsets, in / groups, out], or with "out_first"
// [out, offsets, in / groups].
Weights weights_of(const Step& step, Floats array, int offsets, int in_channels, int out) {
  const int groups = int(step.number("groups")), in = in_channels / groups;
  const Weights weight = step.number("out_first")
                             ? Weights{array, offsets, in, out, in, 1, int64_t(offsets) * in}
                             : Weights{array, offsets, in, out, int64_t(in) * out, out, 1};
  return weight.grouped(groups);
}

// Inputs from `first` on are the mean, variance, weight and bias.
Norm norm_of(const Step& step, const Frame& f, int first) {
  const auto vector = [&](int i) { return f.floats(step.inputs.at(first + i)); };
  return {vector(0), vector(1), vector(2), vector(3), step.number("eps")};
}

enum Operand { kMap, kFeats, kMore, kResidual, kWeight, kBias, kNorm };

// Packing looks only at `parameters`, and running only at `features`.
Convolution convolution_of(const Step& step, int out, const Frame& features,
                           const Frame& parameters) {
  const std::vector<int>& in = step.inputs;
  Convolution c{features.matrix(in.at(kFeats)), features.matrix(in.at(kMore))};
  c.map.links = features.links(in.at(kMap));
  c.out = features.matrix(out);
  c.epilogue = {parameters.floats(in.at(kBias)), norm_of(step, parameters, kNorm),
                features.floats(in.at(kResidual)), bool(step.number("relu"))};
  const Floats array = parameters.floats(in.at(kWeight));
  const int offsets = c.map.links.offsets, from = c.feats.cols + c.more.cols, to = c.out.cols;
  c.weight = step.number("transposed") ? weights_of(step, array, offsets, to, from).transposed()
                                       : weights_of(step, array, offsets, from, to);
  return c;
}

bool has(const std::vector<int>& values, int value) {
  return value != kAbsent && std::find(values.begin(), values.end(), value) != values.end();
}

// The step of a norm whose sums the epilogue of `step` could take, if there is one.
const Step* norm_after(const Builder& builder, const Step& step) {
  const Stage& stage = builder.plan.program.stages[builder.stage];
  const int out = step.outputs.at(0);
  std::vector<const Step*> readers;
  for (const Step& other : stage.steps) {
    if (other.operation == "norm" && other.inputs.at(0) == out && other.inputs.at(2) == kAbsent)
      return &other;
    if (has(other.inputs, out)) readers.push_back(&other);
  }
  // A gradient goes back through the norm's ReLU at once, so nothing else may read it.
  if (readers.size() != 1 || readers[0]->operation != "norm_backward" || has(stage.outputs, out))
    return nullptr;
  if (builder.type(readers[0]->outputs[0]).size != builder.type(out).size) return nullptr;
  const auto feeds_norm = [&](const Step& other) {
    return has(readers[0]->inputs, other.outputs[0]);
  };
  return std::any_of(&step + 1, readers[0], feeds_norm) ? nullptr : readers[0];
}

// Where a gradient goes once it is back through the ReLU of a step of "norm_backward".
int passed_gradient(const Step& step) {
  return step.outputs.at(3) == kAbsent ? step.inputs.at(3) : step.outputs[3];
}

int partials_for(const Builder& builder, const Step& norm) {
  const auto found = builder.partials.find(&norm);
  return found == builder.partials.end() ? kAbsent : found->second;
}

Function function_of(const Step& step) {
  return {step.choice<Activation>(
              "function", {"none", "relu", "leaky_relu", "elu", "gelu", "silu", "sigmoid", "tanh"}),
          step.number("slope")};
}

Reduction reduction_of(const Step& step) {
  return step.choice<Reduction>("reduction", {"sum", "mean", "max", "max_by_row"});
}

}  // namespace

void lower_convolve(Builder& builder, const Step& step) {
  const Frame sizes(builder.plan);
  Convolution sized = convolution_of(step, step.outputs.at(0), sizes, sizes);
  const int map = step.inputs[kMap];
  std::function<CellMap(const Frame&)> in_cells;
  if (const auto descent = builder.descents.find(map);
      descent != builder.descents.end() &&
      reads_cells(sized, descent->second.size, builder.plan.settings)) {
    in_cells = map_in_cells(builder, map);
  } else {
    builder.require(map);
  }
  const Step* norm = norm_after(builder, step);
  const size_t summed = norm ? partials_bytes(sized, builder.plan.settings) : 0;
  const int partials = summed ? builder.partials[norm] = builder.buffer(summed) : kAbsent;
  const Step* backward = summed && norm->operation == "norm_backward" ? norm : nullptr;
  const int out = backward ? passed_gradient(*backward) : step.outputs[0];
  sized.sums.partials = sizes.bytes(partials);
  Arena measured;
  Context dry = builder.dry();
  convolve(sized, {measured, true, false}, dry);

  const bool is_constant = std::all_of(step.inputs.begin() + kWeight, step.inputs.end(),
                                       [&](int value) { return builder.is_constant(value); });
  const int packed = builder.buffer(measured.used(), is_constant ? Home::kConstants : Home::kArena);
  const auto pack = [=, &step](Frame& f, Context& context) {
    Arena memory(f.bytes(packed).data);
    Convolution c = convolution_of(step, out, f.sizes(), f);
    c.sums.partials = f.sizes().bytes(partials);
    convolve(c, {memory, true, false}, context);
  };
  is_constant ? builder.prepare(pack) : builder.add(kPacking, pack);

  const View view = view_for(sized, builder.plan.settings);
  const int viewed = builder.view(map, view);
  builder.add(kMain, [=, &step](Frame& f, Context& context) {
    Arena memory(f.bytes(packed).data);
    Convolution c = convolution_of(step, out, f, f);
    if (backward) {
      const auto in = exactly<4>(backward->inputs);
      c.sums = {
          {}, f.floats(in[0]), f.floats(in[1]), f.floats(in[2]), bool(backward->number("relu"))};
    }
    c.sums.partials = f.bytes(partials);
    c.map[view] = f.bytes(viewed);
    const CellMap cells = in_cells ? in_cells(f) : CellMap{};
    if (in_cells) c.map.in_cells = &cells;
    convolve(c, {memory, false, true}, context);
  });
}

void lower_weight_gradient(Builder& builder, const Step& step) {
  // The map, the features in two parts, the gradient, and each part's statistics.
  const auto in = exactly<6>(step.inputs);
  const auto out_of = [in, &step, types = &builder.plan.program.types](const Frame& f) {
    const auto size = [&](int i) { return in[i] == kAbsent ? 0 : int(types->at(in[i]).size); };
    return weights_of(step, f.floats(step.outputs[0]), size(0), size(1) + size(2), size(3));
  };
  const View view = view_for_gradient(out_of(Frame(builder.plan)));
  const int viewed = builder.view(in[0], view);
  builder.add(kMain, [=, &step](Frame& f, Context& context) {
    const Normalised feats{f.matrix(in[1]), f.floats(in[4]), bool(step.number("feats_relu"))};
    const Normalised more{f.matrix(in[2]), f.floats(in[5]), bool(step.number("more_relu"))};
    Map map{f.links(in[0])};
    map[view] = f.bytes(viewed);
    weight_gradient(feats, more, f.matrix(in[3]), map, out_of(f), context);
  });
}

void lower_norm(Builder& builder, const Step& step) {
  const auto in = exactly<6>(step.inputs);  // the features, a residual and the norm
  const auto out = exactly<2>(step.outputs);
  const Source source = in[2] == kAbsent ? Source::kBatch : Source::kRunning;
  const int partials = partials_for(builder, step);
  builder.add(kMain, [=, &step](Frame& f, Context& context) {
    batch_norm(f.matrix(in[0]), norm_of(step, f, 2), source, {}, f.floats(in[1]),
               step.number("relu"), f.floats(out[0]), f.floats(out[1]), context, f.bytes(partials));
  });
}

void lower_norm_again(Builder& builder, const Step& step) {
  const auto in = exactly<3>(step.inputs);  // the features, a residual and the statistics
  builder.add(kMain, [=, &step](Frame& f, Context& context) {
    batch_norm(f.matrix(in[0]), {}, Source::kGiven, {}, f.floats(in[1]), step.number("relu"),
               f.floats(step.outputs[0]), f.floats(in[2]), context);
  });
}

void lower_norm_backward(Builder& builder, const Step& step) {
  auto in = exactly<4>(step.inputs), out = exactly<4>(step.outputs);
  const int partials = partials_for(builder, step);
  const bool relu = step.number("relu") && partials == kAbsent;
  if (partials != kAbsent) in[3] = passed_gradient(step), in[1] = out[3] = kAbsent;
  builder.add(kMain, [=, &step](Frame& f, Context& context) {
    batch_norm_backward(f.matrix(in[0]), f.floats(in[1]), f.floats(in[2]), f.matrix(in[3]),
                        int(step.number("first")), relu, step.number("is_fixed"), f.floats(out[0]),
                        f.floats(out[1]), f.floats(out[2]), f.floats(out[3]), context,
                        f.bytes(partials));
  });
}

void lower_sum_rows(Builder& builder, const Step& step) {
  builder.add(kMain, [&step](Frame& f, Context& context) {
    sum_rows(f.matrix(step.inputs.at(0)), f.floats(step.outputs[0]), context);
  });
}

void lower_activate(Builder& builder, const Step& step) {
  const auto in = exactly<2>(step.inputs);
  builder.add(kMain, [in, &step](Frame& f, Context& context) {
    activate(f.matrix(in[0]), f.floats(in[1]), function_of(step), f.floats(step.outputs[0]),
             context);
  });
}

void lower_activate_backward(Builder& builder, const Step& step) {
  const auto in = exactly<2>(step.inputs);
  builder.add(kMain, [in, &step](Frame& f, Context& context) {
    activate_backward(f.matrix(in[0]), f.floats(in[1]), function_of(step),
                      f.floats(step.outputs[0]), context);
  });
}

void lower_cat(Builder& builder, const Step& step) {
  builder.add(kMain, [&step](Frame& f, Context& context) {
    int at = 0;
    for (const int value : step.inputs) {
      const Matrix part = f.matrix(value);
      copy_columns(part, 0, f.matrix(step.outputs[0]), at, part.cols, context);
      at += part.cols;
    }
  });
}

void lower_columns(Builder& builder, const Step& step) {
  builder.add(kMain, [&step](Frame& f, Context& context) {
    const Matrix out = f.matrix(step.outputs[0]);
    copy_columns(f.matrix(step.inputs.at(0)), int(step.number("first")), out, 0, out.cols, context);
  });
}

void lower_add_arrays(Builder& builder, const Step& step) {
  const auto in = exactly<2>(step.inputs);
  const int64_t size = builder.type(in[0]).size;
  builder.add(kMain, [=, &step](Frame& f, Context& context) {
    activate({f.floats(in[0]), size, 1}, f.floats(in[1]), {}, f.floats(step.outputs[0]), context);
  });
}

// The first input is a map, or for a pooling of whole samples the grid.
void lower_pool(Builder& builder, const Step& step) {
  const auto in = exactly<2>(step.inputs), out = exactly<2>(step.outputs);
  const bool is_local = builder.type(in[0]).kind == Kind::kMap;
  builder.add(kMain, [=, reduction = reduction_of(step)](Frame& f, Context& context) {
    const Matrix feats = f.matrix(in[1]), pooled = f.matrix(out[0]);
    int32_t* tally = f.integers(out[1]);
    if (is_local) return pool(feats, f.links(in[0]), reduction, pooled, tally, context);
    pool_samples(feats, f.sites(in[0]), reduction, pooled, tally, context);
  });
}

void lower_pool_backward(Builder& builder, const Step& step) {
  const auto in = exactly<3>(step.inputs);
  const bool is_local = builder.type(in[0]).kind == Kind::kMap;
  builder.add(kMain, [=, &step, reduction = reduction_of(step)](Frame& f, Context& context) {
    const Matrix grad = f.matrix(in[1]), out = f.matrix(step.outputs[0]);
    const int32_t* tally = f.integers(in[2]);
    if (is_local) return pool_backward(grad, f.links(in[0]), reduction, tally, out, context);
    pool_samples_backward(grad, f.sites(in[0]), reduction, tally, out, context);
  });
}

}  // namespace sparseconv::runtime
