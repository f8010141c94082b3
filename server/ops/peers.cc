#include "server/ops/peers.h"

#include "core/text.h"
#include "core/version.h"
#include "server/diagnostics/survey.h"
#include "server/weights/weights.h"

namespace ferry::server {
namespace {

void ServeWeights(Node& node, const v1::WeightsRequest& request, PeerReply reply) {
  node.weights.Serve(
      request, [reply = std::move(reply)](absl::StatusOr<v1::WeightsResponse> answer) mutable {
        if (!answer.ok()) return reply(answer.status());
        v1::PeerResponse response;
        *response.mutable_weights() = *std::move(answer);
        reply(std::move(response));
      });
}

void ServeOffer(Node& node, const v1::PeerRequest::Offer& offer, PeerReply reply) {
  const std::shared_ptr<Group> group = node.groups.FindEpoch(EpochId{offer.epoch_id()});
  if (group == nullptr) return reply(absl::AbortedError("the peer has closed the group"));
  group->matcher().HearOffer(
      offer, [reply = std::move(reply)](const absl::StatusOr<uint64_t>& link_tag) mutable {
        if (!link_tag.ok()) return reply(link_tag.status());
        v1::PeerResponse response;
        response.set_link_tag(*link_tag);
        reply(std::move(response));
      });
}

PeerReply WithModels(Node& node, PeerReply reply) {
  return [&node, reply = std::move(reply)](absl::StatusOr<v1::PeerResponse> response) mutable {
    const std::shared_ptr<CatalogService> catalog = node.weights.catalog();
    if (response.ok() && catalog != nullptr) catalog->Describe(*response->mutable_models());
    reply(std::move(response));
  };
}

}  // namespace

void ServePeer(Node& node, const v1::PeerRequest& request, PeerReply reply) {
  if (request.protocol_version() != kPeerProtocolVersion) {
    return reply(InvalidArgument(
        "node %s runs ferryd %s, which speaks protocol %d and not %d; run one release on all nodes",
        Quote(node.cluster.self().name()), kVersion, kPeerProtocolVersion,
        request.protocol_version()));
  }
  if (request.trusts_network() != node.setup.trusts_network) {
    return reply(InvalidArgument(
        "node %s runs %s --trusted_network, and its caller %s; give it to all daemons, or to none",
        Quote(node.cluster.self().name()), request.trusts_network() ? "without" : "with",
        request.trusts_network() ? "with it" : "without"));
  }
  if (request.weights().has_catalog()) {
    const absl::Status meant = node.cluster.CoordinatorFor(request).status();
    if (!meant.ok()) return reply(absl::UnavailableError(meant.message()));
  }
  v1::PeerResponse response;
  if (request.has_start_epoch()) {
    const absl::Status started = node.groups.StartGroup(request.start_epoch());
    if (!started.ok()) return reply(started);
  } else if (request.has_pass_addresses()) {
    if (const auto group = node.groups.FindEpoch(EpochId{request.pass_addresses().epoch_id()})) {
      group->addresses().Hear(request.pass_addresses());
    }
  } else if (request.has_end_epoch()) {
    if (const auto group = node.groups.FindEpoch(EpochId{request.end_epoch().epoch_id()})) {
      group->HearEnd(Ending::FromProto(request.end_epoch()));
    }
  } else if (request.has_pass_leaves()) {
    const auto group = node.groups.FindEpoch(EpochId{request.pass_leaves().epoch_id()});
    if (group == nullptr || !group->HearLeaves(request.pass_leaves())) {
      return reply(absl::NotFoundError("the epoch has closed on this node"));
    }
  } else if (request.has_find_late_ranks()) {
    if (const auto group = node.groups.FindEpoch(EpochId{request.find_late_ranks().epoch_id()})) {
      for (const int rank : group->LateRanks(request.find_late_ranks().sequence())) {
        response.add_late_ranks(rank);
      }
    }
  } else if (request.has_offer()) {
    return ServeOffer(node, request.offer(), std::move(reply));
  } else if (request.has_weights()) {
    return ServeWeights(node, request.weights(), std::move(reply));
  } else if (request.has_inspect()) {
    return reply(InspectSelf(node, request.inspect()));
  } else if (request.has_list_members()) {
    return node.cluster.Serve(request, WithModels(node, std::move(reply)));
  } else {
    return node.cluster.Serve(request, std::move(reply));
  }
  reply(std::move(response));
}

}  // namespace ferry::server
