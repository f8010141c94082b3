#include "server/comm/epoch_peers.h"

#include <algorithm>
#include <memory>

#include "absl/strings/str_cat.h"
#include "core/mutex.h"
#include "core/text.h"
#include "core/wire.h"
#include "server/cluster/fan_out.h"

namespace ferry::server {
namespace {

// When all ranks have left, the nodes close at about the same time, and calls to the first ones
// fail. This is time for the others to close too, instead of each going around all that have.
constexpr absl::Duration kDetourDelay = absl::Milliseconds(500);

void Ignore(const absl::StatusOr<v1::PeerResponse>&) {}

// Collects the nodes' answers, and calls `done` when the last callback drops its reference.
struct LateRanks {
  ~LateRanks() { done(std::move(ranks)); }

  absl::AnyInvocable<void(std::vector<int>)> done;
  Mutex mutex;
  std::vector<int> ranks ABSL_GUARDED_BY(mutex);
};

// The relay may outlive the epoch, so this copies the addresses.
LeaveRelay::Send SenderOfLeaves(Cluster& cluster, EventLoop& loop, const v1::Epoch& epoch) {
  std::vector<std::string> addresses;
  for (const v1::Epoch::Node& node : epoch.nodes()) addresses.push_back(node.member().address());
  return [&cluster, &loop, id = epoch.id(), addresses = std::move(addresses)](
             int node, LeaveRelay::Leaves leaves, std::function<void(bool)> done) {
    v1::PeerRequest request;
    leaves.set_epoch_id(id);
    *request.mutable_pass_leaves() = std::move(leaves);
    cluster.peers().Call(
        addresses[node], std::move(request), cluster.peer_timeout(),
        [&loop, done = std::move(done)](const absl::StatusOr<v1::PeerResponse>& answer) {
          if (answer.ok()) return done(true);
          loop.After(kDetourDelay, [done] { done(false); });
        });
  };
}

}  // namespace

Ending Ending::FromProto(const v1::PeerRequest::EndEpoch& proto) {
  Ending ending = {.error = ferry::FromProto(proto.error())};
  ending.error.Update(absl::AbortedError("the group has ended"));
  if (proto.has_from_sequence()) ending.from_sequence = proto.from_sequence();
  return ending;
}

EpochPeers::EpochPeers(Cluster& cluster, EventLoop& loop, v1::Epoch epoch)
    : cluster_(cluster),
      loop_(loop),
      epoch_(std::move(epoch)),
      leave_relay_(std::make_shared<LeaveRelay>(OwnIndex(), epoch_.nodes_size(),
                                                SenderOfLeaves(cluster, loop, epoch_))) {}

absl::Status EpochPeers::BlameLink(const absl::Status& symptom) const {
  const std::vector<int> nodes = RanksAtFault(symptom);
  if (!nodes.empty()) return NodeLostError(epoch_, epoch_.nodes(nodes[0]), symptom.message());
  return PeerLostError(absl::StrCat(GroupName(), " has ended: ", symptom.message()), {});
}

void EpochPeers::PassEpochOn() {
  for (const int child : ChildrenOf(OwnIndex(), epoch_.nodes_size())) {
    v1::PeerRequest request;
    *request.mutable_start_epoch() = epoch_;
    cluster_.peers().Call(epoch_.nodes(child).member().address(), std::move(request),
                          cluster_.peer_timeout(), Ignore);
  }
}

void EpochPeers::PassAddresses(int to, AddressExchange::Pass pass, int from,
                               const AddressExchange::Inbox& inbox) {
  loop_.After(cluster_.peer_timeout(), [inbox, name = epoch_.nodes(from).member().name()] {
    inbox.Set(absl::UnavailableError("no addresses came from node " + Quote(name)));
  });
  v1::PeerRequest request;
  pass.set_epoch_id(epoch_.id());
  *request.mutable_pass_addresses() = std::move(pass);
  cluster_.peers().Call(epoch_.nodes(to).member().address(), std::move(request),
                        cluster_.peer_timeout(), Ignore);
}

void EpochPeers::Watch(const std::function<void(absl::Status)>& on_lost) {
  const auto epoch = std::make_shared<v1::Epoch>();  // An error needs only its name.
  epoch->set_namespace_(epoch_.namespace_());
  epoch->set_group(epoch_.group());
  for (const v1::Epoch::Node* const node : Watched()) {
    cluster_.liveness().Watch(node->member(), epoch_.id(),
                              [epoch, lost = *node, on_lost](const std::string& cause) {
                                on_lost(NodeLostError(*epoch, lost, cause));
                              });
  }
}

void EpochPeers::Close() {
  leave_relay_->Stop();
  for (const v1::Epoch::Node* node : Watched()) {
    cluster_.liveness().Unwatch(IdOf(node->member()), epoch_.id());
  }
}

void EpochPeers::Announce(const Ending& ending) {
  v1::PeerRequest::EndEpoch message;
  message.set_epoch_id(epoch_.id());
  *message.mutable_error() = ToProto(ending.error);
  if (ending.from_sequence) message.set_from_sequence(*ending.from_sequence);

  if (ending.from_sequence && IsLarge()) {
    LeaveRelay::Leaves leaves;
    leaves.set_from_node(OwnIndex());
    *leaves.add_leaves() = std::move(message);
    PassLeavesOn(leaves);
  } else {
    // Best effort: a daemon that misses this call detects the loss through its liveness watch.
    v1::PeerRequest request;
    *request.mutable_end_epoch() = std::move(message);
    for (const v1::Epoch::Node* node : Others()) {
      cluster_.peers().Call(node->member().address(), request, cluster_.peer_timeout(), Ignore);
    }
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
  // In a large group all nodes ask at once, and most must first connect.
  const absl::Duration patience = absl::Seconds(1) + absl::Milliseconds(10) * epoch_.nodes_size();
  for (const v1::Epoch::Node* node : Others()) {
    cluster_.peers().Call(
        node->member().address(), request, patience,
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

bool EpochPeers::IsLarge() const { return epoch_.nodes_size() > 2 * kFanOut; }

int EpochPeers::OwnIndex() const {
  const auto id_of = [](const v1::Epoch::Node& node) { return node.member().id(); };
  return static_cast<int>(std::ranges::find(epoch_.nodes(), cluster_.self().id(), id_of) -
                          epoch_.nodes().begin());
}

// The nodes that an AddressExchange calls, so that the two share their connections.
std::vector<const v1::Epoch::Node*> EpochPeers::Watched() const {
  if (!IsLarge()) return Others();
  const int count = epoch_.nodes_size();
  std::vector<const v1::Epoch::Node*> watched;
  for (int step = 1; step < count; step *= 2)
    watched.push_back(&epoch_.nodes((OwnIndex() + step) % count));
  return watched;
}

std::vector<const v1::Epoch::Node*> EpochPeers::Others() const {
  std::vector<const v1::Epoch::Node*> others;
  for (const v1::Epoch::Node& node : epoch_.nodes()) {
    if (node.member().id() != cluster_.self().id()) others.push_back(&node);
  }
  return others;
}

}  // namespace ferry::server
