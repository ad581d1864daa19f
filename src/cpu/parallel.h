// Loops on the team's threads. Their bodies must not throw.
#pragma once

#include <algorithm>
#include <atomic>

#include "common/types.h"
#include "cpu/team.h"

namespace sparseconv::cpu {

inline int thread_count(Stream stream) { return int(stream.handle); }

// Calls `body(task, worker)` for each task, handing them out in order to whichever worker is free.
// One thread opens no parallel region, which would hang in a forked process.
template <class Body>
void parallel_tasks(Stream stream, int64_t tasks, const Body& body) {
  std::atomic<int64_t> next_task{0};
  std::atomic<int> next_worker{0};
  auto work = [&] {
    const int worker = next_worker++;
    for (int64_t task; (task = next_task++) < tasks;) body(task, worker);
  };
  if (thread_count(stream) == 1 || tasks <= 1) return work();
  using Work = decltype(work);
  // Always the whole team: libgomp ends the threads that a smaller one leaves out.
  run_team(thread_count(stream), [](void* task) { (*static_cast<Work*>(task))(); }, &work);
}

// Calls `body(begin, end)` on the pieces of [0, size) that start at multiples of `grain`.
template <class Index, class Body>
void parallel_ranges(Stream stream, Index size, int64_t grain, const Body& body) {
  parallel_tasks(stream, ceil_div(int64_t(size), grain), [&](int64_t task, int) {
    body(Index(task * grain), Index(std::min<int64_t>((task + 1) * grain, size)));
  });
}

template <class T>
void parallel_fill(Stream stream, T* data, int64_t size, T value) {
  constexpr int64_t kHugePage = 2 << 20;
  parallel_ranges(stream, size, kHugePage / sizeof(T),
                  [=](int64_t begin, int64_t end) { std::fill(data + begin, data + end, value); });
}

}  // namespace sparseconv::cpu
