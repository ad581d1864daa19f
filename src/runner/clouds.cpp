#include "runner/clouds.h"

#include <algorithm>
#include <cstring>
#include <deque>

#include "library/safetensors.h"

namespace runner {
namespace {

namespace files = sparseconv_files;
using files::InvalidFile;
using sparseconv::check;

// In the order of sparseconv_dtype.
const std::vector<std::string> kDTypes = {"F32", "F16", "BF16", "F64"};
constexpr size_t kDTypeBytes[] = {4, 2, 2, 8};

std::string described(const files::Tensor& tensor) {
  return tensor.dtype + " " + files::listed(tensor.shape);
}

const files::Tensor& matrix_in(const files::Container& file, const std::string& name) {
  if (!file.tensors.count(name)) throw InvalidFile("it has no tensor \"" + name + '"');
  const files::Tensor& tensor = file.tensors.at(name);
  if (tensor.shape.size() != 2 || tensor.shape[1] < 1 || tensor.shape[1] > INT32_MAX)
    throw InvalidFile(name + " must be a matrix, got " + described(tensor));
  return tensor;
}

std::vector<int32_t> integers_in(const files::Tensor& tensor, const std::string& name) {
  if (tensor.dtype != "I32" && tensor.dtype != "I64")
    throw InvalidFile(name + " must be I32 or I64, got " + tensor.dtype);
  std::vector<int32_t> numbers;
  const auto append = [&](auto number) {
    for (size_t at = 0; at < tensor.bytes.size(); at += sizeof(number)) {
      std::memcpy(&number, tensor.bytes.data() + at, sizeof(number));
      if (numbers.emplace_back(int32_t(number)) != number)
        throw InvalidFile(name + " must fit in int32, got " + std::to_string(number));
    }
  };
  tensor.dtype == "I32" ? append(int32_t()) : append(int64_t());
  return numbers;
}

// It has `count` numbers, unless the file lacks it.
std::vector<int32_t> setting_in(const files::Container& file, const std::string& name, int count) {
  if (!file.tensors.count(name)) return {};
  const std::vector<int32_t> numbers = integers_in(file.tensors.at(name), name);
  if (numbers.size() != size_t(count)) {
    throw InvalidFile(name + " must have the length " + std::to_string(count) + ", got " +
                      described(file.tensors.at(name)));
  }
  return numbers;
}

size_t features_bytes(const sparseconv_output_info& info, int64_t rows) {
  return size_t(rows * info.columns) * kDTypeBytes[info.dtype];
}

}  // namespace

void* DeviceBuffer::reserve(size_t bytes) {
  if (bytes > size_ || !memory_) {
    memory_.reset();
    void* memory = nullptr;
    check(sparseconv_allocate(device_, size_ = bytes, &memory));
    memory_.reset(memory, [device = device_](void* data) { sparseconv_release(device, data); });
  }
  return memory_.get();
}

void* DeviceBuffer::upload(const void* from, size_t bytes) {
  check(sparseconv_copy(device_, reserve(bytes), from, bytes));
  return memory_.get();
}

std::string DeviceBuffer::download(size_t bytes) const {
  std::string copy(bytes, '\0');
  check(sparseconv_copy(device_, copy.data(), memory_.get(), bytes));
  return copy;
}

Input::Input(const std::string& path, int device) : coords_(device), features_(device) {
  try {
    read(path);
  } catch (const InvalidFile& error) {
    throw InvalidFile("cannot read " + path + ": " + error.what());
  }
}

void Input::read(const std::string& path) {
  const std::string contents = files::read_container(std::filesystem::u8path(path));
  const files::Container file = files::parse_container(contents);
  const files::Tensor &coords = matrix_in(file, "coords"), &features = matrix_in(file, "features");
  if (coords.shape[0] != features.shape[0]) {
    throw InvalidFile("coords are " + described(coords) + ", but features are " +
                      described(features));
  }
  const auto dtype = std::find(kDTypes.begin(), kDTypes.end(), features.dtype);
  if (dtype == kDTypes.end())
    throw InvalidFile("features must be F16, BF16, F32 or F64, got " + features.dtype);
  const std::vector<int32_t> sites = integers_in(coords, "coords");
  cloud_.rows = coords.shape[0], cloud_.axes = int(coords.shape[1] - 1);
  cloud_.channels = int(features.shape[1]), cloud_.dtype = int(dtype - kDTypes.begin());
  cloud_.coords =
      static_cast<int32_t*>(coords_.upload(sites.data(), sites.size() * sizeof(int32_t)));
  cloud_.features = features_.upload(features.bytes.data(), features.bytes.size());
  for (const int32_t samples : setting_in(file, "samples", 1)) cloud_.samples = samples;
  for (const int32_t size : setting_in(file, "shape", cloud_.axes)) shape_.push_back(size);
}

sparseconv_cloud Input::cloud() const {
  sparseconv_cloud cloud = cloud_;
  cloud.shape = shape_.empty() ? nullptr : shape_.data();
  return cloud;
}

Results::Results(const sparseconv::Program& program, int device) : width_(program.info().axes + 1) {
  for (int index = 0; index < program.info().outputs; ++index)
    outputs_.push_back({program.output_info(index), DeviceBuffer(device), DeviceBuffer(device), 0});
}

size_t Results::coords_bytes(const Output& output) const {
  return size_t(output.rows) * width_ * sizeof(int32_t);
}

void Results::take_from(sparseconv::Context& context) {
  for (int index = 0; index < int(outputs_.size()); ++index) {
    Output& output = outputs_[index];
    output.rows = context.rows(index);
    void* coords = output.coords.reserve(coords_bytes(output));
    void* features = output.features.reserve(features_bytes(output.info, output.rows));
    context.read(index, output.rows, static_cast<int32_t*>(coords), features, output.info.dtype);
  }
  context.wait();
}

void Results::write(const std::string& path) const {
  std::deque<std::string> held;
  std::map<std::string, files::Tensor> tensors;
  for (const Output& output : outputs_) {
    const sparseconv_output_info& info = output.info;
    const std::string suffix = tensors.empty() ? "" : "." + std::string(info.name);
    std::vector<int64_t> shape(info.shape, info.shape + info.rank);
    shape.insert(shape.begin(), output.rows);
    tensors["coords" + suffix] = {{"I32", {output.rows, width_}},
                                  held.emplace_back(output.coords.download(coords_bytes(output)))};
    tensors["features" + suffix] = {
        {kDTypes[info.dtype], shape},
        held.emplace_back(output.features.download(features_bytes(info, output.rows)))};
  }
  try {
    files::write_container(std::filesystem::u8path(path), tensors);
  } catch (const InvalidFile& error) {
    throw InvalidFile("cannot write " + path + ": " + error.what());
  }
}

}  // namespace runner
