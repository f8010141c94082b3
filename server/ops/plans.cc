#include "server/ops/plans.h"

#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"
#include "plan/reshape.h"
#include "plan/transfer_wire.h"

namespace ferry::server::ops {
namespace {

// A plan with more copies would not fit in a message.
constexpr int64_t kMostCopies = int64_t{1} << 20;

Topology TopologyOf(const v1::Topology& proto) {
  return {.pp = proto.has_pp() ? proto.pp() : 1,
          .tp = proto.has_tp() ? proto.tp() : 1,
          .dp = proto.has_dp() ? proto.dp() : 1};
}

}  // namespace

absl::StatusOr<v1::PlanReshapeResponse> PlanReshape(const v1::ReshapeRequest& request) {
  const Topology target = TopologyOf(request.target());
  FERRY_ASSIGN_OR_RETURN(const ReshapeMap map,
                         ferry::PlanReshape(TopologyOf(request.source()), target));
  v1::PlanReshapeResponse response;
  for (int dp = 0; dp < target.dp; ++dp) {
    for (int pp = 0; pp < target.pp; ++pp) {
      for (int tp = 0; tp < target.tp; ++tp) {
        v1::PlanReshapeResponse::Target& entry = *response.add_targets();
        entry.set_dp_rank(dp);
        entry.set_pp_rank(pp);
        entry.set_tp_rank(tp);
        entry.mutable_source_files()->Add(map[dp][pp][tp].begin(), map[dp][pp][tp].end());
      }
    }
  }
  return response;
}

absl::StatusOr<v1::CanReshapeResponse> CanReshape(const v1::ReshapeRequest& request) {
  const absl::Status status =
      CheckReshape(TopologyOf(request.source()), TopologyOf(request.target()));
  v1::CanReshapeResponse response;
  response.set_possible(status.ok());
  response.set_reason(std::string(status.message()));
  return response;
}

absl::StatusOr<v1::PlanTransferResponse> PlanTransfer(const v1::PlanTransferRequest& request) {
  const absl::StatusOr<Layout> source = FromProto(request.source());
  FERRY_RETURN_IF_ERROR(Annotate(source.status(), "the source layout"));
  const absl::StatusOr<Layout> target = FromProto(request.target());
  FERRY_RETURN_IF_ERROR(Annotate(target.status(), "the target layout"));
  TransferOptions options = {.max_copies = kMostCopies};
  if (request.has_node()) options.node = request.node();
  FERRY_ASSIGN_OR_RETURN(const TransferPlan plan, ferry::PlanTransfer(*source, *target, options));
  v1::PlanTransferResponse response = ToProto(plan);
  if (response.ByteSizeLong() <= kMaxMessageBytes) return response;
  return absl::ResourceExhaustedError("the plan is past a message's limit of " +
                                      FormatSize(kMaxMessageBytes) + "; ask for one node's share");
}

}  // namespace ferry::server::ops
