#include "core/wire.h"
#include "server/ops/collective_op.h"
#include "server/ops/ops.h"

namespace ferry::server::ops {

namespace {

using JoinResult = GroupRegistry::JoinResult;

// Traces a join, recover or shrink. These are not tasks, but they too wait for late ranks.
Reply<JoinResult> Recorded(const Caller& caller, absl::string_view name, const OpLabel& label,
                           Reply<JoinResult> reply) {
  OpLog& log = caller.node.op_log;
  const auto record = log.Open(name, caller.client->id(), label, 0);
  log.Start(record);
  return [&log, record, reply = std::move(reply)](absl::StatusOr<JoinResult> joined) mutable {
    log.Close(record, joined.status());
    reply(std::move(joined));
  };
}

template <typename Request>
void Rejoin(const Caller& caller, const Request& request, GroupRegistry::Kind kind,
            Reply<JoinResult> reply) {
  std::optional<absl::Duration> timeout;
  if (request.has_timeout()) {
    const absl::StatusOr<absl::Duration> given = FromProto(request.timeout());
    if (!given.ok()) return reply(given.status());
    timeout = *given;
  }
  const absl::StatusOr<RankSlot> slot =
      caller.node.groups.Find(*caller.client, RankSlotId{request.group_id()});
  const OpLabel label = slot.ok() ? OpLabel{slot->group->name(), slot->rank()} : OpLabel();
  const bool shrinks = kind == v1::PeerRequest::ClaimSeat::KIND_SHRINK;
  caller.node.groups.Rejoin(
      *caller.client, RankSlotId{request.group_id()}, kind, timeout, caller.hung_up,
      Recorded(caller, shrinks ? "shrink" : "recover", label, std::move(reply)));
}

}  // namespace

void JoinGroup(const Caller& caller, const v1::JoinGroupRequest& request,
               Reply<v1::JoinGroupResponse> reply) {
  auto respond = [reply = std::move(reply)](const absl::StatusOr<JoinResult>& joined) mutable {
    if (!joined.ok()) return reply(joined.status());
    v1::JoinGroupResponse response;
    response.set_group_id(Raw(joined->slot_id));
    reply(std::move(response));
  };
  const std::string group = DescribeGroup(caller.client->options().name_space, request.name());
  caller.node.groups.Join(caller.client, request, caller.hung_up,
                          Recorded(caller, "join", {group, request.rank()}, std::move(respond)));
}

void RecoverGroup(const Caller& caller, const v1::RecoverGroupRequest& request,
                  Reply<v1::RecoverGroupResponse> reply) {
  Rejoin(caller, request, v1::PeerRequest::ClaimSeat::KIND_RECOVER,
         [reply = std::move(reply)](const absl::StatusOr<JoinResult>& joined) mutable {
           joined.ok() ? reply(v1::RecoverGroupResponse()) : reply(joined.status());
         });
}

void ShrinkGroup(const Caller& caller, const v1::ShrinkGroupRequest& request,
                 Reply<v1::ShrinkGroupResponse> reply) {
  Rejoin(caller, request, v1::PeerRequest::ClaimSeat::KIND_SHRINK,
         [reply = std::move(reply)](const absl::StatusOr<JoinResult>& joined) mutable {
           if (!joined.ok()) return reply(joined.status());
           v1::ShrinkGroupResponse response;
           response.set_rank(joined->rank);
           response.mutable_former_ranks()->Add(joined->former_ranks.begin(),
                                                joined->former_ranks.end());
           reply(std::move(response));
         });
}

absl::StatusOr<v1::LeaveGroupResponse> LeaveGroup(const Caller& caller,
                                                  const v1::LeaveGroupRequest& request) {
  FERRY_RETURN_IF_ERROR(caller.node.groups.Leave(*caller.client, RankSlotId{request.group_id()}));
  return v1::LeaveGroupResponse();
}

absl::StatusOr<Op> Barrier(const Caller& caller, v1::BarrierRequest& request,
                           v1::BarrierResponse&) {
  return MakeCollectiveOp(caller, request, Collective::Kind::kBarrier,
                          [](CollectiveCall&) { return absl::OkStatus(); });
}

}  // namespace ferry::server::ops
