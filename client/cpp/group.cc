#include "client/cpp/group.h"

#include <atomic>

#include "client/cpp/internal/rpc/connection.h"
#include "client/cpp/internal/rpc/launch.h"
#include "client/cpp/internal/staging/staging.h"
#include "core/text.h"
#include "core/wire.h"

namespace ferry {

using internal::Use;

struct internal::RankSlot {
  ~RankSlot() {
    if (closed || !connection().CheckProcess().ok()) return;
    connection().late_errors().Await(id);
    connection().Post(LeaveCall());
  }

  Connection& connection() const { return *stager->connection(); }

  // The shrunk group reuses this id, so the daemon would run the call on that group.
  absl::Status CheckNotShrunk() const {
    return shrunk ? absl::NotFoundError("this group has shrunk; use the one that shrink returned")
                  : absl::OkStatus();
  }

  // Recovers or shrinks. `request` is a part of `call`.
  template <typename Request>
  absl::StatusOr<v1::Result> Rejoin(v1::Call& call, Request& request,
                                    std::optional<absl::Duration> timeout) const {
    FERRY_RETURN_IF_ERROR(connection().CheckProcess());
    FERRY_RETURN_IF_ERROR(CheckNotShrunk());
    connection().late_errors().Await(id);
    FERRY_RETURN_IF_ERROR(connection().late_errors().Take());
    request.set_group_id(id);
    if (timeout) *request.mutable_timeout() = ToProto(*timeout);
    return connection().Call(std::move(call));
  }

  v1::Call LeaveCall() const {
    v1::Call call;
    call.mutable_leave_group()->set_group_id(id);
    return call;
  }

  std::shared_ptr<Stager> stager;
  uint64_t id = 0;
  int rank = 0;
  int size = 0;
  std::vector<int> former_ranks;
  std::atomic<bool> closed = false;
  std::atomic<bool> shrunk = false;
};

// One collective, from its request to its task.
template <typename Request, typename Response>
class Group::Call {
 public:
  Call(const Group& group, Request* (v1::Call::*request_field)(),
       Response* (v1::Result::*response_field)(), const CollectiveOptions& options)
      : slot_(group.slot_),
        staging_(std::make_shared<internal::Staging>(
            slot_->stager, options.timeout.value_or(absl::InfiniteDuration()))),
        request_((call_.*request_field)()),
        response_field_(response_field),
        refusal_(options.refusal) {
    request_->mutable_task()->set_sync_op(options.sync_op);
    if (options.timeout) *request_->mutable_task()->mutable_timeout() = ToProto(*options.timeout);
    request_->mutable_collective()->set_group_id(slot_->id);
    request_->mutable_collective()->set_use_calc_stream(options.use_calc_stream);
  }

  Request* operator->() { return request_; }
  const Response& response() { return *(result_.*response_field_)(); }

  template <typename Given, typename Proto>
  void Add(const Given& operand, Use use, Proto* proto) {
    if (refusal_.empty()) staging_->Add(operand, use, *proto);
  }

  absl::StatusOr<Task> Run() {
    FERRY_RETURN_IF_ERROR(slot_->CheckNotShrunk());
    internal::StagingArea* const late = PutOffCopy();
    const absl::Status accepted = Commit();
    const bool sync_op = request_->task().sync_op();
    if (accepted.ok()) AskForEvent();
    absl::StatusOr<v1::Result> result = late != nullptr && accepted.ok()
                                            ? CallWhileCopying(*late)
                                            : slot_->connection().Call(std::move(call_));
    FERRY_RETURN_IF_ERROR(accepted);
    if (!result.ok()) return Explain(result.status());
    result_ = *std::move(result);
    const uint64_t task_id = response().task_id();
    if (task_id == 0) {
      FERRY_RETURN_IF_ERROR(staging_->Finish());
      Task task;
      if (result_.has_recv()) task.source_rank_ = result_.recv().source_rank();
      return task;
    }
    // Asks for the outcome at once, so that polling costs no call, and a dropped task still closes.
    v1::Call wait;
    wait.mutable_wait_task()->set_task_id(task_id);
    if (launch_ != nullptr) TrackEvent();
    const Task task = Track(std::move(wait), task_id);
    const absl::Status waited = sync_op ? task.Wait() : absl::OkStatus();
    if (waited.ok()) return task;
    task.Cancel();  // If the wait was interrupted.
    return waited;
  }

