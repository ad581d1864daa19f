// A program at given capacities: its kernel calls, in lanes that may run side by side, and the
// place of every buffer. Running a plan allocates nothing and reads no size back.
#pragma once

#include <functional>

#include "common/convolution.h"
#include "common/ops.h"
#include "runtime/program.h"

namespace sparseconv::runtime {

// Grids, maps and packed weights depend on no features, so their lanes run ahead of the main one.
// Weight gradients have no lane of their own: beside the rest, they take as long and more memory.
enum Lane { kMain, kGrids, kMaps, kLastMaps = kMaps + 5, kPacking, kLanes };

constexpr bool is_geometry(Lane lane) { return lane >= kGrids && lane <= kLastMaps; }

// The constants outlive a run. The arena's contents need not, so plans can share one. While the
// constants are being filled, all of the arena is scratch memory.
enum class Home { kArena, kConstants, kExternal, kPreparing };

// Buffer v holds value v, and the rest hold what kernels derive from the values.
struct Buffer {
  size_t bytes = 0;
  Home home = Home::kArena;
  size_t offset = 0;  // or for an external one, its place in `Program::external`
};

class Frame;

struct Task {
  int stage;
  Lane lane;
  std::function<void(Frame&, Context&)> run;  // empty in the task that reports the grids' sizes
  int scratch;
  std::vector<int> buffers;   // all that it uses. The first task to use a buffer writes it.
  std::vector<int> waits;     // earlier tasks in other lanes
  bool fills_device = false;  // as in `Context`
};

// A map's table. The transpose of a symmetric map is the same one, mirrored.
struct Table {
  int buffer = kAbsent;
  bool mirrored = false;
};

struct Plan {
  // `capacities` has an entry for each value, of which those of grids matter.
  Plan(Program program, std::vector<int> capacities, Settings settings, Stream stream);
  Plan(const Plan&) = delete;  // its tasks point into it

  Program program;
  std::vector<int> capacities;
  Settings settings;

  std::vector<Buffer> buffers;
  std::vector<Task> tasks;
  int after_maps = 0;             // the task that waits for all of the first stage's geometry
  std::vector<Task> preparation;  // fills the constants
  std::vector<Table> tables;      // by value
  std::vector<int> grids;         // the values, in the order of their statuses
  int statuses = kAbsent;         // the buffer of those
  size_t arena_bytes = 0, constant_bytes = 0;
};

void fuse_reads(Program& program, Settings settings);
void lower(Plan& plan, Stream stream);
void place_buffers(Plan& plan);
void order_lanes(Plan& plan);

// Each of cpu/ and cuda/ defines this. The host's memory may be freed once it returns.
void upload(const void* from, Bytes to, Stream stream);

struct Memory {
  std::byte *arena, *constants;
  std::vector<void*> external;
};

// A task's view of the values. Without memory, it gives their sizes and notes which were asked for.
class Frame {
 public:
  Frame(const Plan& plan, const Memory& memory) : plan_(plan), memory_(&memory) {}
  explicit Frame(const Plan& plan, std::vector<int>* used = nullptr) : plan_(plan), used_(used) {}

  // For operands of which only the sizes matter.
  Frame sizes() const { return Frame(plan_); }

  // Each of these gives an empty result for kAbsent.
  Bytes bytes(int buffer) const;
  Floats floats(int value) const;
  Matrix matrix(int value) const;

  int32_t* integers(int value) const { return reinterpret_cast<int32_t*>(bytes(value).data); }
  CellStatus* status(int grid) const;
  Rows rows(int grid) const;
  Sites sites(int grid) const;
  Array<int32_t> coords(int grid) const;  // all of the capacity, to be written
  Links links(int map) const;

 private:
  const Plan& plan_;
  const Memory* memory_ = nullptr;
  std::vector<int>* used_ = nullptr;
};

}  // namespace sparseconv::runtime
