#pragma once

#include "server/transport/transport.h"

namespace ferry::server {

// For tests: transports between threads of one process. Those of one factory form one network.
// Sizes that do not match are an error here, and not a crash.
TransportFactory MemoryTransportFactory();

}  // namespace ferry::server
