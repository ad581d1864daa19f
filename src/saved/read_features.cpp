// Weights, and operations on features.
#include "saved/reader.h"

namespace sparseconv::saved {
namespace {

using files::excerpt;
using files::listed;

constexpr const char* kFunctions[] = {"none", "relu", "leaky_relu", "elu",
                                      "gelu", "silu", "sigmoid",    "tanh"};
constexpr const char* kSampleReductions[] = {"sum", "mean", "max"};
constexpr const char* kReductions[] = {"sum", "mean", "max", "max_by_row", "rectified_max"};

// Only a dense result can be wider than a layer, and few operations take one.
Type narrow_features(const Value& value, size_t place) {
  const Type type = value.type(value.input(place, Kind::kFeatures));
  if (type.size > kMostChannels)
    value.fail("it takes at most " + std::to_string(kMostChannels) + " channels");
  return type;
}

// Inputs 0 and 1 are a map and the features that it reads. Gives their type on the map's sites.
Type through_map(const Value& value) {
  const int map = value.input(0, Kind::kMap);
  Type type = value.type(value.input(1, Kind::kFeatures));
  value.require(type.grid == value.earlier.sources.at(map),
                "the features are not on the sites that the map reads");
  type.grid = value.type(map).grid;
  return type;
}

// Appends the mean, variance, weight and bias, which are the last four inputs. Gives epsilon.
double read_statistics(Value& value, int64_t channels, std::vector<int>& inputs) {
  const size_t mean = value.inputs.size() - 4;
  for (size_t place = mean; place < mean + 4; ++place)
    inputs.push_back(value.weight(place, channels));
  value.require((value.inputs[mean] == kAbsent) == (value.inputs[mean + 1] == kAbsent),
                "a norm needs both a mean and a variance, or neither");
  const double eps = value.number("eps");
  value.require(eps >= 0, "eps cannot be negative");
  return eps;
}

}  // namespace

void read_weight(Value& value) {
  constexpr int64_t kMostAxes = 16;
  const std::string& name = value.text("tensor");
  const int dtype = value.choice("dtype", kDTypes);
  const Sizes shape = value.integers("shape", {0, kMostAxes}, {1, kMostElements});
  const auto stored = value.earlier.tensors.find(name);
  if (stored == value.earlier.tensors.end()) value.fail("the file has no tensor " + excerpt(name));
  if (stored->second.dtype != kDTypes[dtype] || stored->second.shape != shape) {
    value.fail("the tensor " + excerpt(name) + " must be " + excerpt(kDTypes[dtype]) +
               " of the shape " + listed(shape) + ", got " + excerpt(stored->second.dtype) +
               " of the shape " + excerpt(listed(stored->second.shape)));
  }
  runtime::Program& program = value.saved.program;
  program.types.push_back({Kind::kArray, DType(dtype), elements_of(shape, value), kAbsent});
  program.external.push_back(value.index);
  value.saved.weights.push_back(name);
}

void read_convolve(Value& value) {
  value.expect_inputs({9, 9});
  Type type = through_map(value);
  const int64_t from = std::exchange(type.size, value.integer("channels", {1, kMostChannels}));
  const int64_t groups = value.integer("groups", {1, kMostChannels});
  value.require(from % groups == 0 && type.size % groups == 0, "groups must divide the channels");
  const int map = int(value.inputs[0]), feats = int(value.inputs[1]);
  const int64_t elements = value.type(map).size * (from / groups) * type.size;
  std::vector<int> inputs = {map,
                             feats,
                             kAbsent,
                             value.features_like(2, type),
                             value.weight(3, elements, false),
                             value.weight(4, type.size)};
  const double eps = read_statistics(value, type.size, inputs);
  const Sizes& given = value.inputs;
  value.require(given[5] != kAbsent || (given[7] == kAbsent && given[8] == kAbsent && eps == 0),
                "its norm has no statistics");
  value.add("convolve", inputs, type).attributes = {{"groups", double(groups)},
                                                    {"out_first", double(value.flag("out_first"))},
                                                    {"transposed", 0.0},
                                                    {"eps", eps},
                                                    {"relu", double(value.flag("relu"))}};
}

void read_norm(Value& value) {
  value.expect_inputs({6, 6});
  const Type type = narrow_features(value, 0);
  std::vector<int> inputs = {int(value.inputs[0]), value.features_like(1, type)};
  const double eps = read_statistics(value, type.size, inputs);
  value.earlier.norms.push_back(value.saved.program.stages[0].steps.size());
  value.add("norm", inputs, type).attributes = {{"eps", eps}, {"relu", double(value.flag("relu"))}};
}

void read_activate(Value& value) {
  value.expect_inputs({2, 2});
  const int feats = value.input(0, Kind::kFeatures);
  const Type type = value.type(feats);
  const std::string function = kFunctions[value.choice("function", kFunctions)];
  value.add("activate", {feats, value.features_like(1, type)}, type).attributes = {
      {"function", function}, {"slope", value.number("slope")}};
}

void read_cat(Value& value) {
  value.expect_inputs({1, kMostChannels});
  Type type = narrow_features(value, 0);
  for (size_t place = 1; place < value.inputs.size(); ++place) {
    const Type part = narrow_features(value, place);
    value.require(part.dtype == type.dtype && part.grid == type.grid,
                  "its inputs must have one type and the same sites");
    type.size += part.size;
  }
  if (type.size > kMostChannels)
    value.fail("it gives more than " + std::to_string(kMostChannels) + " channels");
  value.add("cat", {value.inputs.begin(), value.inputs.end()}, type);
}

void read_convert(Value& value) {
  value.expect_inputs({1, 1});
  const int feats = value.input(0, Kind::kFeatures);
  Type type = value.type(feats);
  type.dtype = DType(value.choice("dtype", kDTypes));
  value.add("columns", {feats}, type).attributes = {{"first", 0.0}};
}

void read_pool(Value& value) {
  value.expect_inputs({2, 2});
  narrow_features(value, 1);
  const Type type = through_map(value);
  const std::vector<int> inputs(value.inputs.begin(), value.inputs.end());
  const std::string reduction = kReductions[value.choice("reduction", kReductions)];
  if (reduction == "rectified_max") return void(value.add("rectified_max", inputs, type));
  runtime::Step& step = value.add("pool", inputs, type);
  step.outputs.push_back(kAbsent), step.attributes = {{"reduction", reduction}};
}

void read_pool_samples(Value& value) {
  value.expect_inputs({2, 2});
  Type type = narrow_features(value, 1);
  const int sites = std::exchange(type.grid, value.made_by(0, "origins"));
  const std::string reduction = kSampleReductions[value.choice("reduction", kSampleReductions)];
  runtime::Step& step = value.add("pool", {sites, int(value.inputs[1])}, type);
  step.outputs.push_back(kAbsent), step.attributes = {{"reduction", reduction}};
}

void read_dense(Value& value) {
  value.expect_inputs({2, 2});
  Type type = narrow_features(value, 1);
  const Box box{std::exchange(type.grid, value.made_by(0, "origins")),
                value.per_axis("shape", kCells), value.per_axis("origin", kOffset),
                value.per_axis("stride", kStep)};
  Sizes sizes = box.shape;
  sizes.push_back(type.size);
  type.size = elements_of(sizes, value);
  if (value.flag("checks_sites")) value.saved.boxes.push_back(box);
  value.add("dense", {box.grid, int(value.inputs[1])}, type).attributes = {
      {"shape", box.shape},
      {"origin", box.origin},
      {"stride", box.stride},
      {"channels_last", double(value.flag("channels_last"))}};
}

}  // namespace sparseconv::saved
