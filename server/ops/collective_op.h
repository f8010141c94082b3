// What all collectives share: each call takes a sequence number, and then votes, whatever happens.
// A refusal that kept silent would leave the other ranks waiting, and pair every later call
// wrongly.
#pragma once

#include "absl/functional/function_ref.h"
#include "core/collective.h"
#include "proto/groups.pb.h"
#include "server/comm/communicator.h"
#include "server/exec/op.h"
#include "server/ops/node.h"

namespace ferry::server {

// One rank's checked call.
struct CollectiveCall {
  Collective collective;
  RankBuffers buffers;
  std::vector<Tensor> reads;
  std::vector<Tensor> writes;
  absl::AnyInvocable<void()> undo;  // Optional; runs if the op fails.
};

absl::StatusOr<Op> MakeCollectiveOp(
    const Caller& caller, const v1::TaskOptions& task, const v1::CollectiveOptions& options,
    absl::string_view name, absl::FunctionRef<absl::StatusOr<CollectiveCall>(const Seat&)> check);

}  // namespace ferry::server
