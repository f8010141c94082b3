#include "plan/reshape.h"
#include "proto/planner.grpc.pb.h"
#include "server/ops/plan_transfer.h"
#include "server/rpc/router.h"
#include "server/rpc/services.h"

namespace ferry::server {
namespace {

Topology FromProto(const v1::Topology& proto) {
  return {.pp = proto.has_pp() ? proto.pp() : 1,
          .tp = proto.has_tp() ? proto.tp() : 1,
          .dp = proto.has_dp() ? proto.dp() : 1};
}

void ServePlanReshape(const grpc::ServerContext&, const v1::ReshapeRequest& request,
                      Reply<v1::PlanReshapeResponse> reply) {
  const Topology target = FromProto(request.target());
  const absl::StatusOr<ReshapeMap> map = PlanReshape(FromProto(request.source()), target);
  if (!map.ok()) return reply(map.status());
  v1::PlanReshapeResponse response;
  for (int dp = 0; dp < target.dp; ++dp) {
    for (int pp = 0; pp < target.pp; ++pp) {
      for (int tp = 0; tp < target.tp; ++tp) {
        v1::PlanReshapeResponse::Target& entry = *response.add_targets();
        entry.set_dp_rank(dp);
        entry.set_pp_rank(pp);
        entry.set_tp_rank(tp);
        entry.mutable_source_files()->Add((*map)[dp][pp][tp].begin(), (*map)[dp][pp][tp].end());
      }
    }
  }
  reply(std::move(response));
}

void ServeCanReshape(const grpc::ServerContext&, const v1::ReshapeRequest& request,
                     Reply<v1::CanReshapeResponse> reply) {
  const absl::Status status =
      CheckReshape(FromProto(request.source()), FromProto(request.target()));
  v1::CanReshapeResponse response;
  response.set_possible(status.ok());
  response.set_reason(std::string(status.message()));
  reply(std::move(response));
}

}  // namespace

void AddPlannerService(Router& router, Node& node) {
  using Service = v1::Planner::AsyncService;
  Service& service = router.AddService<v1::Planner>();
  router.AddUnary(service, &Service::RequestPlanReshape, ServePlanReshape);
  router.AddUnary(service, &Service::RequestCanReshape, ServeCanReshape);
  router.AddUnary(service, &Service::RequestPlanTransfer,
                  [&node](const UnaryContext& context, v1::PlanTransferRequest request,
                          Reply<v1::PlanTransferResponse> reply) {
                    ServePlanTransfer(node, std::move(request), context.over.get_token(),
                                      std::move(reply));
                  });
}

}  // namespace ferry::server
