// Internal: the daemon that a client with no address starts.
#pragma once

#include <string>
#include <vector>

#include "core/status.h"

namespace ferry::internal {

// The ferryd beside the running program, or else the one on PATH.
std::string FindDaemonProgram();

// Starts a daemon in the background, unless something listens on the socket. Of several that race,
// one gets the socket's lock and the rest exit. So even on OK, the winner may be still starting, or
// already stopping.
absl::Status EnsureDaemon(const std::string& socket_path, const std::string& program,
                          const std::vector<std::string>& environment);

}  // namespace ferry::internal
