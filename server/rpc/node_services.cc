#include "core/limits.h"
#include "core/wire.h"
#include "server/diagnostics/diagnosis.h"
#include "server/diagnostics/status.h"
#include "server/diagnostics/survey.h"
#include "server/ops/peers.h"
#include "server/ops/plans.h"
#include "server/rpc/router.h"
#include "server/rpc/services.h"
#include "server/runtime/quota.h"
#include "server/runtime/strand.h"

namespace ferry::server {
namespace {

constexpr int kMaxSurveys = 16;

// Slow work for callers that have no client.
struct Chores {
  template <typename Response, typename Work>
  void Run(const std::stop_token& hung_up, Reply<Response> reply, Work work) const {
    absl::StatusOr<std::shared_ptr<void>> place = waiting.Take();
    if (!place.ok()) return reply(place.status());
    auto job = [work = std::move(work), hung_up, place = *std::move(place),
                reply = std::move(reply)]() mutable {
      hung_up.stop_requested() ? reply(absl::CancelledError("cancelled")) : reply(work());
    };
    turns ? turns->Run(std::move(job)) : threads.Run(std::move(job));
  }

  template <typename Request, typename Response>
  void Add(Router& router, const char* method,
           std::function<absl::StatusOr<Response>(const Request&)> work) const {
    router.AddUnary<Request, Response>(method, [self = *this, work](Request request,
                                                                    std::stop_token hung_up,
                                                                    Reply<Response> reply) {
      self.Run(hung_up, std::move(reply), [work, own = std::move(request)] { return work(own); });
    });
  }

  BlockingPool& threads;
  std::optional<Strand> turns;
  Quota waiting{kMaxWaitingPlans, "the daemon", "waiting plans; ask again later"};
};

}  // namespace

void AddNodeServices(Router& router, Node& node) {
  // Plans take turns, since their memory is in no budget.
  const Chores chores = {node.blocking, Strand(node.blocking)};
  chores.Add(router, "ferry.v1.Planner.PlanReshape", std::function(ops::PlanReshape));
  chores.Add(router, "ferry.v1.Planner.CanReshape", std::function(ops::CanReshape));
  chores.Add(router, "ferry.v1.Planner.PlanTransfer", std::function(ops::PlanTransfer));
  // Surveys run in parallel, since each may wait seconds for a daemon that is stuck.
  const Chores surveys = {
      node.blocking, std::nullopt, {kMaxSurveys, "the daemon", "surveys at once; ask again later"}};
  surveys.Add<v1::DiagnoseRequest, v1::Diagnosis>(router, "ferry.v1.Node.Diagnose",
                                                  [&node](const auto&) { return Diagnose(node); });
  surveys.Add<v1::GetTraceRequest, v1::Trace>(
      router, "ferry.v1.Node.GetTrace",
      [&node](const auto& request) { return GetTrace(node, MemberId{request.member_id()}); });
  router.AddUnary<v1::GetStatusRequest, v1::NodeStatus>(
      "ferry.v1.Node.GetStatus",
      [&node, surveys](const auto& request, const auto& hung_up, Reply<v1::NodeStatus> reply) {
        if (!request.whole_cluster()) return GetStatus(node, std::move(reply));
        surveys.Run(hung_up, std::move(reply), [&node] { return SurveyCluster(node); });
      });
}

void AddPeerService(Router& router, Node& node) {
  router.AddUnary<v1::PeerRequest, v1::PeerResponse>(
      "ferry.v1.Peer.Call", [&node](const v1::PeerRequest& request, const auto&, PeerReply reply) {
        // Errors go in the response, where they keep their ranks and differ from a lost connection.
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
