// Runs a plan in memory that the caller gives. On a GPU each stage is captured once as a CUDA
// graph, which then serves every cloud that fits the plan's capacities.
#pragma once

#include <memory>

#include "runtime/plan.h"

namespace sparseconv::runtime {

class Executor {
 public:
  Executor(std::shared_ptr<const Plan> plan, Bytes arena, Bytes constants);

  // The addresses of the program's external values, in their order.
  void bind(const std::vector<uintptr_t>& addresses);

  // Fills the constants, for all executors that share them. It overwrites the arena.
  void prepare(Stream stream);

  // These copy an input from the device's memory to the arena. Features take the value's type.
  void write_sites(int grid, Sites sites, Stream stream);
  void write_features(int value, Matrix feats, Stream stream);

  void run(int stage, Stream stream);

  // The status of each of `Plan::grids` in the last run of the first stage, whose results are of no
  // use unless all of them fit. It waits for the grids alone.
  std::vector<CellStatus> statuses(Stream stream);

 private:
  void run(const Task& task, Stream stream) const;
  CellStatus* statuses_in_arena() const;

  // cpu/executor.cpp and cuda/executor.cu each define these, and the public `run` and `statuses`.
  struct Graphs;
  static void copy_sites(Sites from, int32_t* to, CellStatus* status, Stream stream);
  void drop_graphs();

  std::shared_ptr<const Plan> plan_;
  Memory memory_;
  std::shared_ptr<Graphs> graphs_;
};

}  // namespace sparseconv::runtime
