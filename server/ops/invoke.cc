#include "server/ops/invoke.h"

#include <algorithm>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "core/limits.h"
#include "core/mutex.h"
#include "core/wire.h"
#include "server/ops/operands.h"

namespace ferry::server {
namespace {

struct Waiter {
  Reply<TaskId> reply;
  std::optional<std::stop_callback<std::function<void()>>> on_hang_up;
};

absl::StatusOr<TaskId> Enqueue(Client& client, const v1::TaskOptions& options, Op& op,
                               Done& on_end) {
  const auto shared = std::ranges::find_if(op.writes, &Tensor::read_only);
  if (shared != op.writes.end()) return ReadOnlyError();
  if (options.has_timeout()) {
    FERRY_ASSIGN_OR_RETURN(op.timeout, FromProto(options.timeout()));
  }
  if (options.wait_event_ids_size() > kMaxEventsOfAnOp) {
    return InvalidArgument("%d events are past the limit of %d an op; give one for each GPU",
                           options.wait_event_ids_size(), kMaxEventsOfAnOp);
  }
  for (const uint64_t id : options.wait_event_ids()) {
    FERRY_ASSIGN_OR_RETURN(const std::shared_ptr<SharedEvent> event, client.events().Find(id));
    RunFirst(event->device(), WaitKernel{&event->event()}, op);
    op.held.push_back(event);
  }
  return client.tasks().Enqueue(op, on_end);
}

int64_t BytesOf(const std::vector<Tensor>& tensors) {
  int64_t bytes = 0;
  for (const Tensor& tensor : tensors) bytes += tensor.bytes();
  return bytes;
}

void Record(const Caller& caller, absl::string_view name, Op& op) {
  OpLog& log = caller.node.op_log;
  const auto record = log.Open(name, caller.client->id(), std::exchange(op.label, {}),
                               std::max(BytesOf(op.reads), BytesOf(op.writes)));
  op.start = [&log, record, start = std::move(op.start)](const Launcher& launch,
                                                         Done done) mutable {
    log.Start(record);
    start(launch, std::move(done));
  };
  op.finish = [&log, record, finish = std::move(op.finish)](const absl::Status& outcome) mutable {
    if (finish) finish(outcome);
    log.Close(record, outcome);
  };
}

}  // namespace

std::string OpNameOf(const google::protobuf::Descriptor& request) {
  std::string name;
  for (const char c : absl::StripSuffix(request.name(), "Request")) {
    if (absl::ascii_isupper(c) && !name.empty()) name += '_';
    name += absl::ascii_tolower(c);
  }
  return name;
}

void SubmitOp(const Caller& caller, absl::string_view name, absl::string_view model,
              const v1::TaskOptions& options, absl::FunctionRef<absl::StatusOr<Op>()> prepare,
              std::shared_ptr<void> keep, Reply<TaskId> reply) {
  Client& client = *caller.client;
  const auto waiter = std::make_shared<Waiter>();
  waiter->reply = std::move(reply);
  Done on_end;
  if (IsSync(options)) {
    on_end = [waiter](const absl::Status& outcome) {
      waiter->reply(outcome.ok() ? absl::StatusOr<TaskId>(TaskId{}) : outcome);
    };
  }

  const absl::StatusOr<TaskId> task = [&]() -> absl::StatusOr<TaskId> {
    const MutexLock lock(client.submit_mutex());
    absl::StatusOr<Op> op = prepare();
    if (!op.ok()) {
      OpLog& log = caller.node.op_log;
      log.Close(log.Open(name, client.id(), {model}, 0), op.status());
      return op.status();
    }
    op->held.push_back(std::move(keep));
    if (!model.empty()) op->label.subject = model;
    Record(caller, name, *op);
    absl::StatusOr<TaskId> enqueued = Enqueue(client, options, *op, on_end);
    if (!enqueued.ok()) op->finish(enqueued.status());
    return enqueued;
  }();

  if (task.ok() && IsSync(options)) {
    // The caller never learns the task's id, so hanging up is its one way to cancel.
    waiter->on_hang_up.emplace(caller.hung_up, [client = caller.client, id = *task] {
      // Through a copy, because ending the task destroys this callback.
      std::shared_ptr(client)->tasks().Cancel(id).IgnoreError();
    });
  } else {
    waiter->reply(task);
  }
  client.tasks().StartReady();
}

}  // namespace ferry::server
