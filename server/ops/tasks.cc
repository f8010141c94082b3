#include "core/wire.h"
#include "server/ops/ops.h"

namespace ferry::server::ops {

absl::StatusOr<v1::RenewResponse> Renew(const Caller& caller, const v1::RenewRequest&) {
  caller.client->Touch();
  return v1::RenewResponse();
}

absl::StatusOr<v1::DisconnectResponse> Disconnect(const Caller& caller,
                                                  const v1::DisconnectRequest&) {
  caller.node.clients.End(*caller.client, kDisconnected);
  return v1::DisconnectResponse();
}

void WaitTask(const Caller& caller, const v1::WaitTaskRequest& request,
              Reply<v1::WaitTaskResponse> reply) {
  const absl::StatusOr<absl::Duration> timeout =
      request.has_timeout() ? FromProto(request.timeout()) : absl::InfiniteDuration();
  if (!timeout.ok()) return reply(timeout.status());
  caller.client->tasks().Wait(
      TaskId{request.task_id()}, *timeout, caller.hung_up,
      [client = std::weak_ptr(caller.client), id = TaskId{request.task_id()},
       reply = std::move(reply)](absl::StatusOr<bool> done) mutable {
        if (!done.ok()) return reply(done.status());
        v1::WaitTaskResponse response;
        response.set_done(*done);
        const std::shared_ptr<Client> own = *done ? client.lock() : nullptr;
        if (const auto version = own ? own->TakeCommit(id) : nullptr) {
          *response.mutable_version() = *version;
        }
        reply(std::move(response));
      });
}

absl::StatusOr<v1::CancelTaskResponse> CancelTask(const Caller& caller,
                                                  const v1::CancelTaskRequest& request) {
  FERRY_RETURN_IF_ERROR(caller.client->tasks().Cancel(TaskId{request.task_id()}));
  return v1::CancelTaskResponse();
}

}  // namespace ferry::server::ops
