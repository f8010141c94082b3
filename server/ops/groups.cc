#include "server/ops/collective_op.h"
#include "server/ops/ops.h"

namespace ferry::server::ops {

void JoinGroup(const Caller& caller, const v1::JoinGroupRequest& request,
               Reply<v1::JoinGroupResponse> reply) {
  caller.node.groups.Join(caller.client, request, caller.hung_up,
                          [reply = std::move(reply)](absl::StatusOr<uint64_t> id) mutable {
                            if (!id.ok()) return reply(id.status());
                            v1::JoinGroupResponse response;
                            response.set_group_id(*id);
                            reply(std::move(response));
                          });
}

absl::StatusOr<v1::LeaveGroupResponse> LeaveGroup(const Caller& caller,
                                                  const v1::LeaveGroupRequest& request) {
  FERRY_RETURN_IF_ERROR(caller.node.groups.Leave(*caller.client, request.group_id()));
  return v1::LeaveGroupResponse();
}

absl::StatusOr<Op> Barrier(const Caller& caller, v1::BarrierRequest& request,
                           v1::BarrierResponse&) {
  return MakeCollectiveOp(caller, request, Collective::Kind::kBarrier,
                          [](CollectiveCall&) { return absl::OkStatus(); });
}

}  // namespace ferry::server::ops
