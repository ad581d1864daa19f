// On the CPU, tasks run one after another, each on all threads.
#include "runtime/executor.h"

#include <cstring>

namespace sparseconv::runtime {

void upload(const void* from, Bytes to, Stream) { std::memcpy(to.data, from, to.size); }

void Executor::drop_graphs() {}

void Executor::copy_sites(Sites from, int32_t* to, CellStatus* status, Stream) {
  const int rows = from.rows.capacity;
  std::copy_n(from.coords, int64_t(rows) * from.width, to);
  *status = {rows, rows, 0};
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
