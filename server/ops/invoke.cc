#include "server/ops/invoke.h"

#include "core/wire.h"
#include "server/ops/operands.h"

namespace ferry::server {
namespace {

absl::StatusOr<TaskId> Enqueue(Client& client, const v1::TaskOptions& options, Op& op,
                               Done& on_end) {
  if (options.has_timeout()) {
    FERRY_ASSIGN_OR_RETURN(op.timeout, FromProto(options.timeout()));
  }
  return client.tasks().Enqueue(op, on_end);
}

}  // namespace

void SubmitOp(Client& client, const v1::TaskOptions& options,
              absl::FunctionRef<absl::StatusOr<Op>()> prepare, std::shared_ptr<void> keep,
              Reply<TaskId> reply) {
  const auto shared_reply = std::make_shared<Reply<TaskId>>(std::move(reply));
  Done on_end;
  if (IsSync(options)) {
    on_end = [shared_reply](const absl::Status& outcome) {
      (*shared_reply)(outcome.ok() ? absl::StatusOr<TaskId>(0) : outcome);
    };
  }

  const absl::StatusOr<TaskId> task = [&]() -> absl::StatusOr<TaskId> {
    const std::lock_guard lock(client.submit_mutex());
    FERRY_ASSIGN_OR_RETURN(Op op, prepare());
    op.held.push_back(std::move(keep));
    absl::StatusOr<TaskId> enqueued = Enqueue(client, options, op, on_end);
    if (!enqueued.ok() && op.finish) op.finish(enqueued.status());
    return enqueued;
  }();

  if (!task.ok() || !IsSync(options)) (*shared_reply)(task);
  client.tasks().StartReady();
}

}  // namespace ferry::server
