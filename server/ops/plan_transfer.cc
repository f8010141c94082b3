#include "server/ops/plan_transfer.h"

#include <mutex>

#include "core/text.h"
#include "plan/transfer_wire.h"

namespace ferry::server {
namespace {

// More would not fit in a message.
constexpr int64_t kMostCopies = int64_t{1} << 20;

absl::StatusOr<v1::PlanTransferResponse> Answer(const v1::PlanTransferRequest& request) {
  const absl::StatusOr<Layout> source = FromProto(request.source());
  FERRY_RETURN_IF_ERROR(Annotate(source.status(), "the source layout"));
  const absl::StatusOr<Layout> target = FromProto(request.target());
  FERRY_RETURN_IF_ERROR(Annotate(target.status(), "the target layout"));
  TransferOptions options = {.max_copies = kMostCopies};
  if (request.has_node()) options.node = request.node();
  FERRY_ASSIGN_OR_RETURN(const TransferPlan plan, PlanTransfer(*source, *target, options));
  v1::PlanTransferResponse response = ToProto(plan);
  if (response.ByteSizeLong() <= kMaxMessageBytes) return response;
  return absl::ResourceExhaustedError("the plan is past a message's limit of " +
                                      FormatSize(kMaxMessageBytes) + "; ask for one node's share");
}

}  // namespace

void ServePlanTransfer(Node& node, v1::PlanTransferRequest request, std::stop_token hung_up,
                       Reply<v1::PlanTransferResponse> reply) {
  node.blocking.Run([request = std::move(request), hung_up, reply = std::move(reply)]() mutable {
    // One at a time, since a plan's memory is outside the budget.
    static std::mutex planning;
    std::unique_lock lock(planning);
    auto response = hung_up.stop_requested() ? absl::CancelledError("cancelled") : Answer(request);
    lock.unlock();
    reply(std::move(response));
  });
}

}  // namespace ferry::server
