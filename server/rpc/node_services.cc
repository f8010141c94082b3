#include "core/limits.h"
#include "core/wire.h"
#include "server/ops/diagnosis.h"
#include "server/ops/node.h"
#include "server/ops/plans.h"
#include "server/rpc/router.h"
#include "server/rpc/services.h"
#include "server/runtime/quota.h"
#include "server/runtime/strand.h"

namespace ferry::server {
namespace {

// Slow work for callers that have no client. It takes turns, since its memory is in no budget.
struct Chores {
  template <typename Request, typename Response>
  void Add(Router& router, const char* method,
           std::function<absl::StatusOr<Response>(const Request&)> work) const {
    router.AddUnary<Request, Response>(method, [self = *this, work](Request request,
                                                                    std::stop_token hung_up,
                                                                    Reply<Response> reply) {
      absl::StatusOr<std::shared_ptr<void>> place = self.waiting.Take();
      if (!place.ok()) return reply(place.status());
      self.turns.Run([work, request = std::move(request), hung_up, place = *std::move(place),
                      reply = std::move(reply)]() mutable {
        hung_up.stop_requested() ? reply(absl::CancelledError("cancelled")) : reply(work(request));
      });
    });
  }

  Strand turns;
  Quota waiting{kMaxWaitingPlans, "the daemon", "waiting plans; ask again later"};
};

}  // namespace

void AddNodeServices(Router& router, Node& node) {
  const Chores chores = {Strand(node.blocking)};
  chores.Add(router, "ferry.v1.Planner.PlanReshape", std::function(ops::PlanReshape));
  chores.Add(router, "ferry.v1.Planner.CanReshape", std::function(ops::CanReshape));
  chores.Add(router, "ferry.v1.Planner.PlanTransfer", std::function(ops::PlanTransfer));
  chores.Add<v1::DiagnoseRequest, v1::Diagnosis>(router, "ferry.v1.Node.Diagnose",
                                                 [&node](const auto&) { return Diagnose(node); });
  router.AddUnary<v1::GetStatusRequest, v1::NodeStatus>(
      "ferry.v1.Node.GetStatus", [&node](const auto&, const auto&, Reply<v1::NodeStatus> reply) {
        DescribeNode(node, std::move(reply));
      });
}

void AddPeerService(Router& router, Node& node) {
  router.AddUnary<v1::PeerRequest, v1::PeerResponse>(
      "ferry.v1.Peer.Call", [&node](const v1::PeerRequest& request, const auto&, PeerReply reply) {
        // In the response, where it keeps its ranks and cannot be taken for a lost connection.
        ServePeer(node, request,
                  [reply = std::move(reply)](absl::StatusOr<v1::PeerResponse> response) mutable {
                    if (response.ok()) return reply(std::move(response));
                    v1::PeerResponse failure;
                    *failure.mutable_error() = ToProto(response.status());
                    reply(std::move(failure));
                  });
      });
}

}  // namespace ferry::server
