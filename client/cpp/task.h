#pragma once

#include <functional>
#include <future>
#include <memory>

#include <mutex>
#include <vector>
#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "core/status.h"
#include "proto/weights.pb.h"

namespace ferry {

namespace internal {
class Connection;
class Launch;
class WeightSync;
}  // namespace internal

// A collective, a publish or a prefetch that has been accepted. Dropping this does not stop it. Any
// thread may call any method.
class Task {
 public:
  // Blocks until the task has ended, and returns its outcome; may be repeated. If `timeout` passes
  // first, returns DeadlineExceeded. Neither that nor an interruption stops the task.
  //
  // If NCCL or FlagCX carries operands that the caller's stream can see, this blocks only until the
  // collective is launched, and has that stream wait for it. Should it then fail, the client's next
  // op or read gives that error.
  absl::Status Wait(absl::Duration timeout = absl::InfiniteDuration()) const;

  // Like Wait(), but always blocks until the task has ended.
  absl::Status Synchronize(absl::Duration timeout = absl::InfiniteDuration()) const;

  bool done() const;

  // Unless the task has ended, this ends a collective's group, on all ranks. A publish is not taken
  // back.
  void Cancel() const;

  // For a publish whose failure the program learns of in another way: only a wait reports it, and
  // neither a later publish nor Close() does.
  void IgnoreError() const;

  // Who sent, once a Recv has succeeded.
  int source_rank() const;

  // Wait(), for the version that a publish has committed or a prefetch has brought.
  absl::StatusOr<v1::VersionInfo> WaitForVersion(
      absl::Duration timeout = absl::InfiniteDuration()) const;

  // Calls `callback` once done() is true, for an event loop. It runs at once, or else on one of the
  // client's threads, and must neither block nor use the client.
  void OnDone(absl::AnyInvocable<void()> callback) const;

 private:
  friend class Group;
  friend class internal::WeightSync;

  struct Outcome {
    absl::Status status;
    int source_rank = -1;
    std::shared_ptr<const v1::VersionInfo> version;
  };

  // A future with callbacks.
  class End {
   public:
    const std::shared_future<Outcome>& future() const { return future_; }
    void Set(Outcome outcome);
    void Then(absl::AnyInvocable<void()> callback);

   private:
    std::promise<Outcome> promise_;
    const std::shared_future<Outcome> future_ = promise_.get_future();
    std::mutex mutex_;
    bool is_set_ = false;
    std::vector<absl::AnyInvocable<void()>> callbacks_;
  };
  struct Running {
    std::shared_ptr<internal::Connection> connection;  // Also keeps the rank slot alive.
    std::function<void(internal::Connection&)> cancel;
    std::shared_ptr<End> end;
    uint64_t group_id = 0;
    std::shared_ptr<internal::Launch> launch;  // Null unless a GPU stream can wait for the task.
    uint64_t publish_id = 0;                   // PublishWatch's, if it is a publish.
  };

  std::shared_ptr<const Running> running_;  // Null if the task ended before the call returned.
  int source_rank_ = -1;                    // If known when the call returned.
};

}  // namespace ferry
