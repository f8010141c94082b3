// Where a version's bytes can be read when some of its holders are absent. A pure function.
#pragma once

#include <set>
#include <vector>

#include "proto/peer_weights.pb.h"
#include "server/weights/common/version_layout.h"

namespace ferry::server {

// A cached copy. `node` is numbered as in the version's layout.
struct CopySource {
  int node = 0;
  v1::CopyOffer offer;
};

// The version with nothing on the ranks of `absent_nodes`, and with each copy as one more rank. Of
// a per-rank tensor, only the lowest rank that has a box keeps it. It may have gaps.
absl::StatusOr<VersionLayout> Reachable(const VersionLayout& version,
                                        const std::set<int>& absent_nodes,
                                        const std::vector<CopySource>& copies);

}  // namespace ferry::server
