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

}  // namespace

absl::StatusOr<Seat> FindSeat(const Caller& caller, const v1::CollectiveOptions& options) {
  if (options.group_id() != 0) return caller.node.groups.Find(*caller.client, options.group_id());
  return InvalidArgument("set collective.group_id to what JoinGroup returned");
}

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

absl::StatusOr<Op> MakeCollectiveOp(const Caller& caller, const v1::TaskOptions& task,
                                    const v1::CollectiveOptions& options, Collective::Kind kind,
                                    absl::FunctionRef<absl::Status(CollectiveCall&)> check) {
  const auto ticket = std::make_shared<Ticket>();
  FERRY_ASSIGN_OR_RETURN(ticket->seat, FindSeat(caller, options));
  const Seat& seat = ticket->seat;
  FERRY_ASSIGN_OR_RETURN(ticket->sequence, seat.group->NextSequence(seat.index));

  CollectiveCall call = {caller.client, seat, ticket->sequence, {.kind = kind}};
  // A library that refuses a call may not get as far as building that kind of request.
  absl::Status checked = CheckOptions(task, options);
  if (checked.ok()) checked = Annotate(check(call), NameOf(kind));
  auto finish = [ticket, client = caller.client,
                 handed = std::move(call.handed)](const absl::Status& outcome) {
    if (outcome.ok()) return;
    if (!ticket->used) ticket->Refuse(outcome);
    for (const auto& [id, storage] : handed) Abandon(*client, id, *storage);
  };
  if (!checked.ok()) {
    finish(checked);
    return checked;
  }
  return Op{.stream = options.use_calc_stream() ? StreamId::kCompute : StreamId{options.group_id()},
            .timeout = seat.timeout,
            .reads = std::move(call.reads),
            .writes = std::move(call.writes),
            .start =
                [ticket, collective = std::move(call.collective),
                 buffers = std::move(call.buffers)](const Launcher&, Done done) mutable {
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
            .finish = std::move(finish)};
}

}  // namespace ferry::server