  // Runs an asynchronous call as a sync_op in the background, to get its full response. Nothing
  // waits here, so even the daemon's refusal arrives through the task.
  absl::StatusOr<Task> RunForResponse() {
    if (slot_->shrunk || !Commit().ok()) return Run();
    request_->mutable_task()->set_sync_op(true);
    return Track(std::move(call_), /*task_id=*/0);
  }

  // Gives `out` the tensors that the daemon has made.
  absl::StatusOr<Task> RunMakingList(std::vector<Tensor>& out) {
    FERRY_ASSIGN_OR_RETURN(Task task, Run());
    for (const v1::TensorInfo& made : response().output_list()) {
      out.push_back(Tensor(slot_->stager->connection(), made));
    }
    return task;
  }

 private:
  // Null unless the op can start on its input while the rest of that is staged.
  internal::StagingArea* PutOffCopy() {
    if constexpr (requires { request_->staged_bytes(); }) {
      internal::StagingArea* const area = staging_->area_for_late_copy();
      if (area != nullptr) area->PutOffCopy(*request_->mutable_staged_bytes());
      return area;
    }
    return nullptr;
  }

  absl::StatusOr<v1::Result> CallWhileCopying(internal::StagingArea& area) {
    internal::PendingResult pending = slot_->connection().Start(std::move(call_));
    area.CopyInLate();
    return slot_->connection().Await(std::move(pending));
  }

  // Even a call that we refuse goes to the daemon, or the other ranks would wait for it.
  const absl::Status& Commit() {
    if (!committed_) {
      committed_ = refusal_.empty() ? staging_->Commit(*request_->mutable_task())
                                    : absl::InvalidArgumentError(refusal_);
      request_->mutable_collective()->set_refusal(Printable(committed_->message(), 1024));
    }
    return *committed_;
  }

  absl::Status Explain(const absl::Status& error) const {
    // An interrupted wait must not block again.
    if (absl::IsCancelled(error) || !slot_->connection().CheckProcess().ok()) return error;
    return slot_->connection().late_errors().Explain(slot_->id, error);
  }

  // With an event to wait for, the daemon need only accept the call, even if it is a sync_op.
  void AskForEvent() {
    constexpr bool kIsCollective = !requires(Request request) { request.tag(); };
    internal::StagingArea* const area = staging_->only_gpu_area();
    const bool refused = request_->collective().use_calc_stream() && !request_->task().sync_op();
    if (!kIsCollective || area == nullptr || area->lane()->done == nullptr || refused) return;
    request_->mutable_collective()->set_record_event_id(area->lane()->done_id);
    request_->mutable_task()->set_sync_op(false);
    launch_ = std::make_shared<internal::Launch>(slot_->connection(), slot_->id);
  }

  // The event's answer arrives before the task's, so `staging_` is still alive when `follow` runs.
  void TrackEvent() {
    internal::Connection& connection = slot_->connection();
    v1::Call call;
    call.mutable_wait_event()->set_event_id(staging_->only_gpu_area()->lane()->done_id);
    auto follow = [launch = launch_, weak = std::weak_ptr(staging_)] {
      const std::shared_ptr<internal::Staging> staging = weak.lock();
      internal::StagingArea* const area = staging ? staging->only_gpu_area() : nullptr;
      // On failure the caller's wait lasts until the task ends, and Finish() retries the copy.
      if (area != nullptr && area->CopyBackWhenDone().ok()) launch->OnRecorded(area->lane());
    };
    connection.Start(std::move(call), [&connection, follow](absl::StatusOr<v1::Result> result) {
      if (result.ok() && result->wait_event().recorded()) connection.worker().Run(follow);
    });
  }

  // A task that ends with `call`.
  Task Track(v1::Call call, uint64_t task_id) {
    internal::Connection& connection = slot_->connection();
    Task::Running running = {.connection = {slot_, &connection},
                             .end = std::make_shared<Task::End>(),
                             .group_id = slot_->id,
                             .launch = launch_};

    // Finish on the worker: copying back may be slow, or drop the connection's last reference.
    const bool needs_worker = !staging_->empty();
    if (!needs_worker) staging_ = nullptr;
    auto finish = [end = running.end, staging = std::move(staging_)](
                      const absl::StatusOr<v1::Result>& result) mutable {
      const absl::Status status = result.ok() && staging ? staging->Finish() : result.status();
      staging = nullptr;
      end->Set({status, result.ok() && result->has_recv() ? result->recv().source_rank() : -1});
    };
    const uint64_t call_id = connection.Start(
        std::move(call), [&connection, needs_worker, launch = launch_,
                          finish = std::move(finish)](absl::StatusOr<v1::Result> result) mutable {
          if (launch != nullptr) launch->OnOutcome(result.status());
          if (!needs_worker) return finish(result);
          connection.worker().Run([finish = std::move(finish),
                                   result = std::move(result)]() mutable { finish(result); });
        });
    running.cancel = [task_id, call_id](internal::Connection& open) {
      if (task_id == 0) return open.Cancel(call_id);
      v1::Call cancel;
      cancel.mutable_cancel_task()->set_task_id(task_id);
      open.Post(std::move(cancel));
    };
    Task task;
    task.running_ = std::make_shared<Task::Running>(std::move(running));
    return task;
  }

