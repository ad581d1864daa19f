// On a GPU, each lane is a stream, and a stage is captured from them as one graph.
#include <array>
#include <mutex>

#include "cuda/runtime.cuh"
#include "runtime/executor.h"

namespace sparseconv::runtime {
namespace {

template <auto Destroy>
struct Deleter {
  template <class T>
  void operator()(T* handle) const {
    if (Destroy(handle) != cudaSuccess) cudaGetLastError();
  }
};

template <class Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Deleter<Destroy>>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Graph = Owned<cudaGraph_t, cudaGraphDestroy>;
using Replay = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

Event new_event() {
  cudaEvent_t event;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  return Event(event);
}

Event event_after(Stream stream) {
  Event event = new_event();
  check(cudaEventRecord(event.get(), native(stream)));
  return event;
}

// Puts a device's lanes into capture, which one thread at a time may do. Nothing runs on them.
class Capture {
 public:
  explicit Capture(Stream beside) : lock_(mutex()), lanes_(lanes_of(beside)) {
    check(cudaStreamBeginCapture(native(lanes_[kMain]), cudaStreamCaptureModeRelaxed));
    const Event start = event_after(lanes_[kMain]);
    for (int lane = kMain + 1; lane < kLanes; ++lane) wait(Lane(lane), start);
  }

  ~Capture() {
    cudaGraph_t abandoned = nullptr;
    if (is_open_ && cudaStreamEndCapture(native(lanes_[kMain]), &abandoned) != cudaSuccess)
      cudaGetLastError();
    Graph{abandoned};
  }

  Stream operator[](Lane lane) const { return lanes_[lane]; }

  void wait(Lane lane, const Event& event) const {
    check(cudaStreamWaitEvent(native(lanes_[lane]), event.get()));
  }

  Replay finish() {
    for (int lane = kMain + 1; lane < kLanes; ++lane) wait(kMain, event_after(lanes_[lane]));
    cudaGraph_t captured;
    is_open_ = false;
    check(cudaStreamEndCapture(native(lanes_[kMain]), &captured));
    const Graph graph(captured);
    cudaGraphExec_t replay;
    check(
        cudaGraphInstantiateWithFlags(&replay, captured, cudaGraphInstantiateFlagUseNodePriority));
    return Replay(replay);
  }

 private:
  using Lanes = std::array<Stream, kLanes>;

  static std::mutex& mutex() {
    static std::mutex one;
    return one;
  }

  // The small kernels of grids and maps go first, since the main lane waits for them.
  static const Lanes& lanes_of(Stream beside) {
    static std::map<int, Lanes> by_device;
    if (!by_device.count(beside.device)) {
      Lanes lanes;
      for (int lane = 0; lane < kLanes; ++lane) {
        const int priority = is_geometry(Lane(lane)) ? -1 : 0;
        lanes[lane] = {beside.device, new_stream(priority, beside)};
      }
      by_device[beside.device] = lanes;
    }
    return by_device[beside.device];
  }

  std::lock_guard<std::mutex> lock_;
  const Lanes& lanes_;
  bool is_open_ = true;
};

// A convolution reads its map before it waits for the kernel just before it.
__global__ void separate() {}

__global__ void write_grid(Sites from, int32_t* to, CellStatus* status) {
  const int rows = from.rows.capacity;
  if (thread_index() == 0) *status = {rows, rows, 0};
  if (thread_index() >= rows) return;
#pragma unroll 4
  for (int64_t i = 0; i < from.width; ++i)
    to[i * rows + thread_index()] = from.coords[i * rows + thread_index()];
}

}  // namespace

// The graph copies the statuses to pinned memory as soon as the grids are made, and then signals.
struct Executor::Graphs {
  std::map<int, Replay> by_stage;
  Event reported = new_event();
  Owned<CellStatus*, cudaFreeHost> statuses;

  explicit Graphs(size_t grids) {
    CellStatus* pinned;
    check(cudaMallocHost(&pinned, std::max<size_t>(grids, 1) * sizeof(CellStatus)));
    statuses.reset(pinned);
  }

  // A run that nobody waited for may still be about to write the statuses.
  ~Graphs() { Deleter<cudaEventSynchronize>()(reported.get()); }
};

void upload(const void* from, Bytes to, Stream stream) {
  check(cudaMemcpyAsync(to.data, from, to.size, cudaMemcpyHostToDevice, native(stream)));
}

void Executor::drop_graphs() {
  if (graphs_) graphs_->by_stage.clear();
}

void Executor::copy_sites(Sites from, int32_t* to, CellStatus* status, Stream stream) {
  launch<write_grid>(for_each(std::max(from.rows.capacity, 1), stream), from, to, status);
}

void Executor::run(int stage, Stream stream) {
  if (!graphs_) graphs_ = std::make_shared<Graphs>(plan_->grids.size());
  Replay& replay = graphs_->by_stage[stage];
  if (!replay) {
    const std::vector<Task>& tasks = plan_->tasks;
    Capture capture(stream);
    std::vector<Event> done(tasks.size());
    for (size_t index = 0; index < tasks.size(); ++index) {
      const Task& task = tasks[index];
      if (task.stage != stage) continue;
      const Stream lane = capture[task.lane];
      bool follows_map = false;
      for (const int earlier : task.waits) {
        capture.wait(task.lane, done[earlier]);
        follows_map |= is_geometry(tasks[earlier].lane);
      }
      if (follows_map && task.lane == kMain) launch<separate>({1, 1, lane});
      if (task.run) {
        run(task, lane);
      } else {
        check(cudaMemcpyAsync(graphs_->statuses.get(), statuses_in_arena(),
                              plan_->grids.size() * sizeof(CellStatus), cudaMemcpyDeviceToHost,
                              native(lane)));
        check(cudaEventRecordWithFlags(graphs_->reported.get(), native(lane),
                                       cudaEventRecordExternal));
      }
      done[index] = event_after(lane);
    }
    replay = capture.finish();
  }
  check(cudaGraphLaunch(replay.get(), native(stream)));
}

std::vector<CellStatus> Executor::statuses(Stream) {
  if (!graphs_) throw std::logic_error("the plan has not run");
  check(cudaEventSynchronize(graphs_->reported.get()));
  return {graphs_->statuses.get(), graphs_->statuses.get() + plan_->grids.size()};
}

}  // namespace sparseconv::runtime
