#pragma once

#include "absl/status/status.h"

// Shares out the descriptors that the process may open, so that no one use can starve the others.
namespace ferry::server {

// Refuses `count` more for arenas or links if they would eat into the last quarter.
absl::Status CheckDescriptorsToSpare(int count);

// Refuses a connection that has just been accepted, if it has one of the last few. The clients that
// are here already need those, and so do calls to other daemons.
absl::Status CheckRoomForConnection(int fd);

// For the arenas of cached copies that no one is using.
int MostIdleArenas();

// Anyone may open these, token or not.
int MostTcpConnections();

}  // namespace ferry::server
