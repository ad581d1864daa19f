// Grids and kernel maps.
#include "runtime/builder.h"

namespace sparseconv::runtime {
namespace {

std::vector<int32_t> narrowed(const std::vector<int64_t>& values) {
  return {values.begin(), values.end()};
}

Array<const int64_t> offsets_in(Bytes buffer, int width) {
  const int64_t dims = width - 1;
  return {reinterpret_cast<const int64_t*>(buffer.data), buffer.size / 8 / dims, dims};
}

}  // namespace

void lower_cells(Builder& builder, const Step& step) {
  const int from = step.inputs[0], to = step.outputs[0];
  builder.add(kGrids, [=, stride = narrowed(step.integers("stride"))](Frame& f, Context& context) {
    const Sites sites = f.sites(from);
    const Array<int32_t> coords = f.coords(to);
    const Bytes workspace = context.bytes(cells_workspace_bytes(sites.rows.capacity));
    if (!context.is_dry)
      cells(sites, stride, coords, {}, {f.status(to)}, workspace, context.stream);
  });
}

// A second input is the shape that the bounds follow from, so that one plan serves every shape.
void lower_reach(Builder& builder, const Step& step) {
  const int from = step.inputs.at(0), root = step.inputs.at(1), to = step.outputs[0];
  const int offsets = builder.offsets(step.integers("offsets"));
  const int resizes = root == kAbsent ? kAbsent : builder.offsets(step.integers("resizes"));
  builder.add(kGrids, [=, &step](Frame& f, Context& context) {
    const Sites sites = f.sites(from);
    const Array<int32_t> coords = f.coords(to);
    Reach rule{offsets_in(f.bytes(offsets), sites.width), int(step.number("most")),
               narrowed(step.integers("lattice")), narrowed(step.integers("scale")),
               bool(step.number("divides"))};
    if (root != kAbsent) {
      int64_t* bounds = context.take<int64_t>(sites.width - 1);
      resize_shape(reinterpret_cast<const int64_t*>(f.bytes(root).data),
                   offsets_in(f.bytes(resizes), sites.width), bounds, context);
      rule.stored_bounds = bounds;
    }
    const Bytes workspace = context.bytes(reach_workspace_bytes(sites.rows.capacity, rule.most));
    if (context.is_dry) return;
    count_reached(sites, rule, int(coords.rows), {f.status(to)}, workspace, context.stream);
    write_reached(sites, rule, coords, workspace, context.stream);
  });
}

void lower_origins(Builder& builder, const Step& step) {
  const int to = step.outputs[0];
  if (builder.plan.capacities[to] != step.number("samples"))
    throw std::invalid_argument("the capacity of the samples' origins must be their number");
  builder.add(kGrids,
              [=](Frame& f, Context& context) { origins(f.coords(to), {f.status(to)}, context); });
}

void lower_map(Builder& builder, const Step& step) {
  const int inputs = step.inputs[0], outputs = step.inputs[1], map = step.outputs[0];
  const int offsets = builder.offsets(step.integers("offsets"));
  const bool mirror = step.number("symmetric");
  const Lane lane = builder.lane_of(map);
  const int hash_table = builder.hash_table(inputs, lane);
  builder.plan.tables[map] = {map, false};
  builder.add(lane, [=, scale = narrowed(step.integers("scale"))](Frame& f, Context& context) {
    const Sites sites = f.sites(inputs), queries = f.sites(outputs);
    const Bytes hashed = f.bytes(hash_table), steps = f.bytes(offsets);
    int32_t* table = f.integers(map);
    if (context.is_dry) return;
    neighbours(sites, hashed, queries, offsets_in(steps, sites.width), scale, mirror, {table},
               context.stream);
  });
}

void lower_transpose(Builder& builder, const Step& step) {
  const int map = step.inputs[0], transposed = step.outputs[0];
  std::vector<Table>& tables = builder.plan.tables;
  if (step.number("symmetric")) {
    tables[transposed] = {tables[map].buffer, !tables[map].mirrored};
    return;
  }
  tables[transposed] = {transposed, false};
  builder.add(builder.lane_of(transposed), [=](Frame& f, Context& context) {
    const Links from = f.links(map), to = f.links(transposed);
    if (context.is_dry) return;
    transpose(from, {f.integers(transposed), to.offsets, to.rows.capacity}, context.stream);
  });
}

}  // namespace sparseconv::runtime
