#pragma once

#include <cstdint>
#include <vector>

#include "proto/peer_weights.pb.h"
#include "server/runtime/ids.h"

namespace ferry::server {

// Names a parent for each node that fills a copy. The nodes that want one copy form a chain:
//
//   shards -> node 1 -> node 2 -> node 3
//
// Each uplink then carries the copy once, and each node ends shortly after its parent.
//
// A fill gets a *ticket* with its first request, and keeps it. A parent always has a lower ticket
// than its child, so no fills wait for each other in a circle, even across a coordinator's restart.
//
// The table only gives hints. A wrong one costs a child a retry, so nothing here is stored.
class RelayTable {
 public:
  explicit RelayTable(uint64_t first_ticket) : next_ticket_(first_ticket) {}

  v1::Parent Assign(const v1::CatalogRequest::FindParent& request);
  v1::Parent LookUp(const v1::CatalogRequest::LookUpParent& request) const;
  void OnMemberLost(MemberId member_id);

 private:
  struct Fill {
    v1::Relay relay;
    uint64_t ticket = 0;
    uint64_t base_id = 0;
    uint64_t parent_fill_id = 0;  // 0 if it takes from the shards.
    int depth = 0;
  };
  struct Copy {
    uint64_t id = 0;
    std::vector<Fill> fills;
  };

  std::vector<Fill>& FillsOf(uint64_t copy_id);

  uint64_t next_ticket_;
  std::vector<Copy> copies_;  // The one last asked for comes last.
};

}  // namespace ferry::server
