#pragma once

#include "server/diagnostics/page.h"
#include "server/node.h"

namespace ferry::server {

// Call it before the node has any op. docs/monitoring.md lists the metrics.
Page MetricsPage(Node& node);

}  // namespace ferry::server
