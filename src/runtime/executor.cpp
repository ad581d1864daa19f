#include "runtime/executor.h"

#include "common/elementwise.h"

namespace sparseconv::runtime {

Executor::Executor(std::shared_ptr<const Plan> plan, Bytes arena, Bytes constants)
    : plan_(std::move(plan)), memory_{arena.data, constants.data, {}} {
  if (size_t(arena.size) < plan_->arena_bytes || size_t(constants.size) < plan_->constant_bytes)
    throw std::invalid_argument("the memory is too small for the plan");
}

void Executor::bind(const std::vector<uintptr_t>& addresses) {
  if (addresses.size() != plan_->program.external.size())
    throw std::invalid_argument("expected an address for each external value");
  memory_.external.clear();
  for (const uintptr_t address : addresses) {
    if (!address) throw std::runtime_error("a weight has no memory: its storage was freed");
    memory_.external.push_back(reinterpret_cast<void*>(address));
  }
  drop_graphs();
}

void Executor::prepare(Stream stream) {
  for (const Task& task : plan_->preparation) run(task, stream);
}

void Executor::write_sites(int grid, Sites sites, Stream stream) {
  const Frame frame(*plan_, memory_);
  const Array<int32_t> room = frame.coords(grid);
  if (sites.rows.capacity > room.rows || sites.width != room.cols)
    throw std::invalid_argument("the sites do not fit the plan");
  copy_sites(sites, room.data, frame.status(grid), stream);
}

void Executor::write_features(int value, Matrix feats, Stream stream) {
  const Type& type = plan_->program.types.at(value);
  if (feats.rows > plan_->capacities.at(type.grid) || feats.cols != type.size)
    throw std::invalid_argument("the features do not fit the plan");
  const Matrix room{Frame(*plan_, memory_).floats(value), feats.rows, feats.cols};
  copy_columns(feats, 0, room, 0, feats.cols, Context(stream, plan_->settings, nullptr));
}

void Executor::run(const Task& task, Stream stream) const {
  if (memory_.external.size() != plan_->program.external.size())
    throw std::logic_error("the external values are not bound");
  Frame frame(*plan_, memory_);
  Context context(stream, plan_->settings, frame.bytes(task.scratch).data);
  task.run(frame, context);
}

CellStatus* Executor::statuses_in_arena() const {
  return reinterpret_cast<CellStatus*>(Frame(*plan_, memory_).bytes(plan_->statuses).data);
}

}  // namespace sparseconv::runtime
