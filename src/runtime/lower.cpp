#include "runtime/builder.h"

namespace sparseconv::runtime {
namespace {

const std::map<std::string, void (*)(Builder&, const Step&)> kOperations = {
    {"cells", lower_cells},
    {"reach", lower_reach},
    {"origins", lower_origins},
    {"map", lower_map},
    {"transpose", lower_transpose},
    {"convolve", lower_convolve},
    {"weight_gradient", lower_weight_gradient},
    {"norm", lower_norm},
    {"norm_again", lower_norm_again},
    {"norm_backward", lower_norm_backward},
    {"sum_rows", lower_sum_rows},
    {"activate", lower_activate},
    {"activate_backward", lower_activate_backward},
    {"cat", lower_cat},
    {"columns", lower_columns},
    {"add_arrays", lower_add_arrays},
    {"pool", lower_pool},
    {"pool_backward", lower_pool_backward},
    {"dense", lower_dense},
    {"rectified_max", lower_rectified_max},
    {"rectified_max_backward", lower_rectified_max_backward},
};

size_t bytes_of(const Plan& plan, int value) {
  const Type& type = plan.program.types[value];
  const size_t row = type.size * size_of(type.dtype);
  if (type.kind == Kind::kArray) return row;
  return row * plan.capacities.at(type.kind == Kind::kGrid ? value : type.grid);
}

void report_grids(Builder& builder) {
  Plan& plan = builder.plan;
  for (const int grid : plan.grids) builder.require(grid);
  plan.tasks.push_back({0, kOnHost ? kMain : kGrids, {}, kAbsent, plan.grids, {}});
}

// The forward pass begins with all its maps, side by side and beside its first layers. They must be
// done before a kernel that fills the GPU, since theirs would get a turn only between two such,
// and delay the second.
void begin_with_maps(Plan& plan) {
  constexpr int kMostBeside = 16;  // tasks, during which all the maps' scratch memory is in use
  std::vector<Task>& tasks = plan.tasks;
  auto task = std::stable_partition(tasks.begin(), tasks.end(),
                                    [](const Task& each) { return is_geometry(each.lane); });
  for (int beside = 0; !kOnHost && task != tasks.end(); ++task) {
    if (task->lane == kMain && (task->fills_device || ++beside > kMostBeside)) break;
  }
  plan.after_maps = int(task - tasks.begin());
}

}  // namespace

Task Builder::task(Lane lane, Work work, Home scratch) {
  Task task{stage, kOnHost ? kMain : lane, std::move(work), kAbsent, {}, {}};
  Frame frame(plan, &task.buffers);
  Context context = dry();
  task.run(frame, context);
  task.fills_device = context.fills_device;
  if (context.used()) task.buffers.push_back(task.scratch = buffer(context.used(), scratch));
  return task;
}

void Builder::add(Lane lane, Work work) {
  plan.tasks.push_back(task(lane, std::move(work), Home::kArena));
}

void Builder::prepare(Work work) {
  plan.preparation.push_back(task(kMain, std::move(work), Home::kPreparing));
}

int Builder::buffer(size_t bytes, Home home) {
  plan.buffers.push_back({bytes, home});
  return int(plan.buffers.size()) - 1;
}

bool Builder::is_constant(int value) const {
  const std::vector<int>& constant = plan.program.constant;
  return value == kAbsent || std::find(constant.begin(), constant.end(), value) != constant.end();
}

void Builder::require(int value) {
  if (const auto step = postponed.extract(value)) lower(*step.mapped());
}

int Builder::hash_table(int grid, Lane lane) {
  if (!hash_tables_.count(grid)) {
    const int table = hash_tables_[grid] = buffer(hash_table_bytes(plan.capacities[grid]));
    add(lane, [=](Frame& f, Context& context) {
      const Sites sites = f.sites(grid);
      const Bytes memory = f.bytes(table);
      if (!context.is_dry) build_hash_table(sites, memory, {}, context.stream);
    });
  }
  return hash_tables_[grid];
}

int Builder::view(int map, View view) {
  if (view == View::kNone) return kAbsent;
  const std::pair key(plan.tables[map].buffer, view);
  if (!views_.count(key)) {
    const int made = views_[key] = buffer(view_bytes(Frame(plan).links(map), view));
    add(lane_of(key.first),
        [=](Frame& f, Context& context) { make_view(f.links(map), view, f.bytes(made), context); });
  }
  return views_[key];
}

int Builder::offsets(const std::vector<int64_t>& values) {
  if (!offsets_.count(values)) {
    const int copy = offsets_[values] = buffer(values.size() * sizeof(int64_t), Home::kConstants);
    prepare([=](Frame& f, Context& context) {
      if (!context.is_dry) upload(values.data(), f.bytes(copy), context.stream);
    });
  }
  return offsets_[values];
}

Lane Builder::lane_of(int table) {
  constexpr int kMostSharing = 32;  // offsets
  const Lane next = Lane(kMaps + lanes_.size() % (kLastMaps + 1 - kMaps));
  const int owner = type(table).size > kMostSharing ? table : type(table).grid;
  return lanes_.try_emplace(owner, next).first->second;
}

void Builder::lower(const Step& step) {
  const auto found = kOperations.find(step.operation);
  if (found == kOperations.end())
    throw std::invalid_argument("a program has the unknown operation " + step.operation);
  const bool may_skip_map = step.operation == "convolve";  // which is its first input
  std::for_each(step.inputs.begin() + may_skip_map, step.inputs.end(),
                [&](int value) { require(value); });
  found->second(*this, step);
}

void lower(Plan& plan, Stream stream) {
  const Program& program = plan.program;
  Builder builder(plan, stream);
  for (int value = 0; value < int(program.types.size()); ++value) {
    builder.buffer(bytes_of(plan, value));
    if (program.types[value].kind == Kind::kGrid) plan.grids.push_back(value);
  }
  for (size_t i = 0; i < program.external.size(); ++i) {
    Buffer& buffer = plan.buffers.at(program.external[i]);
    buffer.home = Home::kExternal, buffer.offset = i;
  }
  plan.tables.resize(program.types.size());
  plan.statuses = builder.buffer(plan.grids.size() * sizeof(CellStatus));

  for (const Stage& stage : program.stages) {
    std::vector<const Step*> steps;
    for (const Step& step : stage.steps) {
      if (builder.type(step.outputs.at(0)).kind <= Kind::kMap) {
        builder.postponed[step.outputs[0]] = &step;
      } else {
        steps.push_back(&step);
      }
    }
    if (builder.stage == 0) report_grids(builder);  // the host stops at once if one does not fit
    for (const Step* step : steps) builder.lower(*step);
    if (builder.stage == 0) begin_with_maps(plan);
    ++builder.stage;
  }
}

}  // namespace sparseconv::runtime
