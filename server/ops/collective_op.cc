#include "server/ops/collective_op.h"

#include <atomic>

#include "core/os/pages.h"
#include "core/text.h"
#include "server/comm/ccl/ccl_plan.h"
#include "server/ops/host_staging.h"
#include "server/ops/operands.h"

namespace ferry::server {
namespace {

// A call's place in its group's order.
struct Ticket {
  void Refuse(const absl::Status& reason) const {
    slot.group->Arrive(slot.index, sequence, reason, {}, nullptr);
  }

  RankSlot slot;
  uint64_t sequence = 0;
  std::atomic<bool> used = false;  // The group has heard of the call.
};

// Chooses the backend for GPU tensors, from only what the ranks must agree on anyway. Returns the
// host staging if the call has to go through the host.
absl::StatusOr<std::optional<HostStaging>> Route(CclBackends& ccl, CollectiveCall& call) {
  if (call.device == nullptr || !call.device->id().is_gpu()) return std::nullopt;
  if (call.slot.gpu_backend != Backend::kGloo && CclServes(call.collective)) {
    FERRY_RETURN_IF_ERROR(ccl.Check(call.slot.gpu_backend));
    call.collective.backend = call.slot.gpu_backend;
    call.buffers.device = call.device->id();
    return std::nullopt;
  }
  std::shared_ptr<Storage> shared;
  if (call.collective.kind == Collective::Kind::kAllGatherShared) {
    FERRY_ASSIGN_OR_RETURN(
        shared, call.slot.group->shared_results().Take(call.sequence, call.writes[0].bytes()));
  }
  return HostStaging::Make(*call.client, *call.device, call.buffers, shared);
}

// Reserves the event that the call will record. Null if `id` is 0.
absl::StatusOr<std::shared_ptr<SharedEvent>> PromiseEvent(uint64_t id, CollectiveCall& call) {
  if (id == 0) return nullptr;
  FERRY_ASSIGN_OR_RETURN(std::shared_ptr<SharedEvent> event, call.client->events().Find(id));
  if (&event->device() != call.device) {
    return InvalidArgument("event %d is on %s; give one on the tensors' GPU", id,
                           event->device().id().ToString());
  }
  FERRY_RETURN_IF_ERROR(event->Promise());
  call.buffers.event = &event->event();
  call.buffers.on_recorded = [event] { event->MarkRecorded(); };
  return event;
}

// Those that were made for this call, from memory that is yet to be put on huge pages.
std::vector<Tensor> LargeNewOutputs(const CollectiveCall& call) {
  if (call.handed.empty()) return {};
  std::vector<Tensor> outputs = call.writes;
  std::erase_if(outputs, [](const Tensor& output) {
    return output.bytes() < kHugePageBytes || !output.storage->fresh;
  });
  return outputs;
}

}  // namespace

absl::StatusOr<RankSlot> FindRankSlot(const Caller& caller, const v1::CollectiveOptions& options) {
  const RankSlotId id{options.group_id()};
  if (id != RankSlotId{}) return caller.node.groups.Find(*caller.client, id);
  return InvalidArgument("set collective.group_id to what JoinGroup returned");
}

absl::Status CheckOptions(const v1::TaskOptions& task, const v1::CollectiveOptions& options) {
  if (!options.refusal().empty()) {
    return absl::InvalidArgumentError(Printable(options.refusal(), 1024));
  }
  if (options.use_calc_stream() && !IsSync(task) && options.record_event_id() == 0) {
    return InvalidArgument(
        "use_calc_stream is true and sync_op is false; set sync_op, or use the group's stream");
  }
  return absl::OkStatus();
}

absl::StatusOr<Op> MakeCollectiveOp(const Caller& caller, const v1::TaskOptions& task,
                                    const v1::CollectiveOptions& options, Collective::Kind kind,
                                    absl::FunctionRef<absl::Status(CollectiveCall&)> check) {
  const auto ticket = std::make_shared<Ticket>();
  FERRY_ASSIGN_OR_RETURN(ticket->slot, FindRankSlot(caller, options));
  const RankSlot& slot = ticket->slot;
  if (caller.node.is_draining && !slot.group->IsAwaited(slot.index)) return DrainingError();
  FERRY_ASSIGN_OR_RETURN(ticket->sequence, slot.group->NextSequence(slot.index));

  CollectiveCall call = {caller.client, slot, ticket->sequence, {.kind = kind}};
  std::optional<HostStaging> staging;
  std::shared_ptr<SharedEvent> event;
  const absl::Status checked = [&]() -> absl::Status {
    // Options first: a client library that refuses a call may send only a placeholder request.
    FERRY_RETURN_IF_ERROR(CheckOptions(task, options));
    FERRY_RETURN_IF_ERROR(Annotate(check(call), NameOf(kind)));
    FERRY_ASSIGN_OR_RETURN(staging, Route(caller.node.ccl, call));
    FERRY_ASSIGN_OR_RETURN(event, PromiseEvent(options.record_event_id(), call));
    return absl::OkStatus();
  }();
  const std::vector<Tensor> to_prepare = LargeNewOutputs(call);
  auto finish = [ticket, event, client = caller.client,
                 handed = std::move(call.handed)](const absl::Status& outcome) {
    if (event != nullptr) event->EndPromise();
    if (outcome.ok()) return;
    if (!ticket->used) ticket->Refuse(outcome);
    for (const auto& [id, storage] : handed) Abandon(*client, id, *storage);
  };
  if (!checked.ok()) {
    finish(checked);
    return checked;
  }
  Op op = {.stream = options.use_calc_stream() ? StreamId::kCompute : StreamId{options.group_id()},
           .timeout = slot.timeout,
           .reads = std::move(call.reads),
           .writes = std::move(call.writes),
           .start =
               [ticket, collective = std::move(call.collective), buffers = std::move(call.buffers)](
                   const Launcher&, Done done) mutable {
                 ticket->used = true;
                 ticket->slot.group->Arrive(ticket->slot.index, ticket->sequence,
                                            std::move(collective), std::move(buffers),
                                            std::move(done));
               },
           .interrupt =
               [ticket](const absl::Status& reason) {
                 ticket->used = true;
                 ticket->slot.group->Interrupt(ticket->slot.index, ticket->sequence, reason);
               },
           .finish = std::move(finish),
           .label = {slot.group->name(), slot.rank(), slot.group->epoch_id(), ticket->sequence}};
  for (const Tensor& output : to_prepare) {
    RunFirst(output.device(), PrepareKernel{output.data(), output.bytes(), /*fault_in=*/true}, op);
  }
  if (staging) std::move(*staging).Surround(op);
  return op;
}

}  // namespace ferry::server
