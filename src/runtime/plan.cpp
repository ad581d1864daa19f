#include "runtime/plan.h"

namespace sparseconv::runtime {

Plan::Plan(Program given, std::vector<int> rows, Settings settings, Stream stream)
    : program(std::move(given)), capacities(std::move(rows)), settings(settings) {
  if (capacities.size() != program.types.size())
    throw std::invalid_argument("a plan needs a capacity for each value");
  fuse_reads(program, settings);
  lower(*this, stream);
  place_buffers(*this);
  order_lanes(*this);
}

Bytes Frame::bytes(int index) const {
  if (index == kAbsent) return {};
  const Buffer& buffer = plan_.buffers.at(index);
  if (used_ && std::find(used_->begin(), used_->end(), index) == used_->end())
    used_->push_back(index);
  const int64_t size = buffer.bytes;
  if (!memory_) return {kNowhere, size};
  if (buffer.home == Home::kExternal)
    return {static_cast<std::byte*>(memory_->external[buffer.offset]), size};
  std::byte* base = buffer.home == Home::kConstants ? memory_->constants : memory_->arena;
  return {base + buffer.offset, size};
}

Floats Frame::floats(int value) const {
  if (value == kAbsent) return {};
  return {bytes(value).data, plan_.program.types[value].dtype};
}

Matrix Frame::matrix(int value) const {
  if (value == kAbsent) return {};
  const Type& type = plan_.program.types.at(value);
  const Rows used = rows(type.grid);
  return {floats(value), used.capacity, int(type.size), used.count};
}

CellStatus* Frame::status(int grid) const {
  bytes(grid);  // a status is written together with its grid
  std::byte* all = memory_ ? memory_->arena + plan_.buffers[plan_.statuses].offset : kNowhere;
  const auto place = std::find(plan_.grids.begin(), plan_.grids.end(), grid);
  return reinterpret_cast<CellStatus*>(all) + (place - plan_.grids.begin());
}

// The host's kernels take plain sizes, and leave the rest of each buffer untouched.
Rows Frame::rows(int grid) const {
  const CellStatus* found = status(grid);
  if (kOnHost) return {nullptr, memory_ ? found->kept : plan_.capacities[grid]};
  return {&found->kept, plan_.capacities[grid]};
}

Sites Frame::sites(int grid) const {
  return {integers(grid), rows(grid), int(plan_.program.types[grid].size)};
}

Array<int32_t> Frame::coords(int grid) const {
  return {integers(grid), plan_.capacities[grid], plan_.program.types[grid].size};
}

Links Frame::links(int map) const {
  const Type& type = plan_.program.types.at(map);
  const Table table = plan_.tables[map];
  return {integers(table.buffer), rows(type.grid), int(type.size), table.mirrored};
}

}  // namespace sparseconv::runtime
