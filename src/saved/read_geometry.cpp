// Shapes, grids and kernel maps.
#include "saved/reader.h"

namespace sparseconv::saved {
namespace {

// Indices have 32 bits, which the executor takes for this type.
constexpr DType kIndices = DType::kFloat32;

Type grid_type(const Value& value) { return {Kind::kGrid, kIndices, value.axes + 1, kAbsent}; }

Sizes read_offsets(Value& value) {
  const Sizes offsets = value.integers("offsets", {value.axes, kMostOffsets * value.axes}, kOffset);
  value.require(offsets.size() % value.axes == 0, "each offset needs a number for each axis");
  return offsets;
}

// How many of the offsets can take one site to multiples of `lattice`.
int most_on_lattice(const Sizes& offsets, const Sizes& lattice) {
  std::map<Sizes, int> counts;
  int most = 0;
  for (auto offset = offsets.begin(); offset != offsets.end();) {
    Sizes rests;
    for (const int64_t step : lattice) rests.push_back((*offset++ % step + step) % step);
    most = std::max(most, ++counts[rests]);
  }
  return most;
}

bool reverse_to_their_negatives(const Sizes& offsets, size_t axes) {
  for (size_t i = 0; i < offsets.size(); ++i) {
    if (offsets[i] != -offsets[offsets.size() - (i / axes + 1) * axes + i % axes]) return false;
  }
  return true;
}

}  // namespace

Sizes read_resizes(Fields& fields, int axes) {
  constexpr int64_t kMostResizes = 1024;
  const Sizes resizes = fields.integers("resizes", {0, kMostResizes * 3 * axes}, kOffset);
  fields.require(resizes.size() % (3 * axes) == 0, "a resize needs three numbers for each axis");
  for (size_t i = 0; i < resizes.size(); ++i) {
    const bool is_term = i / axes % 3 == 1;
    fields.require(is_term || (resizes[i] >= kStep.least && resizes[i] <= kStep.most),
                   "a resize must multiply and divide by positive numbers of 32 bits");
  }
  return resizes;
}

void read_shape(Value& value) {
  SavedProgram& saved = value.saved;
  const Sizes sizes = optional_per_axis(value, "sizes", value.axes, kCells);
  value.require(!sizes.empty() || !saved.shape.empty(), "the input has no shape");
  saved.shapes[value.index] = sizes;
  saved.program.types.push_back({Kind::kArray, kIndices, 2 * value.axes, kAbsent});
  saved.program.stages[0].inputs.push_back(value.index);
}

void read_cells(Value& value) {
  value.expect_inputs({1, 1});
  const Sizes stride = value.per_axis("stride", kStep);
  value.add("cells", {value.input(0, Kind::kGrid)}, grid_type(value)).attributes = {
      {"stride", stride}};
}

void read_reach(Value& value) {
  value.expect_inputs({2, 2});
  const int from = value.input(0, Kind::kGrid), root = value.made_by(1, "shape", true);
  const Sizes offsets = read_offsets(value), lattice = value.per_axis("lattice", kStep);
  const Sizes scale = optional_per_axis(value, "scale", value.axes, kStep);
  const Sizes resizes = read_resizes(value, value.axes);
  value.require(resizes.empty() == (root == kAbsent), "bounds need a shape and its resizes");
  value.add("reach", {from, root}, grid_type(value)).attributes = {
      {"offsets", offsets}, {"most", double(most_on_lattice(offsets, lattice))},
      {"lattice", lattice}, {"divides", double(value.flag("divides"))},
      {"scale", scale},     {"resizes", resizes}};
}

// A session gives it its number of samples.
void read_origins(Value& value) {
  value.add("origins", {}, grid_type(value));
  value.saved.origins.push_back(value.index);
}

void read_map(Value& value) {
  value.expect_inputs({2, 2});
  const int from = value.input(0, Kind::kGrid), to = value.input(1, Kind::kGrid);
  const Sizes offsets = read_offsets(value);
  const Sizes scale = optional_per_axis(value, "scale", value.axes, kStep);
  const bool symmetric = value.flag("symmetric");
  value.require(!symmetric || (from == to && scale.empty() &&
                               reverse_to_their_negatives(offsets, value.axes)),
                "it is not symmetric");
  value.earlier.sources[value.index] = from, value.earlier.symmetric[value.index] = symmetric;
  const Type type{Kind::kMap, kIndices, int64_t(offsets.size()) / value.axes, to};
  value.add("map", {from, to}, type).attributes = {
      {"offsets", offsets}, {"scale", scale}, {"symmetric", double(symmetric)}};
}

void read_transpose(Value& value) {
  value.expect_inputs({1, 1});
  const int map = value.made_by(0, "map");
  Type type = value.type(map);
  value.earlier.sources[value.index] = std::exchange(type.grid, value.earlier.sources.at(map));
  value.add("transpose", {map}, type).attributes = {
      {"symmetric", double(value.earlier.symmetric.at(map))}};
}

}  // namespace sparseconv::saved
