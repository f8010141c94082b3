// A send or receive with a valid peer is queued even if it is refused, so that the refusal reaches
// the other rank, and later calls still pair up.
#include <atomic>

#include "server/ops/collective_op.h"
#include "server/ops/host_staging.h"
#include "server/ops/operands.h"
#include "server/ops/ops.h"

namespace ferry::server::ops {
namespace {

// A call's place on its route.
struct Ticket {
  void Start(P2pMatcher::Payload payload, Reply<int> reply) {
    used = true;
    group->matcher().Start(p2p_request, std::move(payload), std::move(reply));
  }

  std::shared_ptr<Group> group;
  P2pMatcher::RequestPtr p2p_request;
  std::atomic<bool> used = false;  // The matcher has heard of the call.
};

// A call's tensor, and how the matcher gets at it.
struct Load {
  Tensor tensor;
  P2pMatcher::Buffer buffer;
  std::optional<HostStaging> staging;
};

template <typename Request>
absl::StatusOr<Load> Check(Client& client, const RankSlot& slot, const Request& request,
                           const P2pMatcher::Route& route, bool is_send) {
  FERRY_RETURN_IF_ERROR(CheckOptions(request.task(), request.collective()));
  if (request.collective().record_event_id() != 0) {
    return InvalidArgument("only a collective records an event; leave record_event_id out");
  }
  if (route.source == P2pMatcher::kAnyRank && !IsSync(request.task())) {
    return InvalidArgument("only a sync_op can say who sent; set it, or give the source rank");
  }
  FERRY_ASSIGN_OR_RETURN(const Tensor tensor, Resolve(client, request.tensor(), "the tensor"));
  Load load = {tensor, {tensor.view()}};
  if (!tensor.device().id().is_gpu()) return load;

  // Not NCCL, whose sends would have to be ordered with the group's collectives.
  const Placement& placement = slot.group->placement();
  const int peer = is_send ? route.destination : route.source;
  if (peer != P2pMatcher::kAnyRank && placement.NodeOf(peer) == placement.self) {
    load.buffer.gpu = &tensor.device();
    return load;
  }
  RankBuffers buffers;
  std::vector<Block>& blocks = is_send ? buffers.inputs : buffers.outputs;
  blocks = {BlockOf(tensor)};
  FERRY_ASSIGN_OR_RETURN(load.staging, HostStaging::Make(client, tensor.device(), buffers));
  load.buffer.data = blocks[0].data();
  return load;
}

// `received` is null for a send.
template <typename Request>
absl::StatusOr<Op> MakeOp(const Caller& caller, const RankSlot& slot, const Request& request,
                          const P2pMatcher::Route& route, v1::RecvResponse* received) {
  const bool is_send = received == nullptr;
  const auto ticket = std::make_shared<Ticket>();
  ticket->group = slot.group;
  FERRY_ASSIGN_OR_RETURN(ticket->p2p_request, slot.group->matcher().Reserve(route, is_send));
  absl::StatusOr<Load> load = Check(*caller.client, slot, request, route, is_send);
  if (!load.ok()) {
    const absl::Status refusal = Annotate(load.status(), is_send ? "send" : "recv");
    ticket->Start(refusal, nullptr);
    return refusal;
  }
  // The response to an asynchronous call is copied while its op runs.
  if (!IsSync(request.task())) received = nullptr;
  Op op = {.stream = request.collective().use_calc_stream() ? StreamId::kCompute : StreamId::kNone,
           .timeout = slot.timeout,
           .start =
               [ticket, buffer = load->buffer, received](const Launcher&, Done done) {
                 ticket->Start(buffer, [received, done = std::move(done)](
                                           const absl::StatusOr<int>& source) mutable {
                   if (source.ok() && received != nullptr) received->set_source_rank(*source);
                   done(source.status());
                 });
               },
           .interrupt =
               [ticket](const absl::Status& reason) {
                 ticket->used = true;
                 ticket->group->matcher().Interrupt(ticket->p2p_request, reason);
               },
           .finish =
               [ticket](const absl::Status& outcome) {
                 if (!ticket->used) ticket->Start(outcome, nullptr);
               }};
  op.label = {slot.group->name(), slot.rank(), slot.group->epoch_id()};
  (is_send ? op.reads : op.writes).push_back(load->tensor);
  if (load->staging) std::move(*load->staging).Surround(op);
  return op;
}

}  // namespace

absl::StatusOr<Op> Send(const Caller& caller, v1::SendRequest& request, v1::SendResponse&) {
  FERRY_ASSIGN_OR_RETURN(const RankSlot slot, FindRankSlot(caller, request.collective()));
  FERRY_RETURN_IF_ERROR(CheckRank("send: the destination", request.destination_rank(), slot));
  return MakeOp(caller, slot, request, {request.destination_rank(), request.tag(), slot.rank()},
                nullptr);
}

absl::StatusOr<Op> Recv(const Caller& caller, v1::RecvRequest& request,
                        v1::RecvResponse& response) {
  FERRY_ASSIGN_OR_RETURN(const RankSlot slot, FindRankSlot(caller, request.collective()));
  FERRY_RETURN_IF_ERROR(CheckRank("recv: the source", request.source_rank(), slot));
  const int source = request.has_source_rank() ? request.source_rank() : P2pMatcher::kAnyRank;
  return MakeOp(caller, slot, request, {slot.rank(), request.tag(), source}, &response);
}

}  // namespace ferry::server::ops
