#include "server/comm/epoch_peers.h"

#include <memory>

#include <algorithm>
#include "absl/strings/str_cat.h"
#include "core/mutex.h"
#include "core/wire.h"

namespace ferry::server {
namespace {

void Ignore(const absl::StatusOr<v1::PeerResponse>&) {}

// Collects the nodes' answers, and calls `done` when the last callback drops its reference.
struct LateRanks {
  ~LateRanks() { done(std::move(ranks)); }

  absl::AnyInvocable<void(std::vector<int>)> done;
  Mutex mutex;
  std::vector<int> ranks ABSL_GUARDED_BY(mutex);
};

}  // namespace

Ending Ending::FromProto(const v1::PeerRequest::EndEpoch& proto) {
  Ending ending = {.error = ferry::FromProto(proto.error())};
  ending.error.Update(absl::AbortedError("the group has ended"));
  if (proto.has_from_sequence()) ending.from_sequence = proto.from_sequence();
  return ending;
}

absl::Status EpochPeers::BlameLink(const absl::Status& symptom) const {
  const std::vector<int> nodes = RanksAtFault(symptom);
  if (!nodes.empty()) return NodeLostError(epoch_, epoch_.nodes(nodes[0]), symptom.message());
  return PeerLostError(absl::StrCat(GroupName(), " has ended: ", symptom.message()), {});
}

void EpochPeers::Watch(const std::function<void(absl::Status)>& on_lost) {
  const auto epoch = std::make_shared<v1::Epoch>(epoch_);
  for (const v1::Epoch::Node& node : epoch->nodes()) {
    if (node.member().id() == cluster_.self().id()) continue;
    cluster_.liveness().Watch(node.member(), epoch->id(),
                              [epoch, &node, on_lost](const std::string& cause) {
                                on_lost(NodeLostError(*epoch, node, cause));
                              });
  }
}

void EpochPeers::Unwatch() {
  for (const v1::Epoch::Node* node : Others()) {
    cluster_.liveness().Unwatch(IdOf(node->member()), epoch_.id());
  }
}

void EpochPeers::Announce(const Ending& ending) {
  v1::PeerRequest::EndEpoch message;
  message.set_epoch_id(epoch_.id());
  *message.mutable_error() = ToProto(ending.error);
  if (ending.from_sequence) message.set_from_sequence(*ending.from_sequence);

  // Best effort: a daemon that misses this call detects the loss through its liveness watch.
  v1::PeerRequest request;
  *request.mutable_end_epoch() = message;
  for (const v1::Epoch::Node* node : Others()) {
    cluster_.peers().Call(node->member().address(), request, cluster_.peer_timeout(), Ignore);
  }
  Retire(ending.error);
}

void EpochPeers::Retire(const absl::Status& error) {
  v1::PeerRequest request;
  v1::PeerRequest::RetireEpoch& retire = *request.mutable_retire_epoch();
  retire.set_epoch_id(epoch_.id());
  retire.set_member_id(cluster_.self().id());
  *retire.mutable_error() = ToProto(error);
  // Exclude only late or remote ranks from a shrink. A local rank that left may still rejoin.
  const std::vector<int> blamed = RanksAtFault(error);
  const auto has_it = [&](const v1::Epoch::Node* node) {
    return !blamed.empty() && std::ranges::binary_search(node->ranks(), blamed[0]);
  };
  if (absl::IsDeadlineExceeded(error) || std::ranges::any_of(Others(), has_it)) {
    retire.mutable_silent_ranks()->Add(blamed.begin(), blamed.end());
  }
  cluster_.TellCoordinator(std::move(request));
}

void EpochPeers::FindLateRanks(uint64_t sequence, absl::AnyInvocable<void(std::vector<int>)> done) {
  const auto late = std::make_shared<LateRanks>();
  late->done = std::move(done);
  v1::PeerRequest request;
  request.mutable_find_late_ranks()->set_epoch_id(epoch_.id());
  request.mutable_find_late_ranks()->set_sequence(sequence);
  for (const v1::Epoch::Node* node : Others()) {
    cluster_.peers().Call(
        node->member().address(), request, absl::Seconds(1),
        [late, all = node->ranks()](const absl::StatusOr<v1::PeerResponse>& response) {
          const auto& ranks = response.ok() ? response->late_ranks() : all;
          const MutexLock lock(late->mutex);
          late->ranks.insert(late->ranks.end(), ranks.begin(), ranks.end());
        });
  }
}

void EpochPeers::Offer(int node, v1::PeerRequest::Offer offer, Reply<uint64_t> reply) {
  v1::PeerRequest request;
  offer.set_epoch_id(epoch_.id());
  *request.mutable_offer() = std::move(offer);
  // The send's task has the deadline.
  cluster_.peers().Call(
      epoch_.nodes(node).member().address(), std::move(request), absl::InfiniteDuration(),
      [reply = std::move(reply)](const absl::StatusOr<v1::PeerResponse>& response) mutable {
        reply(response.ok() ? absl::StatusOr<uint64_t>(response->link_tag()) : response.status());
      });
}

std::vector<const v1::Epoch::Node*> EpochPeers::Others() const {
  std::vector<const v1::Epoch::Node*> others;
  for (const v1::Epoch::Node& node : epoch_.nodes()) {
    if (node.member().id() != cluster_.self().id()) others.push_back(&node);
  }
  return others;
}

}  // namespace ferry::server
