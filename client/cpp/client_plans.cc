// The client's calls to the Planner service.
#include "client/cpp/client.h"
#include "client/cpp/internal/rpc/connection.h"
#include "core/text.h"
#include "plan/transfer_wire.h"

namespace ferry {
namespace {

v1::ReshapeRequest ReshapeRequest(const Topology& source, const Topology& target) {
  const auto encode = [](const Topology& topology, v1::Topology& proto) {
    proto.set_pp(topology.pp);
    proto.set_tp(topology.tp);
    proto.set_dp(topology.dp);
  };
  v1::ReshapeRequest request;
  encode(source, *request.mutable_source());
  encode(target, *request.mutable_target());
  return request;
}

}  // namespace

absl::StatusOr<ReshapeMap> Client::PlanReshape(const Topology& source,
                                               const Topology& target) const {
  FERRY_RETURN_IF_ERROR(connection_->CheckProcess());
  FERRY_ASSIGN_OR_RETURN(const v1::PlanReshapeResponse response,
                         connection_->channel().PlanReshape(ReshapeRequest(source, target)));
  ReshapeMap map;
  for (const v1::PlanReshapeResponse::Target& entry : response.targets()) {
    if (map.empty() || entry.dp_rank() == std::ssize(map)) map.emplace_back();
    if (map.back().empty() || entry.tp_rank() == 0) map.back().emplace_back();
    map.back().back().emplace_back(entry.source_files().begin(), entry.source_files().end());
  }
  return map;
}

absl::StatusOr<bool> Client::CanReshape(const Topology& source, const Topology& target) const {
  FERRY_RETURN_IF_ERROR(connection_->CheckProcess());
  FERRY_ASSIGN_OR_RETURN(const v1::CanReshapeResponse response,
                         connection_->channel().CanReshape(ReshapeRequest(source, target)));
  return response.possible();
}

absl::StatusOr<TransferPlan> Client::PlanTransfer(const Layout& source, const Layout& target,
                                                  std::optional<int> node) const {
  FERRY_RETURN_IF_ERROR(connection_->CheckProcess());
  // A name that is not UTF-8 could not be sent.
  FERRY_RETURN_IF_ERROR(Annotate(CheckLayout(source), "the source layout"));
  FERRY_RETURN_IF_ERROR(Annotate(CheckLayout(target), "the target layout"));
  v1::PlanTransferRequest request;
  *request.mutable_source() = ToProto(source);
  *request.mutable_target() = ToProto(target);
  if (node) request.set_node(*node);
  if (request.ByteSizeLong() > kMaxMessageBytes) {
    return absl::ResourceExhaustedError("the layouts are past a message's limit of " +
                                        FormatSize(kMaxMessageBytes) + "; plan in this process");
  }
  FERRY_ASSIGN_OR_RETURN(const v1::PlanTransferResponse response,
                         connection_->channel().PlanTransfer(request));
  return FromProto(response);
}

}  // namespace ferry
