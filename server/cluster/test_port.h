// Gloo and NCCL listen on ephemeral ports, which a firewall may block while it lets gRPC through.
// These functions detect such a firewall.
#pragma once

#include <string>
#include <vector>

#include "absl/time/time.h"
#include "core/status.h"
#include "server/runtime/event_loop.h"

namespace ferry::server {

// Listens on a numeric host for a few seconds, and reads nothing. Gives HOST:PORT.
absl::StatusOr<std::string> OpenTestPort(const std::string& host, EventLoop& loop);

// Connects to all at once, and hangs up. Blocks for up to `timeout`.
std::vector<absl::Status> TryTestPorts(const std::vector<std::string>& addresses,
                                       absl::Duration timeout);

}  // namespace ferry::server
