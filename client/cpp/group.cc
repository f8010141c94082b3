#include "client/cpp/group.h"

#include <atomic>
#include <future>

#include "client/cpp/connection.h"
#include "core/wire.h"

namespace ferry {

struct internal::Seat {
  ~Seat() {
    if (!closed) connection->Post(LeaveCall());
  }

  v1::Call LeaveCall() const {
    v1::Call call;
    call.mutable_leave_group()->set_group_id(id);
    return call;
  }

  std::shared_ptr<Connection> connection;
  uint64_t id = 0;
  int rank = 0;
  int size = 0;
  std::atomic<bool> closed = false;
};

struct Task::Running {
  std::shared_ptr<internal::Seat> seat;
  uint64_t id = 0;
  std::shared_future<absl::StatusOr<v1::Result>> end;
};

namespace {

template <typename Request>
void SetOptions(uint64_t group_id, const CollectiveOptions& options, Request& request) {
  request.mutable_task()->set_sync_op(options.sync_op);
  if (options.timeout) *request.mutable_task()->mutable_timeout() = ToProto(*options.timeout);
  request.mutable_collective()->set_group_id(group_id);
  request.mutable_collective()->set_use_calc_stream(options.use_calc_stream);
}

}  // namespace

absl::Status Task::Wait(absl::Duration timeout) const {
  if (running_ == nullptr) return absl::OkStatus();
  FERRY_RETURN_IF_ERROR(running_->seat->connection->CheckProcess());
  // No task outlives a year, and a longer wait would overflow the clock.
  if (timeout < absl::Hours(366 * 24) &&
      running_->end.wait_for(absl::ToChronoNanoseconds(timeout)) != std::future_status::ready) {
    return absl::DeadlineExceededError("the task is still running after " +
                                       absl::FormatDuration(timeout) +
                                       "; wait again, or cancel it");
  }
  return running_->end.get().status();
}

bool Task::done() const {
  return running_ == nullptr ||
         running_->end.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void Task::Cancel() const {
  if (done()) return;
  v1::Call call;
  call.mutable_cancel_task()->set_task_id(running_->id);
  running_->seat->connection->Post(std::move(call));
}

Group::Group(std::shared_ptr<internal::Connection> connection, uint64_t id, int rank, int size)
    : seat_(new internal::Seat{std::move(connection), id, rank, size}) {}

int Group::rank() const { return seat_->rank; }
int Group::size() const { return seat_->size; }

absl::StatusOr<Task> Group::AllGather(std::vector<Tensor>& out, const Tensor& input,
                                      const CollectiveOptions& options) const {
  v1::Call call;
  absl::Status encoded;
  for (const Tensor& tensor : out) {
    encoded.Update(
        tensor.Encode(*seat_->connection, *call.mutable_all_gather()->add_output_list()));
  }
  FERRY_ASSIGN_OR_RETURN(const v1::Result result,
                         CallAllGather(std::move(call), encoded, input, options));
  for (const v1::TensorInfo& made : result.all_gather().output_list()) {
    out.push_back(Tensor(seat_->connection, made));
  }
  return Track(result.all_gather().task_id());
}

absl::StatusOr<Task> Group::AllGather(const Tensor& out, const Tensor& input,
                                      const CollectiveOptions& options) const {
  v1::Call call;
  const absl::Status encoded =
      out.Encode(*seat_->connection, *call.mutable_all_gather()->mutable_output_tensor());
  FERRY_ASSIGN_OR_RETURN(const v1::Result result,
                         CallAllGather(std::move(call), encoded, input, options));
  return Track(result.all_gather().task_id());
}

absl::StatusOr<v1::Result> Group::CallAllGather(v1::Call call, absl::Status encoded,
                                                const Tensor& input,
                                                const CollectiveOptions& options) const {
  v1::AllGatherRequest& request = *call.mutable_all_gather();
  SetOptions(seat_->id, options, request);
  encoded.Update(input.Encode(*seat_->connection, *request.mutable_input()));
  // Even a call that we refuse goes to the daemon, or the other ranks would wait for it.
  request.mutable_collective()->set_refusal(std::string(encoded.message()));
  return seat_->connection->Call(std::move(call));
}

absl::StatusOr<Task> Group::Barrier(const CollectiveOptions& options) const {
  v1::Call call;
  SetOptions(seat_->id, options, *call.mutable_barrier());
  FERRY_ASSIGN_OR_RETURN(const v1::Result result, seat_->connection->Call(std::move(call)));
  return Track(result.barrier().task_id());
}

absl::Status Group::Close() const {
  if (seat_->closed.exchange(true)) return absl::OkStatus();
  return seat_->connection->Call(seat_->LeaveCall()).status();
}

// Asks for the outcome at once, so that polling costs no call, and a dropped task still closes.
Task Group::Track(uint64_t task_id) const {
  Task task;
  if (task_id == 0) return task;
  v1::Call call;
  call.mutable_wait_task()->set_task_id(task_id);
  task.running_ = std::make_shared<Task::Running>(
      Task::Running{seat_, task_id, seat_->connection->Start(std::move(call))});
  return task;
}

}  // namespace ferry
