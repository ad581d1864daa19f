// Saved programs and their sessions; see sparseconv/deploy/loaded.py.
#include "bindings/casters.h"
#include "saved/session.h"

namespace sparseconv::bindings {
namespace {

using namespace saved;
using files::Node;
using TensorTypes = std::map<std::string, std::pair<std::string, Sizes>>;

// From what `json.loads` gives.
Node node_of(py::handle value, int depth) {
  files::check_depth(depth);
  if (value.is_none()) return {};
  if (PyBool_Check(value.ptr())) return {value.cast<bool>(), {}};
  if (PyFloat_Check(value.ptr())) return {value.cast<double>(), {}};
  if (PyUnicode_Check(value.ptr())) return {std::string(py::str(value)), {}};
  if (PyLong_Check(value.ptr())) {
    int overflow;
    const int64_t number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
    return overflow ? Node{} : Node{number, {}};  // which no field takes for a number
  }
  Node node{Node::List{}, {}};
  if (!PyDict_Check(value.ptr())) {
    for (const py::handle item : value) node.items.push_back(node_of(item, depth + 1));
    return node;
  }
  Node::Object object;
  for (const auto [key, item] : py::reinterpret_borrow<py::dict>(value)) {
    object.keys.push_back(py::str(key));
    node.items.push_back(node_of(item, depth + 1));
  }
  node.value = std::move(object);
  return node;
}

std::shared_ptr<SavedProgram> new_program(py::handle document, const TensorTypes& given) {
  files::TensorTypes tensors;
  for (const auto& [name, type] : given) tensors[name] = {type.first, type.second};
  return std::make_shared<SavedProgram>(read_program(node_of(document, 0), tensors));
}

// `allocate(bytes)` gives a tensor. A session holds the GIL when it is made and destroyed.
std::unique_ptr<Session> new_session(std::shared_ptr<SavedProgram> saved,
                                     std::vector<uintptr_t> weights, const Settings& settings,
                                     py::object allocate) {
  const auto allocator = [allocate](size_t bytes) {
    const py::gil_scoped_acquire with_gil;
    py::object tensor = allocate(bytes);
    std::byte* data = address<std::byte>(tensor);
    return Block(data, [owner = tensor.release()](std::byte*) {
      const py::gil_scoped_acquire again;
      owner.dec_ref();
    });
  };
  return std::make_unique<Session>(std::move(saved), std::move(weights), settings, 0, allocator);
}

void run(Session& session, Array<const int32_t> coords, Matrix features, int samples, Sizes shape,
         Stream stream) {
  session.run({coords.data, features, coords.rows, int(coords.cols) - 1, features.cols, samples,
               std::move(shape)},
              stream);
}

void read_output(Session& session, int output, Ptr<int32_t> coords, Floats features,
                 Stream stream) {
  session.read(output, coords, features, stream);
}

}  // namespace

void define_saved(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("program_text", &program_text);
  module.def("check_checksum", &check_checksum);
  py::class_<SavedProgram, std::shared_ptr<SavedProgram>>(module, "SavedProgram",
                                                          py::module_local())
      .def(py::init(&new_program))
      .def_readonly("weights", &SavedProgram::weights)
      .def("dtype",
           [](const SavedProgram& saved, int value) { return int(saved.type(value).dtype); })
      .def("grid", [](const SavedProgram& saved, int value) { return saved.type(value).grid; });
  py::class_<Session>(module, "Session", py::module_local())
      .def(py::init(&new_session))
      .def("run", &run, without_gil)
      .def("samples", &Session::samples)
      .def("rows", &Session::rows)
      .def("read", &read_output, without_gil)
      .def("bytes", &Session::bytes);
}

}  // namespace sparseconv::bindings
