// A file's metadata, its input and its outputs.
#include <cstdio>
#include <set>

#include "common/batch_norm.h"
#include "saved/reader.h"

namespace sparseconv::saved {
namespace {

using files::excerpt;
using files::InvalidFile;
using files::listed;

constexpr size_t kLongestText = 16 << 20;
constexpr int64_t kMostOutputs = 256, kMostOutputAxes = 16;

const std::map<std::string, void (*)(Value&)> kOperations = {
    {"weight", read_weight},
    {"shape", read_shape},
    {"cells", read_cells},
    {"reach", read_reach},
    {"origins", read_origins},
    {"map", read_map},
    {"transpose", read_transpose},
    {"convolve", read_convolve},
    {"norm", read_norm},
    {"activate", read_activate},
    {"cat", read_cat},
    {"convert", read_convert},
    {"pool", read_pool},
    {"pool_samples", read_pool_samples},
    {"dense", read_dense},
};

const std::string& entry(const files::Metadata& metadata, const char* key) {
  if (!metadata.count(key)) throw InvalidFile(std::string("its metadata have no ") + key);
  return metadata.at(key);
}

void read_input(Fields input, SavedProgram& saved) {
  saved.stride = input.integers("stride", {1, kMaxWidth - 1}, kStep);
  saved.shape = optional_per_axis(input, "shape", saved.axes(), kCells);
  saved.has_fixed_shape = input.flag("has_fixed_shape");
  saved.fixed_samples = int(input.integer("fixed_samples", {0, kMostSamples}));
  const DType dtype = DType(input.choice("dtype", kDTypes));
  const int64_t channels = input.integer("channels", {1, kMostChannels});
  input.finish();
  saved.program.types = {{Kind::kGrid, DType::kFloat32, saved.axes() + 1, kAbsent},
                         {Kind::kFeatures, dtype, channels, kSites}};
  saved.program.stages = {{{kSites, kFeatures}, {}, {}}};
}

void read_values(const std::vector<files::Node>& nodes, Value::Earlier& earlier) {
  for (const files::Node& node : nodes) {
    Value value(node, earlier);
    const std::string& operation = value.text("operation");
    if (!kOperations.count(operation)) value.fail("there is no operation " + excerpt(operation));
    value.extend_place(" (" + operation + ")");
    kOperations.at(operation)(value);
    value.finish();
    earlier.operations.push_back(operation);
  }
}

// The bounds are for the tensor that Python makes of it.
Output read_output(Fields fields, const Value::Earlier& earlier) {
  const SavedProgram& saved = earlier.saved;
  const Range axes{saved.axes(), saved.axes()}, values{2, int64_t(earlier.operations.size()) - 1};
  const Output output{fields.text("name"), int(fields.integer("value", values)),
                      fields.integers("shape", {1, kMostOutputAxes}, {1, kMostElements}),
                      fields.integers("stride", axes, {0, INT32_MAX}),
                      fields.flag("omits_empty_samples")};
  const Type& type = saved.type(output.value);
  fields.require(output.name.find('\0') == std::string::npos, "its name has a null character");
  fields.require(type.kind == Kind::kFeatures, "its value must be features");
  if (elements_of(output.shape, fields) != type.size)
    fields.fail(std::to_string(type.size) + " channels cannot have the shape " +
                listed(output.shape));
  fields.require(!output.omits_empty_samples || earlier.operations[type.grid] == "origins",
                 "only a result with a row for each sample can omit the empty ones");
  fields.require(!fields.flag("is_sparse") || output.shape.size() == 1,
                 "a sparse result must be a matrix");
  const bool is_bounded = fields.flag("is_bounded");
  const Sizes root = optional_per_axis(fields, "root", saved.axes(), kCells);
  fields.require(!is_bounded || !root.empty() || !saved.shape.empty(), "its bounds have no root");
  read_resizes(fields, saved.axes());
  fields.finish();
  return output;
}

}  // namespace

int64_t elements_of(const Sizes& sizes, const Fields& fields) {
  int64_t elements = 1;
  for (const int64_t size : sizes) {
    if (size > kMostElements / elements)
      fields.fail(listed(sizes) + " is more than " + std::to_string(kMostElements) + " elements");
    elements *= size;
  }
  return elements;
}

Sizes optional_per_axis(Fields& fields, const char* key, int axes, Range range) {
  if (fields.list(key, {0, axes}).empty()) return {};
  return fields.integers(key, {axes, axes}, range);
}

Value::Value(const files::Node& node, Earlier& earlier)
    : Fields(node, "value " + std::to_string(earlier.operations.size())),
      earlier(earlier),
      saved(earlier.saved),
      index(int(earlier.operations.size())),
      axes(saved.axes()) {}

void Value::expect_inputs(Range count) { inputs = integers("inputs", count, {kAbsent, index - 1}); }

int Value::input(size_t place, Kind kind, bool is_optional) const {
  constexpr const char* kNames[] = {"a grid", "a map", "features", "a weight"};
  const int value = int(inputs.at(place));
  if (value == kAbsent ? !is_optional : type(value).kind != kind)
    fail("input " + std::to_string(place) + " must be " + kNames[int(kind)]);
  return value;
}

int Value::made_by(size_t place, const char* operation, bool is_optional) const {
  const int value = int(inputs.at(place));
  if (value == kAbsent ? !is_optional : earlier.operations[value] != operation)
    fail("input " + std::to_string(place) + " must be a value of the operation " + operation);
  return value;
}

int Value::features_like(size_t place, const Type& like) const {
  const int value = input(place, Kind::kFeatures, true);
  if (value == kAbsent) return value;
  const Type& given = type(value);
  if (given.dtype != like.dtype || given.size != like.size || given.grid != like.grid)
    fail("input " + std::to_string(place) + " must have the result's type, channels and sites");
  return value;
}

int Value::weight(size_t place, int64_t elements, bool is_optional) const {
  const int value = made_by(place, "weight", is_optional);
  if (value != kAbsent && type(value).size != elements) {
    fail("input " + std::to_string(place) + " must have " + std::to_string(elements) +
         " elements, got " + std::to_string(type(value).size));
  }
  return value;
}

runtime::Step& Value::add(const char* operation, std::vector<int> from, Type type) {
  saved.program.types.push_back(type);
  std::vector<runtime::Step>& steps = saved.program.stages[0].steps;
  return steps.emplace_back(runtime::Step{operation, std::move(from), {index}, {}});
}

const Output& SavedProgram::output(int index) const {
  if (index < 0 || size_t(index) >= outputs.size()) {
    throw std::invalid_argument("there is no output " + std::to_string(index) + ", only " +
                                std::to_string(outputs.size()));
  }
  return outputs[index];
}

const std::string& program_text(const files::Metadata& metadata) {
  if (!metadata.count("format") || metadata.at("format") != "sparseconv-program")
    throw InvalidFile("it is not a program: save_program writes those");
  const std::string &version = entry(metadata, "format_version"),
                    known = std::to_string(kFormatVersion);
  if (version != known) {
    throw InvalidFile("its format version is " + excerpt(version) + ", but this release reads " +
                      known + ". A newer file needs a newer sparseconv");
  }
  const std::string& text = entry(metadata, "program");
  if (text.size() > kLongestText)
    throw InvalidFile("its program is longer than " + std::to_string(kLongestText) + " bytes");
  return text;
}

void check_checksum(const files::Metadata& metadata, uint32_t found) {
  char digits[9];
  std::snprintf(digits, sizeof(digits), "%08x", unsigned(found));
  const std::string& stated = entry(metadata, "checksum");
  if (stated != digits) {
    throw InvalidFile("it is damaged: its checksum is " + excerpt(stated) +
                      ", but its contents give " + excerpt(digits));
  }
}

SavedProgram read_program(const files::Node& document, const files::TensorTypes& tensors) {
  SavedProgram saved;
  Fields program(document, "the program");
  read_input({program.any("input"), "the input"}, saved);
  Value::Earlier earlier{saved, tensors, {"input", "input"}, {}, {}, {}};
  read_values(program.list("values", {1, kMostValues}), earlier);

  const std::set<std::string> used(saved.weights.begin(), saved.weights.end());
  program.require(used.size() == saved.weights.size(), "two weights name one tensor");
  for (const auto& [name, type] : tensors) {
    if (!used.count(name)) program.fail("no weight names the tensor " + excerpt(name));
  }

  runtime::Stage& stage = saved.program.stages[0];
  std::set<std::string> names;
  for (const files::Node& node : program.list("outputs", {1, kMostOutputs})) {
    const std::string place = "output " + std::to_string(saved.outputs.size());
    const Output& output = saved.outputs.emplace_back(read_output({node, place}, earlier));
    program.require(names.insert(output.name).second, "two outputs have one name");
    stage.outputs.insert(stage.outputs.end(), {output.value, saved.type(output.value).grid});
  }
  for (const Box& box : saved.boxes) stage.outputs.push_back(box.grid);
  program.any("returns");  // how Python arranges the outputs
  program.finish();

  for (const size_t norm : earlier.norms) {
    const Type result = saved.type(stage.steps[norm].outputs[0]);
    stage.steps[norm].outputs.push_back(int(saved.program.types.size()));
    saved.program.types.push_back(
        {Kind::kArray, accumulator(result.dtype), int(kStatistics) * result.size, kAbsent});
  }
  saved.program.constant = saved.program.external;
  return saved;
}

}  // namespace sparseconv::saved
