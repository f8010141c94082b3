#include "server/ops/collective_op.h"

#include <atomic>

#include "core/text.h"
#include "server/ops/operands.h"

namespace ferry::server {
namespace {

// A call's place in its group's order.
struct Ticket {
  void Refuse(const absl::Status& reason) const {
    seat.group->CastVote(seat.index, sequence, reason, {}, nullptr);
  }

  Seat seat;
  uint64_t sequence = 0;
  std::atomic<bool> used = false;  // The group has heard of the call.
};

absl::Status CheckOptions(const v1::TaskOptions& task, const v1::CollectiveOptions& options) {
  if (!options.refusal().empty()) {
    return absl::InvalidArgumentError(Printable(options.refusal(), 1024));
  }
  if (options.use_calc_stream() && !IsSync(task)) {
    return InvalidArgument(
        "use_calc_stream is true and sync_op is false; set sync_op, or use the group's stream");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Op> MakeCollectiveOp(
    const Caller& caller, const v1::TaskOptions& task, const v1::CollectiveOptions& options,
    absl::string_view name, absl::FunctionRef<absl::StatusOr<CollectiveCall>(const Seat&)> check) {
  if (options.group_id() == 0) {
    return InvalidArgument("%s: set collective.group_id to what JoinGroup returned", name);
  }
  const auto ticket = std::make_shared<Ticket>();
  FERRY_ASSIGN_OR_RETURN(ticket->seat, caller.node.groups.Find(*caller.client, options.group_id()));
  const Seat& seat = ticket->seat;
  FERRY_ASSIGN_OR_RETURN(ticket->sequence, seat.group->NextSequence(seat.index));

  const absl::Status allowed = CheckOptions(task, options);
  absl::StatusOr<CollectiveCall> call = allowed.ok() ? check(seat) : allowed;
  if (!call.ok()) {
    const absl::Status refusal = Annotate(call.status(), name);
    ticket->Refuse(refusal);
    return refusal;
  }
  return Op{.stream = options.use_calc_stream() ? StreamId::kCompute : StreamId{options.group_id()},
            .timeout = seat.timeout,
            .reads = std::move(call->reads),
            .writes = std::move(call->writes),
            .start =
                [ticket, collective = call->collective, buffers = std::move(call->buffers)](
                    const Launcher&, Done done) mutable {
                  ticket->used = true;
                  ticket->seat.group->CastVote(ticket->seat.index, ticket->sequence,
                                               std::move(collective), std::move(buffers),
                                               std::move(done));
                },
            .interrupt =
                [ticket](const absl::Status& reason) {
                  ticket->used = true;
                  ticket->seat.group->Interrupt(ticket->seat.index, ticket->sequence, reason);
                },
            .finish =
                [ticket, undo = std::move(call->undo)](const absl::Status& outcome) mutable {
                  if (!ticket->used) ticket->Refuse(outcome);
                  if (!outcome.ok() && undo) undo();
                }};
}

}  // namespace ferry::server
