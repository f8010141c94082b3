#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/cluster/cluster.h"
#include "server/cluster/group_errors.h"
#include "server/comm/address_exchange.h"
#include "server/comm/leave_relay.h"

namespace ferry::server {

// Why an epoch ends, and how abruptly.
struct Ending {
  static Ending FromProto(const v1::PeerRequest::EndEpoch& proto);

  bool Covers(uint64_t sequence) const { return sequence >= from_sequence.value_or(0); }

  absl::Status error;
  // Set when the rank at fault has merely left: the collectives before this one may still finish,
  // and so may other ranks' sends. If absent, the epoch is aborted.
  std::optional<uint64_t> from_sequence;
};

// How long to wait for the cause after a link breaks. The cause arrives separately, by RPC, and
// makes a better error than the transport's.
inline constexpr std::chrono::seconds kCauseDelay(1);

// An epoch's control messages to its other nodes. They go by RPC, because the data links may be
// what is stuck. Nothing here blocks, and callbacks may run before the call returns.
class EpochPeers {
 public:
  EpochPeers(Cluster& cluster, EventLoop& loop, v1::Epoch epoch);

  const v1::Epoch& epoch() const { return epoch_; }
  std::string GroupName() const { return DescribeGroup(epoch_.namespace_(), epoch_.group()); }

  // The PeerLost error for a transport's error, when no better cause has been heard.
  absl::Status BlameLink(const absl::Status& symptom) const;

  // Sends the epoch to the nodes that do not get it from the coordinator.
  void PassEpochOn();
  // An AddressExchange::Send.
  void PassAddresses(int to, AddressExchange::Pass pass, int from,
                     const AddressExchange::Inbox& inbox);

  // Reports each lost node as a PeerLost error. In a large group a node watches only log2(n)
  // others, and hears of the rest through their watchers' Announce().
  void Watch(const std::function<void(absl::Status)>& on_lost);
  // Ends the watches, and the passing on of leaves.
  void Close();

  // Tells the other nodes and the coordinator.
  void Announce(const Ending& ending);
  // Returns false after Close().
  bool PassLeavesOn(const LeaveRelay::Leaves& leaves) { return leave_relay_->PassOn(leaves); }
  // Tells only the coordinator. `error` is OK if another node has noticed the cause.
  void Retire(const absl::Status& error);

  // The ranks on other nodes that have not arrived at a collective, in no order. All the ranks of a
  // node that does not answer promptly count as late.
  void FindLateRanks(uint64_t sequence, absl::AnyInvocable<void(std::vector<int>)> done);

  // Replies with the tag under which the node awaits the bytes.
  void Offer(int node, v1::PeerRequest::Offer offer, Reply<uint64_t> reply);

 private:
  // Whether it is too large for each node to call all the others.
  bool IsLarge() const;
  int OwnIndex() const;
  std::vector<const v1::Epoch::Node*> Others() const;
  std::vector<const v1::Epoch::Node*> Watched() const;

  Cluster& cluster_;
  EventLoop& loop_;
  const v1::Epoch epoch_;
  const std::shared_ptr<LeaveRelay> leave_relay_;
};

}  // namespace ferry::server
