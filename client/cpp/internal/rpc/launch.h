// Internal: lets the caller's GPU stream, instead of the host, wait for a running collective.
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

  // Ready once OnRecorded() or OnOutcome() has been called. Wait for it before OrderStream().
  const std::shared_future<void>& reached() const { return reached_; }

  // Has the caller's stream wait for the collective. False if its outcome is known already.
  absl::StatusOr<bool> OrderStream();

  // The lane's `landed` has been recorded.
  void OnRecorded(std::shared_ptr<Lane> lane);

  // Call as soon as the daemon answers, so that a late error is noted before any later result.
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
  bool trusted_ ABSL_GUARDED_BY(mutex_) = false;  // A wait returned before the outcome was known.
};

}  // namespace ferry::internal
