#include "client/cpp/task.h"

#include "client/cpp/connection.h"

namespace ferry {

absl::Status Task::Wait(absl::Duration timeout) const {
  if (running_ == nullptr) return absl::OkStatus();
  const internal::Connection& connection = *running_->connection;
  FERRY_RETURN_IF_ERROR(connection.CheckProcess());
  FERRY_ASSIGN_OR_RETURN(const bool ended,
                         connection.channel().interrupter().Await(running_->end, timeout));
  if (ended) return running_->end.get().status;
  return absl::DeadlineExceededError("the task is still running after " +
                                     absl::FormatDuration(timeout) + "; wait again, or cancel it");
}

bool Task::done() const {
  // In a fork it would never end, and Wait() says why.
  return running_ == nullptr || !running_->connection->CheckProcess().ok() ||
         running_->end.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void Task::Cancel() const {
  if (!done()) running_->cancel(*running_->connection);
}

int Task::source_rank() const {
  if (running_ == nullptr || source_rank_ >= 0) return source_rank_;
  return Wait(absl::ZeroDuration()).ok() ? running_->end.get().source_rank : -1;
}

}  // namespace ferry
