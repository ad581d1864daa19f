// Reads torch tensors and the contract's records through Python's own protocol. With no torch
// header, one build serves every version of torch. Python has already checked shapes and types.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <optional>
#include <stdexcept>

#include "common/convolution.h"

// Names are interned once, and methods are called without binding them first.
#define SC_NAME(name)                                             \
  [] {                                                            \
    static PyObject* interned = PyUnicode_InternFromString(name); \
    return interned;                                              \
  }()
#define SC_ATTR(object, name) \
  ::sparseconv::bindings::owned(PyObject_GetAttr((object).ptr(), SC_NAME(name)))
#define SC_CALL(object, name) \
  ::sparseconv::bindings::owned(PyObject_CallMethodNoArgs((object).ptr(), SC_NAME(name)))

namespace sparseconv::bindings {

namespace py = pybind11;

inline py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// A fake tensor, or one whose storage was freed, has elements at a null address.
template <class T = void>
T* address(py::handle tensor) {
  if (tensor.is_none()) return nullptr;
  constexpr char kNoMemory[] =
      "sparseconv's kernels got a tensor that has no memory. Its storage was freed, or it is a "
      "stand-in for one, as in a batch of gradients from torch.autograd: use torch.func, or a loop";
  PyObject* number = PyObject_CallMethodNoArgs(tensor.ptr(), SC_NAME("data_ptr"));
  if (!number) {
    if (PyErr_ExceptionMatches(PyExc_RuntimeError)) py::raise_from(PyExc_RuntimeError, kNoMemory);
    throw py::error_already_set();
  }
  void* data = PyLong_AsVoidPtr(owned(number).ptr());
  if (!data && py::cast<int64_t>(SC_CALL(tensor, "numel"))) throw std::runtime_error(kNoMemory);
  return static_cast<T*>(data);
}

template <size_t N>
std::array<int64_t, N> integers(const py::object& tuple) {
  if (!PyTuple_Check(tuple.ptr()) || PyTuple_GET_SIZE(tuple.ptr()) != N) {
    throw py::value_error("expected " + std::to_string(N) + " sizes, got " +
                          std::string(py::repr(tuple)));
  }
  std::array<int64_t, N> values;
  for (size_t i = 0; i < N; ++i) values[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(tuple.ptr(), i));
  return values;
}

template <size_t N>
std::array<int64_t, N> shape(py::handle tensor) {
  return integers<N>(SC_ATTR(tensor, "shape"));
}

// In the order of blas::Scalar, which begins as DType does. Filled when the module loads.
inline std::array<PyObject*, 6> scalar_types;

inline void find_scalar_types() {
  const py::module_ torch = py::module_::import("torch");
  size_t next = 0;
  for (const char* name :
       {"float16", "bfloat16", "float32", "float64", "complex64", "complex128"}) {
    scalar_types[next++] = py::object(torch.attr(name)).release().ptr();
  }
}

// The tensor's type, which must be `last` or one before it.
template <class Type>
Type type_of(py::handle tensor, Type last) {
  const py::object dtype = SC_ATTR(tensor, "dtype");
  for (int i = 0; i <= int(last); ++i) {
    if (dtype.ptr() == scalar_types[i]) return Type(i);
  }
  throw py::type_error("this operation has no kernel for " + std::string(py::repr(dtype)));
}

template <class T>
void read(py::handle tensor, Ptr<T>& out) {
  out = {address<T>(tensor)};
}

template <class T>
void read(py::handle tensor, Span<T>& out) {
  if (!tensor.is_none()) out = {address<T>(tensor), shape<1>(tensor)[0]};
}

template <class T>
void read(py::handle tensor, Array<T>& out) {
  const auto [rows, cols] = shape<2>(tensor);
  out = {address<T>(tensor), rows, cols};
}

// The result of `method` unless `test` gives `expected`. A copy lives as long as the call.
inline py::handle mended(py::handle tensor, PyObject* test, PyObject* expected, PyObject* method) {
  if (owned(PyObject_CallMethodNoArgs(tensor.ptr(), test)).ptr() == expected) return tensor;
  const py::object copy = owned(PyObject_CallMethodNoArgs(tensor.ptr(), method));
  py::detail::loader_life_support::add_patient(copy);
  return copy;
}

// A negated view's memory holds the values with the opposite sign.
inline void read_strided(py::handle& tensor, Floats& out) {
  tensor = mended(tensor, SC_NAME("is_neg"), Py_False, SC_NAME("resolve_neg"));
  out = {address(tensor), type_of(tensor, DType::kFloat64)};
}

inline void read(py::handle tensor, Floats& out) {
  if (tensor.is_none()) return;
  tensor = mended(tensor, SC_NAME("is_contiguous"), Py_True, SC_NAME("contiguous"));
  read_strided(tensor, out);
}

inline void read(py::handle tensor, Matrix& out) {
  if (tensor.is_none()) return;
  read(tensor, static_cast<Floats&>(out));
  const auto [rows, cols] = shape<2>(tensor);
  out.rows = rows, out.cols = int(cols);
}

// An input whose tensor is needed too, since results are made like it.
struct Input : Matrix {
  py::handle tensor;
};

inline void read(py::handle tensor, Input& out) {
  read(tensor, static_cast<Matrix&>(out));
  out.tensor = tensor;
}

inline void read(py::handle tensor, Weights& out) {
  read_strided(tensor, out);
  const auto size = shape<3>(tensor), stride = integers<3>(SC_CALL(tensor, "stride"));
  out.offsets = int(size[0]), out.in = int(size[1]), out.out = int(size[2]);
  out.offset_stride = stride[0], out.in_stride = stride[1], out.out_stride = stride[2];
}

inline void read(py::handle sites, Sites& out) {
  Array<const int32_t> coords;
  read(SC_ATTR(sites, "coords"), coords);
  const Rows rows{address<int32_t>(SC_ATTR(sites, "count")), int(coords.rows)};
  out = {coords.data, rows, int(coords.cols)};
}

inline void read(py::handle links, Links& out) {
  Array<const int32_t> table;
  read(SC_ATTR(links, "table"), table);
  const Rows rows{nullptr, int(table.cols)};
  out = {table.data, rows, int(table.rows), SC_ATTR(links, "mirrored").cast<bool>()};
}

inline void read(py::handle links, Map& out) {
  read(links, out.links);
  const py::object views = SC_ATTR(links, "views");
  for (const View view : {View::kTiles, View::kPairs, View::kHalves}) {
    if (PyObject* found = PyDict_GetItem(views.ptr(), py::int_(int(view)).ptr()))
      read(found, out[view]);
  }
}

inline void read(py::handle pattern, Pattern& out) {
  Span<const int32_t> rows, row_offsets;
  read(SC_ATTR(pattern, "rows"), rows);
  read(SC_ATTR(pattern, "row_offsets"), row_offsets);
  out = {rows.data, address<int32_t>(SC_ATTR(pattern, "cols")), row_offsets.data,
         int(row_offsets.size - 1), int(rows.size)};
}

inline void read(py::handle norm, Norm& out) {
  if (norm.is_none()) return;
  read(SC_ATTR(norm, "mean"), out.mean);
  read(SC_ATTR(norm, "var"), out.var);
  read(SC_ATTR(norm, "weight"), out.weight);
  read(SC_ATTR(norm, "bias"), out.bias);
  out.eps = SC_ATTR(norm, "eps").cast<double>();
}

inline void read(py::handle epilogue, Epilogue& out) {
  read(SC_ATTR(epilogue, "bias"), out.bias);
  read(SC_ATTR(epilogue, "norm"), out.norm);
  read(SC_ATTR(epilogue, "residual"), out.residual);
  out.relu = SC_ATTR(epilogue, "relu").cast<bool>();
}

// Each module defines these two. `enter` returns what `leave` needs to undo it.
std::optional<void*> enter(int device);
void leave(void* previous) noexcept;

// The device of a stream, given as two integers, is current for as long as this lives.
class OnDevice {
 public:
  const Stream stream;

