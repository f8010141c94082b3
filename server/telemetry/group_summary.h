#pragma once

#include "proto/node.pb.h"

namespace ferry::server {

// Fills in the cluster's groups from what its nodes have said. Those have answered at slightly
// different times, so the group stands at the earliest collective that any of them is in.
void SummarizeGroups(v1::ClusterStatus& cluster);

}  // namespace ferry::server
