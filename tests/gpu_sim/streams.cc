// Streams, each a thread that lags behind its callers, and events.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "tests/gpu_sim/sim.h"

namespace gpu_sim {

using Clock = std::chrono::steady_clock;

// In shared memory, if the event is for other processes.
struct EventState {
  std::atomic<uint64_t> recorded = 0;
  std::atomic<uint64_t> completed = 0;
  std::atomic<bool> destroyed = false;
};

// What a CUipcEventHandle holds.
struct EventAddress {
  pid_t process;
  int fd;
};

}  // namespace gpu_sim

struct CUstream_st {
  gpu_sim::Gpu* gpu;
  std::deque<std::pair<gpu_sim::Clock::time_point, gpu_sim::Work>> queue;
  uint64_t enqueued = 0;
  uint64_t finished = 0;
  bool running = false;
  bool destroyed = false;
};

struct CUevent_st {
  gpu_sim::Gpu* gpu;
  std::shared_ptr<gpu_sim::EventState> state;
  int fd = -1;  // Only in the process that exports it.
};

namespace gpu_sim {
namespace {

std::mutex& mutex = *new std::mutex();
auto& progress = *new std::condition_variable();
auto& default_streams = *new std::map<Gpu*, CUstream_st>();
auto& running = *new std::set<CUstream>();
auto& capturing = *new std::set<CUstream>();

CUresult Resolve(CUstream& stream) {
  SIM_TRY(CheckContext());
  const std::lock_guard lock(mutex);
  if (stream == nullptr || stream == CU_STREAM_LEGACY) {
    stream = &default_streams.try_emplace(CurrentGpu(), CUstream_st{CurrentGpu()}).first->second;
  }
  if (stream->gpu == CurrentGpu() && !stream->destroyed) return CUDA_SUCCESS;
  return Refuse(CUDA_ERROR_INVALID_HANDLE, "the stream is destroyed, or of another context");
}

void Drain(CUstream stream) {
  std::unique_lock lock(mutex);
  while (!stream->queue.empty()) {
    auto [due, work] = std::move(stream->queue.front());
    stream->queue.pop_front();
    lock.unlock();
    std::this_thread::sleep_until(due);
    if (stream->gpu->failure == CUDA_SUCCESS) {
      if (const CUresult result = work(); result != CUDA_SUCCESS) stream->gpu->failure = result;
    }
    work = nullptr;
    lock.lock();
    ++stream->finished;
    progress.notify_all();
  }
  stream->running = false;
  running.erase(stream);
}

CUresult CheckEvent(CUevent event) {
  SIM_TRY(CheckContext());
  if (!event->state->destroyed) return CUDA_SUCCESS;
  return Refuse(CUDA_ERROR_INVALID_HANDLE, "the event's exporter has destroyed it");
}

std::shared_ptr<EventState> MapEvent(int fd) {
  void* page = mmap(nullptr, sizeof(EventState), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (page == MAP_FAILED) return nullptr;
  return {static_cast<EventState*>(page), [](void* held) { munmap(held, sizeof(EventState)); }};
}

}  // namespace

CUresult Enqueue(CUstream stream, Work work) {
  static const std::chrono::microseconds kLag(Setting("GPU_SIM_LAG_US", 200));
  SIM_TRY(Resolve(stream));
  const std::lock_guard lock(mutex);
  if (capturing.contains(stream))
    return CUDA_SUCCESS;  // It goes into a graph, which nothing launches.
  stream->queue.emplace_back(Clock::now() + kLag, std::move(work));
  ++stream->enqueued;
  running.insert(stream);
  if (!std::exchange(stream->running, true)) std::thread(Drain, stream).detach();
  return CUDA_SUCCESS;
}

extern "C" {

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  SIM_TRY(CheckContext());
  if (flags != CU_STREAM_NON_BLOCKING) {
    return Refuse(CUDA_ERROR_NOT_SUPPORTED, "only non-blocking streams are simulated");
  }
  *stream = KeepForEver(new CUstream_st{CurrentGpu()});
  return CUDA_SUCCESS;
}

// Its work goes on. The object stays, so that a later use can be refused.
CUresult cuStreamDestroy(CUstream stream) {
  const std::lock_guard lock(mutex);
  stream->destroyed = true;
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
  SIM_TRY(Resolve(stream));
  const std::lock_guard lock(mutex);
  return stream->finished == stream->enqueued ? CheckContext() : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream stream) {
  Count("synchronizations");
  SIM_TRY(Resolve(stream));
  std::unique_lock lock(mutex);
  progress.wait(lock, [stream, count = stream->enqueued] { return stream->finished >= count; });
  return CheckContext();
}

CUresult cuCtxSynchronize() {
  Count("synchronizations");
  SIM_TRY(CheckContext());
  std::unique_lock lock(mutex);
  for (const CUstream stream : capturing) {
    if (stream->gpu == CurrentGpu()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  }
  std::map<CUstream, uint64_t> counts;
  for (const CUstream stream : running) {
    if (stream->gpu == CurrentGpu()) counts[stream] = stream->enqueued;
  }
  for (const auto& [stream, count] : counts) {
    while (stream->finished < count) progress.wait(lock);
  }
  return CheckContext();
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  SIM_TRY(Resolve(stream));
  const std::lock_guard lock(mutex);
  capturing.insert(stream);
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  SIM_TRY(Resolve(stream));
  const std::lock_guard lock(mutex);
  capturing.erase(stream);
  *graph = nullptr;
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  SIM_TRY(Resolve(stream));
  const std::lock_guard lock(mutex);
  *status =
      capturing.contains(stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  return Enqueue(stream, [=] {
    function(data);
    return CUDA_SUCCESS;
  });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  SIM_TRY(CheckContext());
  if ((flags & CU_EVENT_INTERPROCESS) == 0) {
    *event = new CUevent_st{CurrentGpu(), std::make_shared<EventState>()};
    return CUDA_SUCCESS;
  }
  if ((flags & CU_EVENT_DISABLE_TIMING) == 0) return CUDA_ERROR_INVALID_VALUE;
  const int fd = memfd_create("gpu-sim-event", MFD_CLOEXEC);
  if (ftruncate(fd, sizeof(EventState)) != 0) return CUDA_ERROR_OUT_OF_MEMORY;
  *event = new CUevent_st{CurrentGpu(), MapEvent(fd), fd};
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  if (event->fd >= 0) {
    event->state->destroyed = true;
    close(event->fd);
  }
  delete event;
  return CUDA_SUCCESS;
}

CUresult cuIpcGetEventHandle(CUipcEventHandle* handle, CUevent event) {
  if (event->fd < 0) return Refuse(CUDA_ERROR_INVALID_HANDLE, "the event is not interprocess");
  const EventAddress address = {getpid(), IsTold("private-events") ? -1 : event->fd};
  std::memcpy(handle, &address, sizeof(address));
  return CUDA_SUCCESS;
}

CUresult cuIpcOpenEventHandle(CUevent* event, CUipcEventHandle handle) {
  SIM_TRY(CheckContext());
  EventAddress address = {};
  std::memcpy(&address, &handle, sizeof(address));
  if (address.process == getpid()) return Refuse(CUDA_ERROR_INVALID_CONTEXT, "it is our own event");
  const std::string path =
      "/proc/" + std::to_string(address.process) + "/fd/" + std::to_string(address.fd);
  const int fd = open(path.c_str(), O_RDWR | O_CLOEXEC);
  const std::shared_ptr<EventState> state = MapEvent(fd);
  close(fd);
  if (state == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  *event = new CUevent_st{CurrentGpu(), state};
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  Count("event_records");
  SIM_TRY(CheckEvent(event));
  if (event->gpu != CurrentGpu()) {
    return Refuse(CUDA_ERROR_INVALID_HANDLE, "the event is of another context than the stream");
  }
  return Enqueue(stream, [state = event->state, count = ++event->state->recorded] {
    for (uint64_t seen = state->completed; seen < count;) {
      state->completed.compare_exchange_weak(seen, count);
    }
    return CUDA_SUCCESS;
  });
}

CUresult cuEventQuery(CUevent event) {
  Count("event_queries");
  SIM_TRY(CheckEvent(event));
  return event->state->completed >= event->state->recorded ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

// If the process that recorded the event dies first, the stream hangs.
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  SIM_TRY(CheckEvent(event));
  return Enqueue(stream, [state = event->state, count = event->state->recorded.load()] {
    while (state->completed < count) std::this_thread::sleep_for(std::chrono::microseconds(100));
    return CUDA_SUCCESS;
  });
}

}  // extern "C"
}  // namespace gpu_sim
