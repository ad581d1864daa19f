// Places buffers by their lifetimes, and finds what each task must wait for in other lanes.
#include <array>
#include <numeric>

#include "runtime/plan.h"

namespace sparseconv::runtime {
namespace {

// The other lanes may be this many tasks ahead of the main one.
constexpr int kLead = 48;

// The first and last task during which a buffer must keep its contents.
struct Lifetime {
  int first = INT32_MAX, last = -1;

  void cover(int from, int to) { first = std::min(first, from), last = std::max(last, to); }
  bool meets(Lifetime other) const { return first <= other.last && other.first <= last; }
};

std::vector<Lifetime> lifetimes(const Plan& plan) {
  const int count = int(plan.tasks.size());
  std::vector<Lifetime> lives(plan.buffers.size());
  lives[plan.statuses].cover(0, count);
  for (int stage = 0, begin = 0, end = 0; stage < int(plan.program.stages.size()); ++stage) {
    for (begin = end; end < count && plan.tasks[end].stage == stage; ++end) {
      const Lane lane = plan.tasks[end].lane;
      int first = lane == kMain ? end : std::max(begin, end - kLead), last = end;
      if (stage == 0 && is_geometry(lane)) first = begin, last = plan.after_maps - 1;
      for (const int buffer : plan.tasks[end].buffers) lives[buffer].cover(first, last);
    }
    const Stage& ends = plan.program.stages[stage];
    for (const int value : ends.inputs) lives[value].cover(begin, stage ? begin : count);
    for (const int value : ends.outputs) lives[value].cover(end, end);
  }
  return lives;
}

bool overlap(const Buffer& a, const Buffer& b) {
  return a.home == Home::kArena && b.home == Home::kArena && a.offset < b.offset + b.bytes &&
         b.offset < a.offset + a.bytes;
}

}  // namespace

// Largest first, each in the lowest gap that the buffers alive with it leave.
void place_buffers(Plan& plan) {
  std::vector<Buffer>& buffers = plan.buffers;
  const std::vector<Lifetime> lives = lifetimes(plan);
  std::vector<int> order(buffers.size()), placed;  // the latter by offset
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return buffers[a].bytes > buffers[b].bytes; });
  for (const int index : order) {
    Buffer& buffer = buffers[index];
    const size_t bytes = round_up(buffer.bytes, kAlignment);
    if (buffer.home == Home::kConstants) {
      buffer.offset = plan.constant_bytes, plan.constant_bytes += bytes;
    }
    if (buffer.home == Home::kPreparing) plan.arena_bytes = std::max(plan.arena_bytes, bytes);
    if (buffer.home != Home::kArena || lives[index].last < 0) continue;
    for (const int other : placed) {
      if (!lives[index].meets(lives[other])) continue;
      if (buffer.offset + bytes <= buffers[other].offset) break;
      buffer.offset = std::max(buffer.offset,
                               buffers[other].offset + round_up(buffers[other].bytes, kAlignment));
    }
    const auto is_lower = [&](int a, int b) { return buffers[a].offset < buffers[b].offset; };
    placed.insert(std::upper_bound(placed.begin(), placed.end(), index, is_lower), index);
    plan.arena_bytes = std::max(plan.arena_bytes, buffer.offset + bytes);
  }
}

// A task waits for the writer of what it reads, and for every user of the memory that it writes
// over. Stages run one after another, so only tasks of the same stage matter.
void order_lanes(Plan& plan) {
  using ByLane = std::array<int, kLanes>;
  ByLane none;
  none.fill(kAbsent);
  constexpr int kCaller = -2;
  std::vector<int> writers(plan.buffers.size(), kAbsent);
  std::vector<ByLane> last_users(plan.buffers.size(), none);
  std::vector<ByLane> awaited(kLanes, none);
  for (const Stage& stage : plan.program.stages) {
    for (const int value : stage.inputs) writers[value] = kCaller;
  }

  for (int index = 0; index < int(plan.tasks.size()); ++index) {
    Task& task = plan.tasks[index];
    ByLane needed = none;
    const auto need = [&](int earlier) {
      if (earlier < 0 || plan.tasks[earlier].stage != task.stage) return;
      int& latest = needed[plan.tasks[earlier].lane];
      latest = std::max(latest, earlier);
    };
    for (int earlier = 0; index == plan.after_maps && earlier < index; ++earlier) {
      if (plan.tasks[earlier].run && is_geometry(plan.tasks[earlier].lane)) need(earlier);
    }
    for (const int buffer : task.buffers) {
      if (plan.buffers[buffer].home != Home::kArena) continue;
      if (writers[buffer] == kAbsent) {
        for (size_t other = 0; other < plan.buffers.size(); ++other) {
          if (!overlap(plan.buffers[buffer], plan.buffers[other])) continue;
          for (const int user : last_users[other]) need(user);
        }
        writers[buffer] = index;
      }
      need(writers[buffer]);
      last_users[buffer][task.lane] = index;
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      if (lane == task.lane || needed[lane] <= awaited[task.lane][lane]) continue;
      task.waits.push_back(awaited[task.lane][lane] = needed[lane]);
    }
  }
}

}  // namespace sparseconv::runtime
