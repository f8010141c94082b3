#pragma once

#include "server/ops/node.h"
#include "server/rpc/page_server.h"

namespace ferry::server {

// Call it before the node has any op. docs/monitoring.md lists the metrics.
Page MetricsPage(Node& node);

}  // namespace ferry::server
