#include "server/ops/collective_op.h"
#include "server/ops/ops.h"

namespace ferry::server::ops {

absl::StatusOr<Op> Broadcast(const Caller& caller, v1::BroadcastRequest& request,
                             v1::BroadcastResponse&) {
  const auto check = [&](CollectiveCall& call) -> absl::Status {
    FERRY_RETURN_IF_ERROR(call.TakeRoot(request.root()));
    FERRY_ASSIGN_OR_RETURN(const Tensor tensor, call.TakeMain(request.tensor(), "the tensor"));
    return call.is_root() ? call.SetOperands(Operand::Whole(tensor), {})
                          : call.SetOperands({}, Operand::Whole(tensor));
  };
  return MakeCollectiveOp(caller, request, Collective::Kind::kBroadcast, check);
}

}  // namespace ferry::server::ops
