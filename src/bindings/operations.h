// Convolutions, batch norms and permutations, for eager calls. Each takes the back end first.
#pragma once

#include "bindings/call.h"
#include "common/batch_norm.h"
#include "common/elementwise.h"

namespace sparseconv::bindings {

inline py::object convolve_now(py::handle backend, Input feats, Weights weight, py::handle links,
                               Epilogue epilogue, int groups, bool transposed,
                               const Settings& settings) {
  weight = weight.grouped(groups);
  Convolution c{feats, {}, transposed ? weight.transposed() : weight, {}, epilogue};
  read(links, c.map);
  const Call call(backend);
  const Output out = call.matrix(feats, c.map.links.rows.capacity, groups * c.weight.out);
  c.out = out.matrix;
  call.provide(links, c.map, view_for(c, settings));
  call.run(settings, [&](Context& context) { convolve(c, {context, true, true}, context); });
  return out.tensor;
}

inline void weight_gradient_now(py::handle backend, Matrix feats, Matrix grad, py::handle links,
                                Weights out, int groups, const Settings& settings) {
  out = out.grouped(groups);
  Map map;
  read(links, map);
  const Call call(backend);
  call.provide(links, map, view_for_gradient(out));
  call.run(settings,
           [&](Context& context) { weight_gradient({feats}, {}, grad, map, out, context); });
}

inline py::object normalised(py::handle backend, const Input& feats, const Norm& norm,
                             Source source, Tracking tracking, Floats residual, bool relu,
                             Floats statistics) {
  const Call call(backend);
  const Output out = call.matrix(feats, feats.rows, feats.cols);
  call.run({}, [&](Context& context) {
    batch_norm(feats, norm, source, tracking, residual, relu, out.matrix, statistics, context);
  });
  return out.tensor;
}

inline py::object normalise_now(py::handle backend, Input feats, Norm norm, Floats residual,
                                bool relu) {
  return normalised(backend, feats, norm, Source::kRunning, {}, residual, relu, {});
}

// Without a momentum, the running statistics are the average of all batches.
inline py::tuple batch_norm_now(py::handle backend, Input feats, Norm norm, Ptr<int64_t> batches,
                                std::optional<double> momentum, Floats residual, bool relu) {
  const Tracking tracking{batches, momentum.value_or(batches ? -1 : 0)};
  const Output found = Call::sums(feats, int(kStatistics), feats.cols);
  return py::make_tuple(
      normalised(backend, feats, norm, Source::kBatch, tracking, residual, relu, found.matrix),
      found.tensor);
}

inline py::object batch_norm_again_now(py::handle backend, Input feats, Floats statistics,
                                       bool relu) {
  return normalised(backend, feats, {}, Source::kGiven, {}, {}, relu, statistics);
}

inline py::tuple batch_norm_backward_now(py::handle backend, Input feats, Floats out,
                                         Floats statistics, Input grad, bool relu) {
  const Call call(backend);
  const Output for_feats = call.matrix(feats, feats.rows, feats.cols);
  const Output for_weight = Call::sums(feats, feats.cols), for_bias = Call::sums(feats, feats.cols);
  const Output gated = out.data ? call.matrix(feats, feats.rows, feats.cols) : Output();
  call.run({}, [&](Context& context) {
    batch_norm_backward(feats, out, statistics, grad, 0, relu, false, for_feats.matrix,
                        for_weight.matrix, for_bias.matrix, gated.matrix, context);
  });
  return py::make_tuple(for_feats.tensor, for_weight.tensor, for_bias.tensor,
                        out.data ? py::handle(gated.tensor) : grad.tensor);
}

inline py::object permute_now(py::handle backend, Input feats, Ptr<const int64_t> order,
                              bool undoes) {
  const Call call(backend);
  const Output out = call.matrix(feats, feats.rows, feats.cols);
  call.run({}, [&](Context& context) { permute_rows(feats, order, undoes, out.matrix, context); });
  return out.tensor;
}

inline void define_operations(py::module_& module) {
  py::class_<Settings>(module, "Settings", py::module_local())
      .def(py::init([](int target, bool tf32, int algorithm) {
        return Settings{target, tf32, Algorithm(algorithm)};
      }));
  module.def("convolve", &convolve_now);
  module.def("weight_gradient", &weight_gradient_now);
  module.def("normalise", &normalise_now);
  module.def("batch_norm", &batch_norm_now);
  module.def("batch_norm_again", &batch_norm_again_now);
  module.def("batch_norm_backward", &batch_norm_backward_now);
  module.def("permute", &permute_now);
}

}  // namespace sparseconv::bindings