  explicit OnDevice(const py::object& pair) : OnDevice(integers<2>(pair)) {}
  OnDevice(const OnDevice&) = delete;

  ~OnDevice() {
    if (previous_) leave(*previous_);
  }

 private:
  explicit OnDevice(std::array<int64_t, 2> pair)
      : stream{int(pair[0]), uintptr_t(pair[1])}, previous_(enter(stream.device)) {}

  std::optional<void*> previous_;
};

}  // namespace sparseconv::bindings

namespace pybind11::detail {

template <class View>
using readable = decltype(sparseconv::bindings::read(handle(), std::declval<View&>()));

template <class View>
struct type_caster<View, readable<View>> {
  PYBIND11_TYPE_CASTER(View, const_name("object"));

  bool load(handle source, bool) {
    sparseconv::bindings::read(source, value);
    return true;
  }
};

// A caster lives as long as the call, so it can hold the device for that long.
template <>
struct type_caster<sparseconv::Stream> {
  PYBIND11_TYPE_CASTER(sparseconv::Stream, const_name("tuple[int, int]"));

  bool load(handle source, bool) {
    value = device_.emplace(reinterpret_borrow<object>(source)).stream;
    return true;
  }

 private:
  std::optional<sparseconv::bindings::OnDevice> device_;
};

}  // namespace pybind11::detail
