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
        const int priority = lane == kTrailing ? 0 : lane == kMain || lane == kPacking ? -1 : -2;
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

__global__ void write_status(CellStatus* status, int rows) { *status = {rows, rows, 0}; }

// A copy and an event in the graph would hold up all of its lanes.
__global__ void report(const CellStatus* statuses, int count, CellStatus* copies,
                       volatile uint32_t* reports) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) copies[i] = statuses[i];
  __threadfence_system();
  __syncthreads();
  if (threadIdx.x == 0) *reports = *reports + 1;
}

template <class T>
Owned<T*, cudaFreeHost> pinned(size_t count) {
  T* memory;
  check(cudaMallocHost(&memory, std::max<size_t>(count, 1) * sizeof(T)));
  return Owned<T*, cudaFreeHost>(memory);
}

}  // namespace

// The first stage's graph copies the statuses to the host as soon as the grids are made, and then
// counts that report.
struct Executor::Graphs {
  std::map<int, Replay> by_stage;
  Owned<CellStatus*, cudaFreeHost> statuses;
  Owned<uint32_t*, cudaFreeHost> reports = pinned<uint32_t>(1);
  uint32_t runs = 0;
  Event finished = new_event();

  explicit Graphs(size_t grids) : statuses(pinned<CellStatus>(grids)) { *reports = 0; }

  // A run that nobody waited for may still be about to report.
  ~Graphs() { Deleter<cudaEventSynchronize>()(finished.get()); }

  void await_report() const {
    const volatile uint32_t* count = reports.get();
    cudaError_t state = cudaErrorNotReady;
    while (*count != runs && state == cudaErrorNotReady) state = cudaEventQuery(finished.get());
    if (state != cudaErrorNotReady) check(state);
    std::atomic_thread_fence(std::memory_order_acquire);
  }
};

void upload(const void* from, Bytes to, Stream stream) {
  check(cudaMemcpyAsync(to.data, from, to.size, cudaMemcpyHostToDevice, native(stream)));
}

void Executor::drop_graphs() {
  if (graphs_) graphs_->by_stage.clear();
}

void Executor::set_rows(int grid, int rows, Stream stream) {
  if (rows < 0 || rows > plan_->capacities.at(grid))
    throw std::invalid_argument("the sites do not fit the plan");
  launch<write_status>({1, 1, stream}, Frame(*plan_, memory_).status(grid), rows);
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
        launch<report>({1, 32, lane}, statuses_in_arena(), int(plan_->grids.size()),
                       graphs_->statuses.get(), graphs_->reports.get());
      }
      done[index] = event_after(lane);
    }
    replay = capture.finish();
  }
  check(cudaGraphLaunch(replay.get(), native(stream)));
  if (stage > 0) return;
  ++graphs_->runs;
  check(cudaEventRecord(graphs_->finished.get(), native(stream)));
}

std::vector<CellStatus> Executor::statuses(Stream) {
  if (!graphs_) throw std::logic_error("the plan has not run");
  graphs_->await_report();
  return {graphs_->statuses.get(), graphs_->statuses.get() + plan_->grids.size()};
}

}  // namespace sparseconv::runtime
