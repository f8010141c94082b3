// Calls a function of any of the forms in ops.h, and replies exactly once.
#pragma once

#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "proto/types.pb.h"
#include "server/exec/scheduler.h"
#include "server/node.h"

namespace ferry::server {

// "all_gather" for AllGatherRequest.
std::string OpNameOf(const google::protobuf::Descriptor& request);

template <typename Request>
absl::string_view OpNameOf() {
  static const auto* const name = new std::string(OpNameOf(*Request::descriptor()));
  return *name;
}

// Submits the op that `prepare` returns. Replies with 0 when a synchronous op has ended, or with
// the task's id when an asynchronous one has been accepted. `keep` lives as long as the op.
void SubmitOp(const Caller& caller, absl::string_view name, absl::string_view model,
              const v1::TaskOptions& options, absl::FunctionRef<absl::StatusOr<Op>()> prepare,
              std::shared_ptr<void> keep, Reply<TaskId> reply);

template <typename Request, typename Response>
void Invoke(absl::StatusOr<Response> (*function)(const Caller&, const Request&),
            const Caller& caller, Request& request, Reply<Response> reply) {
  reply(function(caller, request));
}

template <typename Request, typename Response>
void Invoke(void (*function)(const Caller&, const Request&, Reply<Response>), const Caller& caller,
            Request& request, Reply<Response> reply) {
  // This call is not a task, so the limit on open tasks does not bound it.
  absl::StatusOr<std::shared_ptr<void>> place = caller.client->open_calls().Take();
  if (!place.ok()) return reply(place.status());
  function(caller, request,
           [place = *std::move(place), reply = std::move(reply)](
               absl::StatusOr<Response> response) mutable { reply(std::move(response)); });
}

template <typename Request, typename Response>
void Invoke(absl::StatusOr<Op> (*function)(const Caller&, Request&, Response&),
            const Caller& caller, Request& request, Reply<Response> reply) {
  const auto response = std::make_shared<Response>();
  std::string model;  // A copy, since the op may take the request apart.
  if constexpr (requires { request.model(); }) model = request.model();
  SubmitOp(
      caller, OpNameOf<Request>(), model, request.task(),
      [&] { return function(caller, request, *response); }, response,
      [response, reply = std::move(reply)](absl::StatusOr<TaskId> task) mutable {
        if (!task.ok()) return reply(task.status());
        if (*task == TaskId{}) return reply(std::move(*response));
        Response accepted = *response;  // A copy, since the running op may read its own.
        accepted.set_task_id(Raw(*task));
        reply(std::move(accepted));
      });
}

}  // namespace ferry::server
