#pragma once

#include <functional>

#include "core/os/unique_fd.h"
#include "server/runtime/event_loop.h"

namespace ferry::server {

// Waits for a connection's first byte, without taking it, to serve TLS and plain gRPC on one port.
// Closes a connection that stays silent. `handler` runs on the loop, and must own what it uses.
void SniffTls(UniqueFd connection, EventLoop& loop,
              std::function<void(UniqueFd connection, bool is_tls)> handler);

// Whether the connection's packets stay on this host.
bool IsFromThisHost(int connection);

}  // namespace ferry::server
