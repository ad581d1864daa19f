// The operations that take a context, for eager calls.
//
// Each takes the settings, a workspace and a stream last. It returns zero once the work is done or
// queued. Otherwise it has done nothing, and returns the bytes of workspace that it needs, or minus
// the view of the map that it needs.
#pragma once

#include "bindings/casters.h"
#include "common/batch_norm.h"

namespace sparseconv::bindings {

template <class Work>
int64_t attempt(const Settings& settings, Bytes workspace, Stream stream, const Work& work) {
  Context dry(stream, settings);
  work(dry);
  if (dry.used() > size_t(workspace.size)) return dry.used();
  Context context(stream, settings, workspace.data);
  work(context);
  return 0;
}

// `operation`, with those three arguments in place of its last.
template <auto Operation, class... Arguments>
int64_t with_context(Arguments... arguments, const Settings& settings, Bytes workspace,
                     Stream stream) {
  return attempt(settings, workspace, stream,
                 [&](Context& context) { Operation(arguments..., context); });
}

inline bool lacks(Map map, View view) { return view != View::kNone && !map[view].data; }

inline int64_t convolve_now(Matrix feats, Matrix more, Weights weight, int groups, bool transposed,
                            Map map, Epilogue epilogue, Matrix out, const Settings& settings,
                            Bytes workspace, Stream stream) {
  weight = weight.grouped(groups);
  const Convolution c{feats, more, transposed ? weight.transposed() : weight, map, epilogue, out};
  if (const View view = view_for(c, settings); lacks(map, view)) return -int(view);
  return attempt(settings, workspace, stream,
                 [&](Context& context) { convolve(c, {context, true, true}, context); });
}

inline int64_t weight_gradient_now(Matrix feats, Matrix grad, Map map, Weights out, int groups,
                                   const Settings& settings, Bytes workspace, Stream stream) {
  out = out.grouped(groups);
  if (const View view = view_for_gradient(out); lacks(map, view)) return -int(view);
  return attempt(settings, workspace, stream,
                 [&](Context& context) { weight_gradient(feats, {}, grad, map, out, context); });
}

inline void make_numbered_view(Links links, int view, Bytes buffer, Context& context) {
  make_view(links, View(view), buffer, context);
}

// Without a momentum, the running statistics are the average of all batches.
inline void tracked_batch_norm(Matrix feats, Norm norm, int source, Ptr<int64_t> batches,
                               std::optional<double> momentum, Floats residual, bool relu,
                               Floats out, Floats statistics, Context& context) {
  const Tracking tracking{batches, momentum.value_or(batches ? -1 : 0)};
  batch_norm(feats, norm, Source(source), tracking, residual, relu, out, statistics, context);
}

inline void norm_backward(Matrix feats, Floats out, Floats statistics, Floats grad, bool relu,
                          bool is_fixed, Floats for_feats, Floats for_weight, Floats for_bias,
                          Floats for_residual, Context& context) {
  batch_norm_backward(feats, out, statistics, grad, relu, is_fixed, for_feats, for_weight, for_bias,
                      for_residual, context);
}

template <class... Extra>
void define_operations(py::module_& module, const Extra&... extra) {
  py::class_<Settings>(module, "Settings", py::module_local())
      .def(py::init([](int target, bool tf32, int algorithm) {
        return Settings{target, tf32, Algorithm(algorithm)};
      }));
  module.def("convolve", &convolve_now, extra...);
  module.def("weight_gradient", &weight_gradient_now, extra...);
  module.def("view_bytes", [](Links links, int view) { return view_bytes(links, View(view)); });
  module.def("make_view", &with_context<make_numbered_view, Links, int, Bytes>, extra...);
  module.def("batch_norm",
             &with_context<tracked_batch_norm, Matrix, Norm, int, Ptr<int64_t>,
                           std::optional<double>, Floats, bool, Floats, Floats>,
             extra...);
  module.def("batch_norm_backward",
             &with_context<norm_backward, Matrix, Floats, Floats, Floats, bool, bool, Floats,
                           Floats, Floats, Floats>,
             extra...);
}

}  // namespace sparseconv::bindings
