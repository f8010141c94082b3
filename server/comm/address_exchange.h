#pragma once

#include <functional>
#include <map>
#include <stop_token>
#include <string>
#include <vector>

#include "core/mutex.h"
#include "proto/peer.pb.h"
#include "server/runtime/waiting.h"

namespace ferry::server {

// An all-to-all of link addresses among an epoch's nodes, by RPC, since they have no links yet. It
// is Bruck's algorithm: in round k, each node passes half of the addresses that it has to the node
// 2^k places on. So a node calls only log2(n) others, and nothing goes through the coordinator.
class AddressExchange {
 public:
  static constexpr int kAttempts = 3;

  using Pass = v1::PeerRequest::PassAddresses;
  using Inbox = Future<absl::StatusOr<Pass>>;
  // Sends `pass` to node `to` without blocking, and fails `inbox` if node `from` takes too long.
  using Send = std::function<void(int to, Pass pass, int from, Inbox inbox)>;

  AddressExchange(int self, int node_count, Send send)
      : self_(self), node_count_(node_count), send_(std::move(send)) {}

  // Takes this node's address for each node, and returns each node's address for this one. Blocks.
  absl::StatusOr<std::vector<std::string>> Run(int attempt, std::vector<std::string> addresses,
                                               const std::stop_token& stop);

  // Another node's pass, which may come before Run() has got that far. Any thread may call it.
  void Hear(const Pass& pass);

 private:
  Inbox InboxOf(int attempt, int round);

  const int self_;
  const int node_count_;
  const Send send_;

  Mutex mutex_;
  std::map<std::pair<int, int>, Inbox> inboxes_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::server
