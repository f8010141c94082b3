#pragma once

#include <vector>

#include "core/status.h"
#include "proto/peer.pb.h"
#include "server/runtime/ids.h"

namespace ferry::server {

// Which node has which ranks of a group.
struct Placement {
  // Checks that `member_id` is among the nodes, and that each rank is on exactly one.
  static absl::StatusOr<Placement> Of(const v1::Epoch& epoch, MemberId member_id);

  static Placement OnOneNode(int size);

  int node_count() const { return static_cast<int>(ranks.size()); }
  const std::vector<int>& local_ranks() const { return ranks[self]; }

  // Requires a rank of the group.
  int NodeOf(int rank) const;

  // The node `distance` steps from this one in the ring. `distance` may be negative.
  int Neighbour(int distance) const {
    return (self + distance % node_count() + node_count()) % node_count();
  }

  std::vector<std::vector<int>> ranks;  // By node.
  int self = 0;
  int size = 0;
};

}  // namespace ferry::server
