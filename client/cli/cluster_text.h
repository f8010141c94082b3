#pragma once

#include "proto/node.pb.h"

namespace ferry::cli {

// Prints the nodes, the groups and the models of a status that covers the whole cluster.
void PrintCluster(const v1::NodeStatus& status);

}  // namespace ferry::cli
