// What all collectives share: each call takes a sequence number, and then gives its signature or
// its refusal to the group, whatever happens. A refusal that kept silent would leave the other
// ranks waiting, and pair every later call wrongly.
#pragma once

#include "absl/functional/function_ref.h"
#include "proto/groups.pb.h"
#include "server/exec/op.h"
#include "server/node.h"
#include "server/ops/collective_call.h"

namespace ferry::server {

absl::StatusOr<RankSlot> FindRankSlot(const Caller& caller, const v1::CollectiveOptions& options);

// Refuses what the client's library has refused, and options that do not go together.
absl::Status CheckOptions(const v1::TaskOptions& task, const v1::CollectiveOptions& options);

// `check` completes the call from the request.
absl::StatusOr<Op> MakeCollectiveOp(const Caller& caller, const v1::TaskOptions& task,
                                    const v1::CollectiveOptions& options, Collective::Kind kind,
                                    absl::FunctionRef<absl::Status(CollectiveCall&)> check);

template <typename Request>
absl::StatusOr<Op> MakeCollectiveOp(const Caller& caller, const Request& request,
                                    Collective::Kind kind,
                                    absl::FunctionRef<absl::Status(CollectiveCall&)> check) {
  return MakeCollectiveOp(caller, request.task(), request.collective(), kind, check);
}

}  // namespace ferry::server
