#include "client/cpp/internal/rpc/launch.h"

namespace ferry::internal {

absl::StatusOr<bool> Launch::OrderStream() {
  MutexLock lock(mutex_);
  const std::shared_ptr<Lane> lane = lane_;
  lock.unlock();  // CallersStream() may run the program's code.
  if (lane == nullptr) return false;
  FERRY_ASSIGN_OR_RETURN(const auto stream, connection_.gpus().CallersStream(lane->gpu));
  FERRY_RETURN_IF_ERROR(stream->Wait(*lane->landed));
  lock.lock();
  if (lane_ == nullptr) return false;
  if (!std::exchange(trusted_, true)) connection_.late_errors().Expect(group_id_);
  return true;
}

void Launch::OnRecorded(std::shared_ptr<Lane> lane) {
  const MutexLock lock(mutex_);
  if (!has_reached_) lane_ = std::move(lane);
  Reach();
}

void Launch::OnOutcome(const absl::Status& outcome) {
  const MutexLock lock(mutex_);
  lane_ = nullptr;
  if (trusted_) connection_.late_errors().Settle(group_id_, outcome);
  Reach();
}

void Launch::Reach() {
  if (!std::exchange(has_reached_, true)) promise_.set_value();
}

}  // namespace ferry::internal
