// What the ops of weight sync share.
#pragma once

#include <stop_token>

#include "server/exec/op.h"
#include "server/ops/node.h"
#include "server/ops/operands.h"
#include "server/weights/weights.h"

namespace ferry::server {

// An op that runs on a thread of its own, which may block. An interruption requests its stop.
inline absl::StatusOr<Op> BlockingOp(
    const Caller& caller, absl::AnyInvocable<absl::Status(const std::stop_token&)> work) {
  FERRY_ASSIGN_OR_RETURN(std::shared_ptr<void> quota, caller.client->weights_calls().Take());
  const std::stop_source stop;
  return Op{
      .stream = StreamId::kNone,
      .held = {std::move(quota)},
      .start =
          [&node = caller.node, stop, work = std::move(work)](const Launcher&, Done done) mutable {
            node.blocking.Run([stop, work = std::move(work), done = std::move(done)]() mutable {
              done(std::exchange(work, nullptr)(stop.get_token()));
            });
          },
      .interrupt = [stop](const absl::Status&) { stop.request_stop(); }};
}

inline absl::StatusOr<ModelName> NameModel(const Caller& caller, const std::string& model) {
  FERRY_RETURN_IF_ERROR(CheckName("model name", model));
  if (model.empty()) return InvalidArgument("the model name is empty; give one");
  return ModelName{caller.client->options().name_space, model};
}

// Also refuses an asynchronous call, which would be answered before its result is known.
template <typename Request>
absl::StatusOr<ModelName> CheckWeightsCall(const Caller& caller, const Request& request) {
  if (!IsSync(request.task())) return InvalidArgument("this call has a result; make sync_op true");
  return NameModel(caller, request.model());
}

}  // namespace ferry::server
