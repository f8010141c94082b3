#pragma once

#include "absl/status/status.h"

// Shares out the descriptors that the process may open, so that no one use can starve the others.
namespace ferry::server {

// Refuses `count` descriptors for arenas or links if they would use the limit's last quarter.
absl::Status CheckDescriptorsToSpare(int count);

// Refuses a new connection if `fd` is among the last few descriptors, which are reserved for
// connected clients and for calls to other daemons.
absl::Status CheckRoomForConnection(int fd);

// For the arenas of cached copies that no one is using.
int MostIdleArenas();

// Bounded separately, since a caller needs no token to open a TCP connection.
int MostTcpConnections();

}  // namespace ferry::server
