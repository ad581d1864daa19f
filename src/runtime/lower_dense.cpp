// Dense results, and the maximum of a dense layer whose absent inputs are zeros.
#include "common/dense.h"
#include "common/elementwise.h"
#include "common/pooling.h"
#include "runtime/builder.h"

namespace sparseconv::runtime {

// The result has a row for each sample, which holds all its channels and cells.
void lower_dense(Builder& builder, const Step& step) {
  const int grid = step.inputs.at(0), from = step.inputs.at(1), to = step.outputs.at(0);
  const DenseLayout layout{builder.plan.capacities.at(builder.type(to).grid),
                           step.integers("shape"), step.integers("origin"), step.integers("stride"),
                           bool(step.number("channels_last"))};
  int64_t elements = builder.type(from).size;
  for (const int64_t size : layout.shape) elements *= size;
  if (elements != builder.type(to).size)
    throw std::invalid_argument("a dense result's size must be that of its channels and cells");
  builder.add(kMain, [=](Frame& f, Context& context) {
    const Matrix feats = f.matrix(from);
    const Sites sites = f.sites(grid);
    const Floats dense = f.floats(to);
    if (!context.is_dry) to_dense(feats, sites, layout, dense, context.stream);
  });
}

void lower_rectified_max(Builder& builder, const Step& step) {
  const int map = step.inputs.at(0), from = step.inputs.at(1), to = step.outputs.at(0);
  builder.add(kMain, [=](Frame& f, Context& context) {
    const Matrix out = f.matrix(to), largest = context.matrix(out.used(), out.cols, out.dtype);
    pool(f.matrix(from), f.links(map), Reduction::kMax, largest, nullptr, context);
    activate(largest, {}, {Activation::kRelu, 0}, out, context);
  });
}

// The inputs are the transposed map, the features, their maxima and the gradient of those.
void lower_rectified_max_backward(Builder& builder, const Step& step) {
  builder.add(kMain, [&step](Frame& f, Context& context) {
    const std::vector<int>& in = step.inputs;
    spread_to_ties(f.floats(in.at(1)), f.floats(in.at(2)), f.floats(in.at(3)), f.links(in.at(0)),
                   f.matrix(step.outputs.at(0)), context);
  });
}

}  // namespace sparseconv::runtime
