// Internal: a collective that a stream may wait for before it has ended.
#pragma once

#include <future>
#include <memory>

#include "client/cpp/internal/rpc/connection.h"
#include "core/mutex.h"

namespace ferry::internal {

// Safe to use from several threads.
class Launch {
 public:
  // The connection must outlive the calls of the methods.
  Launch(Connection& connection, uint64_t group_id)
      : connection_(connection), group_id_(group_id) {}

  // Ready once OrderStream() can answer.
  const std::shared_future<void>& reached() const { return reached_; }

  // Has the caller's stream wait for the collective. False if its outcome is known already.
  absl::StatusOr<bool> OrderStream();

  // The lane's `landed` has been recorded.
  void OnRecorded(std::shared_ptr<Lane> lane);

  // As soon as the daemon's answer comes, so that no later answer overtakes it.
  void OnOutcome(const absl::Status& outcome);

 private:
  void Reach() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Connection& connection_;
  const uint64_t group_id_;
  std::promise<void> promise_;
  const std::shared_future<void> reached_ = promise_.get_future();

  Mutex mutex_;
  std::shared_ptr<Lane> lane_ ABSL_GUARDED_BY(mutex_);  // From the recording until the outcome.
  bool has_reached_ ABSL_GUARDED_BY(mutex_) = false;
  bool trusted_ ABSL_GUARDED_BY(mutex_) = false;  // A wait has returned.
};

}  // namespace ferry::internal
