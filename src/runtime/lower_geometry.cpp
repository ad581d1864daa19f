// Grids and kernel maps.
#include "common/elementwise.h"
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

bool is_identity(const Step& map, int64_t axes) {
  return map.number("symmetric") && map.integers("offsets") == std::vector<int64_t>(axes);
}

}  // namespace

std::function<CellMap(const Frame&)> map_in_cells(Builder& builder, int map) {
  const Descent& descent = builder.descents.at(map);
  const int cells = descent.cells;
  const bool is_listed = builder.children.count(cells);
  const bool is_for_cells = builder.type(map).grid == cells;
  if (!is_listed) {
    builder.children[cells] =
        builder.buffer(size_t(builder.plan.capacities[cells]) * kChildren * sizeof(int32_t));
  }
  const auto level = [=, parents = builder.parents.at(cells),
                      children = builder.children[cells]](const Frame& f) {
    const auto& steps = descent.steps;
    return Level{f.sites(descent.sites),
                 f.sites(cells),
                 {steps[0], steps[1], steps[2]},
                 f.integers(parents),
                 f.integers(children)};
  };
  if (!is_listed) {
    builder.add(builder.lane_of(map),
                [=](Frame& f, Context& context) { list_children(level(f), context); });
  }
  builder.require(descent.around);
  return [=](const Frame& f) {
    const Links around = descent.around == kAbsent ? Links{} : f.links(descent.around);
    return CellMap{level(f), is_for_cells, descent.size, around};
  };
}

void lower_cells(Builder& builder, const Step& step) {
  const int from = step.inputs[0], to = step.outputs[0];
  const auto descends = [&](const auto& descent) { return descent.second.cells == to; };
  const int parents = builder.parents[to] =
      std::any_of(builder.descents.begin(), builder.descents.end(), descends)
          ? builder.buffer(builder.plan.capacities[from] * sizeof(int32_t))
          : kAbsent;
  builder.add(kGrids, [=, stride = narrowed(step.integers("stride"))](Frame& f, Context& context) {
    const Sites sites = f.sites(from);
    const Array<int32_t> coords = f.coords(to);
    const Bytes workspace = context.bytes(cells_workspace_bytes(sites.rows.capacity));
    int32_t* inverse = f.integers(parents);
    if (!context.is_dry)
      cells(sites, stride, coords, {inverse}, {f.status(to)}, workspace, context.stream);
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
  builder.plan.tables[map] = {map, false};
  const Lane lane = builder.lane_of(map);
  if (is_identity(step, builder.type(inputs).size - 1)) {
    return builder.add(lane, [=](Frame& f, Context& context) {
      number_rows(f.rows(outputs), f.integers(map), context);
    });
  }
  if (builder.descents.count(map)) {
    return builder.add(lane, [=, source = map_in_cells(builder, map)](Frame& f, Context& context) {
      write_table(source(f), f.integers(map), context);
    });
  }
  const int offsets = builder.offsets(step.integers("offsets"));
  const bool mirror = step.number("symmetric");
  const int hash_table = builder.hash_table(inputs, lane);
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
  const Lane lane = builder.lane_of(transposed);
  if (builder.descents.count(map) && builder.descents.at(map).size == 2) {
    return builder.add(lane, [=, source = map_in_cells(builder, map)](Frame& f, Context& context) {
      write_transposed(source(f).level, f.integers(transposed), context);
    });
  }
  builder.add(lane, [=](Frame& f, Context& context) {
    const Links from = f.links(map), to = f.links(transposed);
    if (context.is_dry) return;
    transpose(from, {f.integers(transposed), to.offsets, to.rows.capacity}, context.stream);
  });
}

}  // namespace sparseconv::runtime
