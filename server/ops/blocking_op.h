// What the ops of weight sync share.
#pragma once

#include <stop_token>

#include "server/exec/op.h"
#include "server/node.h"
#include "server/ops/operands.h"
#include "server/weights/weights.h"

namespace ferry::server {

// An op whose `start` must not block. An interruption requests its stop.
inline absl::StatusOr<Op> StoppableOp(
    const Quota& calls, absl::AnyInvocable<void(const std::stop_token&, Done)> start) {
  FERRY_ASSIGN_OR_RETURN(std::shared_ptr<void> quota, calls.Take());
  const std::stop_source stop;
  return Op{.stream = StreamId::kNone,
            .held = {std::move(quota)},
            .start =
                [stop, start = std::move(start)](const Launcher&, Done done) mutable {
                  std::exchange(start, nullptr)(stop.get_token(), std::move(done));
                },
            .interrupt = [stop](const absl::Status&) { stop.request_stop(); }};
}

// A StoppableOp() whose `work` runs on a thread of its own, and may block.
inline absl::StatusOr<Op> BlockingOp(
    const Caller& caller, absl::AnyInvocable<absl::Status(const std::stop_token&)> work) {
  return StoppableOp(
      caller.client->weights_calls(), [&node = caller.node, work = std::move(work)](
                                          const std::stop_token& stop, Done done) mutable {
        node.blocking.Run([stop, work = std::move(work), done = std::move(done)]() mutable {
          done(std::exchange(work, nullptr)(stop));
        });
      });
}

inline absl::StatusOr<ModelName> NameModel(const Caller& caller, const std::string& model) {
  FERRY_RETURN_IF_ERROR(CheckName("model name", model));
  if (model.empty()) return InvalidArgument("the model name is empty; give one");
  return ModelName{caller.client->options().name_space, model};
}

// Like NameModel(), but refuses an asynchronous call, whose reply would precede its result.
template <typename Request>
absl::StatusOr<ModelName> CheckWeightsCall(const Caller& caller, const Request& request) {
  if (!IsSync(request.task())) return InvalidArgument("this call has a result; make sync_op true");
  return NameModel(caller, request.model());
}

}  // namespace ferry::server
