#pragma once

#include "server/transport/transport.h"

namespace ferry::server {

// For tests: links among threads. The transports of one factory can connect to each other.
TransportFactory MemoryTransportFactory();

}  // namespace ferry::server
