// On the CPU, tasks run one after another, each on all threads.
#include "runtime/executor.h"

#include <cstring>

namespace sparseconv::runtime {

void upload(const void* from, Bytes to, Stream) { std::memcpy(to.data, from, to.size); }

void Executor::drop_graphs() {}

void Executor::set_rows(int grid, int rows, Stream) {
  if (rows < 0 || rows > plan_->capacities.at(grid))
    throw std::invalid_argument("the sites do not fit the plan");
  *Frame(*plan_, memory_).status(grid) = {rows, rows, 0};
}

void Executor::run(int stage, Stream stream) {
  for (const Task& task : plan_->tasks) {
    if (task.stage != stage) continue;
    if (task.run) {
      run(task, stream);
      continue;
    }
    for (const CellStatus& status : statuses(stream)) {
      if (status.found > status.kept || status.overflow) return;
    }
  }
}

std::vector<CellStatus> Executor::statuses(Stream) {
  return {statuses_in_arena(), statuses_in_arena() + plan_->grids.size()};
}

}  // namespace sparseconv::runtime
