// Turns steps into tasks. Each operation has one function here, and a line in lower.cpp's table.
#pragma once

#include "runtime/descents.h"
#include "runtime/plan.h"

namespace sparseconv::runtime {

class Builder {
 public:
  using Work = std::function<void(Frame&, Context&)>;

  Builder(Plan& plan, Stream stream)
      : plan(plan), descents(find_descents(plan.program, plan.capacities)), stream_(stream) {}

  // Runs `work` dry, which shows the buffers that it uses and the scratch memory that it needs.
  void add(Lane lane, Work work);
  // The same, for work that is done once and fills constants.
  void prepare(Work work);

  int buffer(size_t bytes, Home home = Home::kArena);
  Context dry() const { return Context(stream_, plan.settings); }
  const Type& type(int value) const { return plan.program.types.at(value); }
  bool is_constant(int value) const;

  // Lowers the step that makes a grid or a map, unless that has been done. They are made at their
  // first use, so that one that only the backward pass reads takes no memory before it.
  void require(int value);

  // These give a buffer, and the first time also add the task that fills it.
  int hash_table(int grid, Lane lane);
  int view(int map, View view);
  int offsets(const std::vector<int64_t>& offsets);

  // The maps onto one grid, and all that derives from them, are made in one lane. That of a large
  // kernel would hold the others up, so it has its own.
  Lane lane_of(int table);

  void lower(const Step& step);

  Plan& plan;
  const std::map<int, Descent> descents;
  std::map<int, int> parents, children;  // by the grid of cells, the buffers of a `Level`
  int stage = 0;
  std::map<int, const Step*> postponed;  // by the value that it makes
  std::map<const Step*, int>
      partials;  // by norm, the buffer in which a convolution leaves its sums

 private:
  Task task(Lane lane, Work work, Home scratch);

  Stream stream_;
  std::map<int, int> hash_tables_;
  std::map<std::pair<int, View>, int> views_;
  std::map<std::vector<int64_t>, int> offsets_;
  std::map<int, Lane> lanes_;
};

// What a task reads in place of the table of a map that has a `Descent`.
std::function<CellMap(const Frame&)> map_in_cells(Builder&, int map);

void lower_cells(Builder&, const Step&);
void lower_reach(Builder&, const Step&);
void lower_origins(Builder&, const Step&);
void lower_map(Builder&, const Step&);
void lower_transpose(Builder&, const Step&);

void lower_convolve(Builder&, const Step&);
void lower_weight_gradient(Builder&, const Step&);
void lower_norm(Builder&, const Step&);
void lower_norm_again(Builder&, const Step&);
void lower_norm_backward(Builder&, const Step&);
void lower_sum_rows(Builder&, const Step&);
void lower_activate(Builder&, const Step&);
void lower_activate_backward(Builder&, const Step&);
void lower_cat(Builder&, const Step&);
void lower_columns(Builder&, const Step&);
void lower_add_arrays(Builder&, const Step&);
void lower_pool(Builder&, const Step&);
void lower_pool_backward(Builder&, const Step&);

void lower_dense(Builder&, const Step&);
void lower_rectified_max(Builder&, const Step&);
void lower_rectified_max_backward(Builder&, const Step&);

}  // namespace sparseconv::runtime
