// Internal: one client's calls, pipelined over one stream.
#pragma once

#include <sys/types.h>

#include <condition_variable>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>

#include "absl/time/time.h"
#include "client/cpp/internal/memory/arena_mapper.h"
#include "client/cpp/internal/memory/gpus.h"
#include "client/cpp/internal/rpc/channel.h"
#include "client/cpp/internal/rpc/late_errors.h"
#include "client/cpp/internal/rpc/worker.h"
#include "client/cpp/internal/staging/claims.h"
#include "client/cpp/internal/weights/publish_watch.h"
#include "core/mutex.h"
#include "core/status.h"

namespace ferry::internal {

// getpid() with no system call, since each tensor of each op asks.
pid_t CurrentProcess();

struct PendingResult {
  uint64_t call_id = 0;
  std::future<absl::StatusOr<v1::Result>> result;
};

// The daemon accepts calls in the order in which they are made. Safe to use from several threads.
class Connection {
 public:
  static absl::StatusOr<std::shared_ptr<Connection>> Open(Channel channel,
                                                          const v1::ConnectRequest& request,
                                                          Gpus::Hooks gpu_hooks);
  ~Connection();

  // An error in a forked child, which has neither gRPC's threads nor ours.
  absl::Status CheckProcess() const;

  const Channel& channel() const { return channel_; }

  // Null if the daemon is remote.
  ArenaMapper* mapper() const { return mapper_.get(); }

  Worker& worker() { return worker_; }
  Claims& claims() { return claims_; }
  Gpus& gpus() { return gpus_; }
  LateErrors& late_errors() { return late_errors_; }
  PublishWatch& publishes() { return publishes_; }

  // Waits for the earlier ops that are to write `array` from a staging buffer.
  absl::Status AwaitClaims(const Array& array, absl::Duration timeout);

  // If a GPU is too full for the call, the program frees its cached memory, and the call is made
  // once more.
  absl::StatusOr<v1::Result> Call(v1::Call call);
  PendingResult Start(v1::Call call);

  // If the wait is interrupted, the call is cancelled.
  absl::StatusOr<v1::Result> Await(PendingResult pending);

  // Whether a future that a call's result fulfils became ready in time.
  template <typename Future>
  absl::StatusOr<bool> AwaitFuture(const Future& future,
                                   absl::Duration timeout = absl::InfiniteDuration()) {
    if (timeout > absl::ZeroDuration()) {
      ReadBriefly(
          [&] { return future.wait_for(std::chrono::seconds(0)) == std::future_status::ready; });
    }
    return channel_.interrupter().Await(future, timeout);
  }

  // Returns the call's id. `reply` must not block, nor hold the last reference to the connection.
  uint64_t Start(v1::Call call, Reply<v1::Result> reply);
  void Cancel(uint64_t call_id);

  // For a call that only waits, so that IsBusy() leaves it out. `on_end` is like a `reply`.
  void Watch(v1::Call call, std::function<void()> on_end);

  // For a call whose result does not matter.
  void Post(v1::Call call);

  // Whether the daemon may be at work for this client; an error once the connection has ended.
  absl::StatusOr<bool> IsBusy();

  // Ends the client. Calls in progress fail, except collectives whose wait has returned. Unless
  // `has_finished`, the daemon treats this as a crash.
  void Close(bool has_finished);

 private:
  Connection(Channel channel, std::unique_ptr<ArenaMapper> mapper,
             std::unique_ptr<CallStream> stream, Gpus::Hooks gpu_hooks);

  void Write(v1::Call call);
  void Write(const v1::SubmitRequest& request);
  void ReadBriefly(absl::FunctionRef<bool()> done);
  void ReadResults();
  void Deliver(v1::SubmitResponse& response);
  void RenewEvery(absl::Duration period);
  bool AwaitStreamEnd(absl::Duration timeout);  // False if it timed out.

  const pid_t process_ = CurrentProcess();
  const Channel channel_;
  const std::unique_ptr<ArenaMapper> mapper_;
  const std::unique_ptr<CallStream> stream_;

  Mutex write_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  bool writable_ ABSL_GUARDED_BY(write_mutex_) = true;

  Mutex mutex_;
  std::condition_variable changed_;
  std::map<uint64_t, Reply<v1::Result>> pending_ ABSL_GUARDED_BY(mutex_);
  uint64_t call_count_ ABSL_GUARDED_BY(mutex_) = 0;
  std::set<uint64_t> watches_ ABSL_GUARDED_BY(mutex_);  // The pending calls made by Watch().
  absl::Status ended_ ABSL_GUARDED_BY(mutex_);
  bool stream_finished_ ABSL_GUARDED_BY(mutex_) = false;

  Claims claims_;
  Gpus gpus_;
  LateErrors late_errors_;
  PublishWatch publishes_;
  Worker worker_;
  std::once_flag close_once_;
  std::thread reader_;
  std::thread renewer_;
};

}  // namespace ferry::internal
