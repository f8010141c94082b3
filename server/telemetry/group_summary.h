#pragma once

#include "proto/node.pb.h"

namespace ferry::server {

// Fills in the cluster's groups from its nodes' statuses. The nodes answered at slightly different
// times, so a group is shown at the earliest collective that any node is in.
void SummarizeGroups(v1::ClusterStatus& cluster);

}  // namespace ferry::server
