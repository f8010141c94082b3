// Internal: the GPUs that a client shares with its daemon.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "core/mutex.h"
#include "kernels/cuda/gpu.h"
#include "proto/clients.pb.h"

namespace ferry::internal {

// The events and the stream that order one op with the caller's CUDA stream.
struct Lane {
  cuda::Gpu& gpu;
  // The daemon's events: the client records `ready` after the inputs, the daemon `done` after the
  // op. Both are null if CUDA cannot share them, as across containers; then the host waits instead.
  uint64_t ready_id = 0;
  uint64_t done_id = 0;
  std::unique_ptr<cuda::Event> ready;
  std::unique_ptr<cuda::Event> done;
  // `stream` copies staged outputs back even if nobody waits. `landed` is recorded after that.
  std::unique_ptr<cuda::Stream> stream;
  std::unique_ptr<cuda::Event> landed;
};

// The program and the daemon may number GPUs differently, so they are matched by UUID. A remote
// client, or one that sees no GPU, uses the daemon's numbers. Safe to use from several threads.
class Gpus {
 public:
  using Caller = std::function<absl::StatusOr<v1::Result>(v1::Call)>;

  // As in ConnectOptions.
  struct Hooks {
    std::function<void*(int gpu)> current_stream;
    std::function<bool()> free_cache;
  };

  Gpus(Caller call, bool is_local, Hooks hooks)
      : call_(std::move(call)), is_local_(is_local), hooks_(std::move(hooks)) {}

  // A device's name, from the program's to the daemon's, and back.
  absl::StatusOr<std::string> DaemonName(const std::string& device);
  std::string OwnName(const std::string& daemon_name);

  // The GPU of an array, by its ordinal, or of one of this client's tensors.
  absl::StatusOr<cuda::Gpu*> Find(int ordinal) const;
  absl::StatusOr<cuda::Gpu*> Find(const std::string& daemon_name);

  // Call only on one of the program's own threads, since the current stream is per thread.
  absl::StatusOr<std::unique_ptr<cuda::Stream>> CallersStream(cuda::Gpu& gpu) const;

  // FreeCache() has the program return its cached GPU memory to the driver. False if it had none.
  bool can_free_cache() const { return hooks_.free_cache != nullptr; }
  bool FreeCache() const { return hooks_.free_cache(); }

  // The lane returns to the pool when its last reference is dropped.
  absl::StatusOr<std::shared_ptr<Lane>> TakeLane(cuda::Gpu& gpu);

  // Lets go of the daemon's events.
  void Close();

 private:
  struct Lanes {
    Mutex mutex;
    std::multimap<const cuda::Gpu*, std::unique_ptr<Lane>> idle ABSL_GUARDED_BY(mutex);
    bool closed ABSL_GUARDED_BY(mutex) = false;
  };

  absl::StatusOr<std::unique_ptr<Lane>> NewLane(cuda::Gpu& gpu);
  // Null if this process cannot import the daemon's event.
  absl::StatusOr<std::unique_ptr<cuda::Event>> NewSharedEvent(cuda::Gpu& gpu, uint64_t& id);

  const Caller call_;
  const bool is_local_;
  const Hooks hooks_;
  const std::shared_ptr<Lanes> lanes_ = std::make_shared<Lanes>();

  Mutex mutex_;
  std::map<int, std::string> daemon_names_ ABSL_GUARDED_BY(mutex_);  // By the program's number.
  std::map<std::string, cuda::Gpu*> own_ ABSL_GUARDED_BY(mutex_);    // By the daemon's name.
};

}  // namespace ferry::internal
