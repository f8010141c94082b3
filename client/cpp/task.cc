#include "client/cpp/task.h"

#include "absl/time/clock.h"
#include "client/cpp/internal/rpc/connection.h"
#include "client/cpp/internal/rpc/launch.h"

namespace ferry {

namespace {

absl::Status StillRunningError(absl::Duration timeout) {
  return absl::DeadlineExceededError("the task is still running after " +
                                     absl::FormatDuration(timeout) + "; wait again, or cancel it");
}

}  // namespace

absl::Status Task::Wait(absl::Duration timeout) const {
  if (running_ == nullptr || running_->launch == nullptr) return Synchronize(timeout);
  const internal::Connection& connection = *running_->connection;
  FERRY_RETURN_IF_ERROR(connection.CheckProcess());
  const absl::Time deadline = absl::Now() + timeout;
  FERRY_ASSIGN_OR_RETURN(const bool reached, connection.channel().interrupter().Await(
                                                 running_->launch->reached(), timeout));
  if (!reached) return StillRunningError(timeout);
  FERRY_ASSIGN_OR_RETURN(const bool ordered, running_->launch->OrderStream());
  return ordered ? absl::OkStatus()
                 : Synchronize(std::max(deadline - absl::Now(), absl::ZeroDuration()));
}

absl::Status Task::Synchronize(absl::Duration timeout) const {
  if (running_ == nullptr) return absl::OkStatus();
  internal::Connection& connection = *running_->connection;
  FERRY_RETURN_IF_ERROR(connection.CheckProcess());
  const uint64_t publish_id = running_->publish_id;
  if (publish_id != 0) connection.publishes().BeginWait(publish_id);
  const absl::StatusOr<bool> ended = connection.AwaitFuture(running_->end->future(), timeout);
  if (publish_id != 0) connection.publishes().EndWait(publish_id, ended.value_or(false));
  FERRY_RETURN_IF_ERROR(ended.status());
  if (!*ended) return StillRunningError(timeout);
  return connection.late_errors().Explain(running_->group_id, running_->end->future().get().status);
}

bool Task::done() const {
  // In a forked child the task would never end, so report it done and let Wait() give the error.
  return running_ == nullptr || !running_->connection->CheckProcess().ok() ||
         running_->end->future().wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void Task::Cancel() const {
  if (!done()) running_->cancel(*running_->connection);
}

void Task::IgnoreError() const {
  if (running_ != nullptr && running_->connection->CheckProcess().ok()) {
    running_->connection->publishes().Ignore(running_->publish_id);
  }
}

int Task::source_rank() const {
  if (running_ == nullptr || source_rank_ >= 0) return source_rank_;
  return Wait(absl::ZeroDuration()).ok() ? running_->end->future().get().source_rank : -1;
}

absl::StatusOr<v1::VersionInfo> Task::WaitForVersion(absl::Duration timeout) const {
  FERRY_RETURN_IF_ERROR(Synchronize(timeout));
  const auto version = running_ ? running_->end->future().get().version : nullptr;
  if (version == nullptr) return InvalidArgument("this task is no publish or prefetch; use Wait()");
  return *version;
}

void Task::OnDone(absl::AnyInvocable<void()> callback) const {
  done() ? callback() : running_->end->Then(std::move(callback));
}

void Task::End::Set(Outcome outcome) {
  promise_.set_value(std::move(outcome));
  std::unique_lock lock(mutex_);
  is_set_ = true;
  auto callbacks = std::move(callbacks_);
  lock.unlock();
  for (auto& callback : callbacks) callback();
}

void Task::End::Then(absl::AnyInvocable<void()> callback) {
  std::unique_lock lock(mutex_);
  if (!is_set_) return callbacks_.push_back(std::move(callback));
  lock.unlock();
  callback();
}

}  // namespace ferry
