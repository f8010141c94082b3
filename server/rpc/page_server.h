// Enough HTTP for one page that a scraper gets. The server that comes with prometheus-cpp has no
// IPv6 in Debian, and would not keep to the daemon's limits on descriptors.
#pragma once

#include <functional>
#include <string>

#include "server/rpc/listener.h"
#include "server/runtime/blocking_pool.h"

namespace ferry::server {

struct Page {
  std::string path;
  std::string content_type;
  std::function<std::string()> render;  // It may block.
};

// Answers one request on each connection, and closes it.
Listener::Handler ServePage(Page page, BlockingPool& threads);

}  // namespace ferry::server
