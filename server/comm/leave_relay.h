#pragma once

#include <functional>
#include <map>
#include <memory>
#include <utility>

#include "core/mutex.h"
#include "proto/peer.pb.h"

namespace ferry::server {

// Tells every node of a large group which ranks have left. If each rank told each node, closing a
// group of 1,024 nodes and 8,192 ranks would take 8 million calls over a million connections.
//
// The nodes form a tree, with node 0 at the root. A node passes what it hears to its other
// neighbors, and whatever comes in during a call to a neighbor goes in one batch after it. A call
// fails if the neighbor is out of reach, or has closed the epoch. The caller then passes the batch
// to that neighbor's other neighbors itself, and tries the neighbor once more.
//
// Any thread may call any method. None blocks.
class LeaveRelay : public std::enable_shared_from_this<LeaveRelay> {
 public:
  using Leaves = v1::PeerRequest::PassLeaves;
  // Calls `done` once, possibly before it returns.
  using Send = std::function<void(int node, Leaves, std::function<void(bool has_arrived)> done)>;

  LeaveRelay(int own_node, int node_count, Send send)
      : own_node_(own_node), node_count_(node_count), send_(std::move(send)) {}

  // For this node's own ranks, `from_node` is this node. Returns false after Stop().
  bool PassOn(const Leaves& leaves);

  // Starts no more calls.
  void Stop();

 private:
  using Edge = std::pair<int, int>;  // From, and to.

  bool IsStopped();
  // Sends what `node` would send on hearing `leaves`.
  void PassOnFor(int node, const Leaves& leaves);
  void SendNext(Edge edge);

  const int own_node_;
  const int node_count_;
  const Send send_;

  Mutex mutex_;
  // Has an entry, maybe an empty one, for each edge with a call under way.
  std::map<Edge, Leaves> waiting_ ABSL_GUARDED_BY(mutex_);
  bool is_stopped_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace ferry::server
