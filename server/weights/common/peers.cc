#include "server/weights/common/peers.h"

namespace ferry::server {
namespace {

using Answer = Future<absl::StatusOr<v1::WeightsResponse>>;

v1::PeerRequest Wrap(v1::WeightsRequest request) {
  v1::PeerRequest wrapped;
  *wrapped.mutable_weights() = std::move(request);
  return wrapped;
}

PeerReply Unwrapping(WeightsReply reply) {
  return [reply = std::move(reply)](absl::StatusOr<v1::PeerResponse> response) mutable {
    if (!response.ok()) return reply(response.status());
    reply(std::move(*response->mutable_weights()));
  };
}

}  // namespace

void Peers::Call(const v1::Member& member, v1::WeightsRequest request, absl::Duration timeout,
                 WeightsReply reply) const {
  if (IsSelf(member)) return own_(request, std::move(reply));
  cluster_.peers().Call(member.address(), Wrap(std::move(request)), timeout,
                        Unwrapping(std::move(reply)));
}

void Peers::CallCoordinator(v1::WeightsRequest request, absl::Duration timeout,
                            WeightsReply reply) const {
  if (cluster_.coordinator() != nullptr) return own_(request, std::move(reply));
  cluster_.AskCoordinator(Wrap(std::move(request)), timeout, Unwrapping(std::move(reply)));
}

absl::StatusOr<v1::WeightsResponse> Peers::Ask(const v1::Member& member, v1::WeightsRequest request,
                                               const std::stop_token& stop,
                                               std::optional<absl::Duration> timeout) const {
  const Answer answer;
  Call(member, std::move(request), timeout.value_or(cluster_.peer_timeout()), answer.Setter());
  return answer.Await(stop);
}

absl::StatusOr<v1::WeightsResponse> Peers::AskCoordinator(
    v1::WeightsRequest request, const std::stop_token& stop,
    std::optional<absl::Duration> timeout) const {
  const Answer answer;
  CallCoordinator(std::move(request), timeout.value_or(cluster_.peer_timeout()), answer.Setter());
  return answer.Await(stop);
}

}  // namespace ferry::server