  const std::shared_ptr<internal::RankSlot>& slot_;
  std::shared_ptr<internal::Staging> staging_;
  std::shared_ptr<internal::Launch> launch_;
  v1::Call call_;
  Request* const request_;
  Response* (v1::Result::* const response_field_)();
  const std::string& refusal_;
  std::optional<absl::Status> committed_;
  v1::Result result_;
};

Group::Group(std::shared_ptr<internal::Stager> stager, uint64_t id, int rank, int size)
    : slot_(new internal::RankSlot{std::move(stager), id, rank, size}) {}

int Group::rank() const { return slot_->rank; }
int Group::size() const { return slot_->size; }
const std::vector<int>& Group::former_ranks() const { return slot_->former_ranks; }

absl::StatusOr<Task> Group::AllGather(const Parts& out, const Operand& input,
                                      const CollectiveOptions& options) const {
  Call call(*this, &v1::Call::mutable_all_gather, &v1::Result::mutable_all_gather, options);
  call.Add(input, Use::kRead, call->mutable_input());
  call.Add(out, Use::kWrite, call->mutable_output());
  return call.Run();
}

absl::StatusOr<Task> Group::AllGather(std::vector<Tensor>& out, const Operand& input,
                                      const CollectiveOptions& options) const {
  if (!out.empty()) return AllGather(Parts(out), input, options);
  slot_->stager->MakeRoomOnGpu(input, /*tensor_count=*/size(), /*copies_in_each=*/1);
  Call call(*this, &v1::Call::mutable_all_gather, &v1::Result::mutable_all_gather, options);
  call.Add(input, Use::kRead, call->mutable_input());
  return call.RunMakingList(out);
}

absl::StatusOr<Group::Shared> Group::AllGatherShared(const Operand& input,
                                                     const CollectiveOptions& options) const {
  slot_->stager->MakeRoomOnGpu(input, /*tensor_count=*/1, /*copies_in_each=*/size());
  Call call(*this, &v1::Call::mutable_all_gather_shared, &v1::Result::mutable_all_gather_shared,
            options);
  call.Add(input, Use::kRead, call->mutable_input());
  FERRY_ASSIGN_OR_RETURN(Task task, call.Run());
  return Shared{Tensor(slot_->stager->connection(), call.response().output()), std::move(task)};
}

absl::StatusOr<Task> Group::AllReduce(const Operand& tensor, Reduction reduction,
                                      const CollectiveOptions& options) const {
  Call call(*this, &v1::Call::mutable_all_reduce, &v1::Result::mutable_all_reduce, options);
  call->set_reduction(ToProto(reduction));
  call.Add(tensor, Use::kReadAndWrite, call->mutable_tensor());
  return call.Run();
}

absl::StatusOr<Task> Group::Reduce(const Operand& tensor, int root, Reduction reduction,
                                   const CollectiveOptions& options) const {
  Call call(*this, &v1::Call::mutable_reduce, &v1::Result::mutable_reduce, options);
  call->set_root(root);
  call->set_reduction(ToProto(reduction));
  call.Add(tensor, root == rank() ? Use::kReadAndWrite : Use::kRead, call->mutable_tensor());
  return call.Run();
}

absl::StatusOr<Task> Group::ReduceScatter(const Operand& out, const Parts& input,
                                          Reduction reduction,
                                          const CollectiveOptions& options) const {
  Call call(*this, &v1::Call::mutable_reduce_scatter, &v1::Result::mutable_reduce_scatter, options);
  call->set_reduction(ToProto(reduction));
  call.Add(input, Use::kRead, call->mutable_input());
  call.Add(out, Use::kWrite, call->mutable_output());
  return call.Run();
}

absl::StatusOr<Task> Group::Broadcast(const Operand& tensor, int root,
                                      const CollectiveOptions& options) const {
  Call call(*this, &v1::Call::mutable_broadcast, &v1::Result::mutable_broadcast, options);
  call->set_root(root);
  call.Add(tensor, root == rank() ? Use::kRead : Use::kWrite, call->mutable_tensor());
  return call.Run();
}

absl::StatusOr<Task> Group::Gather(const Parts& out, const Operand& input, int root,
                                   const CollectiveOptions& options) const {
  Call call(*this, &v1::Call::mutable_gather, &v1::Result::mutable_gather, options);
  call->set_root(root);
  call.Add(input, Use::kRead, call->mutable_input());
  if (root == rank()) call.Add(out, Use::kWrite, call->mutable_output());
  return call.Run();
}

absl::StatusOr<Task> Group::Gather(std::vector<Tensor>& out, const Operand& input, int root,
                                   const CollectiveOptions& options) const {
  if (!out.empty()) return Gather(Parts(out), input, root, options);
  Call call(*this, &v1::Call::mutable_gather, &v1::Result::mutable_gather, options);
  call->set_root(root);
  call.Add(input, Use::kRead, call->mutable_input());
  return call.RunMakingList(out);
}

absl::StatusOr<Task> Group::Scatter(const Operand& out, const Parts& input, int root,
                                    const CollectiveOptions& options) const {
  Call call(*this, &v1::Call::mutable_scatter, &v1::Result::mutable_scatter, options);
  call->set_root(root);
  if (root == rank()) call.Add(input, Use::kRead, call->mutable_input());
  call.Add(out, Use::kWrite, call->mutable_output());
  return call.Run();
}

absl::StatusOr<Task> Group::AllToAll(const Parts& out, const Parts& input,
                                     const CollectiveOptions& options) const {
  Call call(*this, &v1::Call::mutable_all_to_all, &v1::Result::mutable_all_to_all, options);
  call.Add(input, Use::kRead, call->mutable_input());
  call.Add(out, Use::kWrite, call->mutable_output());
  return call.Run();
}

absl::StatusOr<Task> Group::Barrier(const CollectiveOptions& options) const {
  return Call(*this, &v1::Call::mutable_barrier, &v1::Result::mutable_barrier, options).Run();
}

absl::StatusOr<Task> Group::Send(const Operand& tensor, int destination, int64_t tag,
                                 const CollectiveOptions& options) const {
  Call call(*this, &v1::Call::mutable_send, &v1::Result::mutable_send, options);
  call->set_destination_rank(destination);
  call->set_tag(tag);
  call.Add(tensor, Use::kRead, call->mutable_tensor());
  return call.Run();
}

absl::StatusOr<Task> Group::Recv(const Operand& tensor, std::optional<int> source, int64_t tag,
                                 const CollectiveOptions& options) const {
  Call call(*this, &v1::Call::mutable_recv, &v1::Result::mutable_recv, options);
  if (source) call->set_source_rank(*source);
  call->set_tag(tag);
  call.Add(tensor, Use::kWrite, call->mutable_tensor());
  if (!source && !options.sync_op && !options.use_calc_stream) return call.RunForResponse();
  FERRY_ASSIGN_OR_RETURN(Task task, call.Run());
  if (source) task.source_rank_ = *source;
  return task;
}

absl::Status Group::Recover(std::optional<absl::Duration> timeout) const {
  v1::Call call;
  return slot_->Rejoin(call, *call.mutable_recover_group(), timeout).status();
}

absl::StatusOr<Group> Group::Shrink(std::optional<absl::Duration> timeout) const {
  v1::Call call;
  FERRY_ASSIGN_OR_RETURN(const v1::Result result,
                         slot_->Rejoin(call, *call.mutable_shrink_group(), timeout));
  slot_->closed = slot_->shrunk = true;
  const auto& former = result.shrink_group().former_ranks();
  Group smaller(slot_->stager, slot_->id, result.shrink_group().rank(), former.size());
  smaller.slot_->former_ranks.assign(former.begin(), former.end());
  return smaller;
}

absl::Status Group::Close() const {
  if (slot_->closed.exchange(true)) return absl::OkStatus();
  internal::Connection& connection = slot_->connection();
  FERRY_RETURN_IF_ERROR(connection.CheckProcess());
  connection.late_errors().Await(slot_->id);
  const absl::Status left = connection.Call(slot_->LeaveCall()).status();
  FERRY_RETURN_IF_ERROR(connection.late_errors().Take());
  return absl::IsUnavailable(left) ? absl::OkStatus() : left;  // A lost client has no rank slot.
}

}  // namespace ferry
