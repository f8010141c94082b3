#pragma once

#include <functional>
#include <future>
#include <memory>

#include "absl/time/time.h"
#include "core/status.h"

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
  // Blocks until it has ended, and returns its outcome, as often as asked. If `timeout` passes
  // first, that is DeadlineExceeded, and the task goes on, as it does if the wait is interrupted.
  //
  // If NCCL or FlagCX carries operands that the caller's stream can see, this blocks only until the
  // collective is launched, and has that stream wait for it. Should it then fail, the client's next
  // op or read gives that error.
  absl::Status Wait(absl::Duration timeout = absl::InfiniteDuration()) const;

  // The same, except that it always blocks until the end.
  absl::Status Synchronize(absl::Duration timeout = absl::InfiniteDuration()) const;

  bool done() const;

  // Unless the task has ended, this ends a collective's group, on all ranks. A publish is not taken
  // back.
  void Cancel() const;

  // Who sent, once a Recv has succeeded.
  int source_rank() const;

 private:
  friend class Group;
  friend class internal::WeightSync;

  struct Outcome {
    absl::Status status;
    int source_rank = -1;
  };
  struct Running {
    std::shared_ptr<internal::Connection> connection;  // Also keeps the rank slot alive.
    std::function<void(internal::Connection&)> cancel;
    std::shared_future<Outcome> end;
    uint64_t group_id = 0;
    std::shared_ptr<internal::Launch> launch;  // Null unless a stream can wait for it.
    uint64_t publish_id = 0;                   // PublishWatch's, if it is a publish.
  };

  std::shared_ptr<const Running> running_;  // Null if it had ended when the call returned.
  int source_rank_ = -1;                    // If it was known by then.
};

}  // namespace ferry
