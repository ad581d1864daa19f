// An eager call. It takes its stream and all its memory from a back end in Python, the `Native` of
// sparseconv/backends/native.py. Asking from here saves Python its time at every layer.
#pragma once

#include "bindings/casters.h"

namespace sparseconv::bindings {

inline py::object object_of(int64_t number) { return owned(PyLong_FromLongLong(number)); }
inline py::handle object_of(py::handle object) { return object; }

// The last of `arguments` is passed by name if there is a tuple of one `keyword`.
template <class... Arguments>
py::object call_method(py::handle self, PyObject* name, PyObject* keyword, Arguments... arguments) {
  return [&](const auto&... objects) {
    PyObject* all[] = {self.ptr(), objects.ptr()...};
    return owned(PyObject_VectorcallMethod(name, all, std::size(all) - bool(keyword), keyword));
  }(object_of(arguments)...);
}

// A tensor that a call returns, or None, and its view for the kernels.
struct Output {
  py::object tensor = py::none();
  Matrix matrix;

  Output() = default;
  Output(py::object made, DType dtype, int64_t rows, int cols)
      : tensor(std::move(made)), matrix{{address(tensor), dtype}, rows, cols} {}
};

class Call {
 public:
  explicit Call(py::handle backend) : backend_(backend), stream_(SC_CALL(backend, "stream")) {}

  Output matrix(const Input& like, int64_t rows, int cols) const {
    const int64_t large = PyLong_AsLongLong(SC_ATTR(backend_, "large_bytes").ptr());
    py::object made =
        rows * cols * size_of(like.dtype) < large
            ? call_method(like.tensor, SC_NAME("new_empty"), nullptr, rows, cols)
            : call_method(backend_, SC_NAME("matrix"), nullptr, like.tensor, rows, cols);
    return {std::move(made), like.dtype, rows, cols};
  }

  // A tensor of the `sizes`, the last of which is the number of channels, in the type of sums.
  template <class... Sizes>
  static Output sums(const Input& like, Sizes... sizes) {
    static PyObject* keyword = PyTuple_Pack(1, SC_NAME("dtype"));
    const DType dtype = accumulator(like.dtype);
    const py::handle type = scalar_types[int(dtype)];
    return {call_method(like.tensor, SC_NAME("new_empty"), keyword, sizes..., type), dtype, 1,
            like.cols};
  }

  // Calls `work` with a dry context, and then with one that has the scratch memory.
  template <class Work>
  void run(const Settings& settings, const Work& work) const {
    const OnDevice device(stream_);
    Context dry(device.stream, settings);
    work(dry);
    py::object scratch = py::none();
    if (dry.used())
      scratch = call_method(backend_, SC_NAME("scratch"), nullptr, stream_, dry.used());
    Context context(device.stream, settings, address(scratch));
    // A GPU's work is only queued, and releasing the GIL would cost more than that.
    std::optional<py::gil_scoped_release> without_gil;
    if (kOnHost) without_gil.emplace();
    work(context);
  }

  // Makes that view of `map` if it has none yet, and keeps it in `links`.
  void provide(py::handle links, Map& map, View view) const {
    if (view == View::kNone || map[view].data) return;
    const py::object buffer =
        call_method(backend_, SC_NAME("workspace"), nullptr, view_bytes(map.links, view));
    read(buffer, map[view]);
    run({}, [&](Context& context) { make_view(map.links, view, map[view], context); });
    SC_ATTR(links, "views")[py::int_(int(view))] = buffer;
  }

 private:
  py::handle backend_;
  py::object stream_;
};

// `Operation`, with a back end first, and settings in place of its context.
template <auto Operation, class... Arguments>
void with_context(py::handle backend, Arguments... arguments, const Settings& settings) {
  Call(backend).run(settings, [&](Context& context) { Operation(arguments..., context); });
}

}  // namespace sparseconv::bindings
