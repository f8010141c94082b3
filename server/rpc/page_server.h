// Enough HTTP for one page that a scraper gets. The server that comes with prometheus-cpp has no
// IPv6 in Debian, and would not keep to the daemon's limits on descriptors.
#pragma once

#include "server/diagnostics/page.h"
#include "server/rpc/listener.h"
#include "server/runtime/blocking_pool.h"

namespace ferry::server {

// Answers one request on each connection, and closes it.
Listener::Handler ServePage(Page page, BlockingPool& threads);

}  // namespace ferry::server
