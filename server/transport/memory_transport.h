#pragma once

#include "server/transport/transport.h"

namespace ferry::server {

// Whether a message that is shorter than its receive is an error, which Gloo would not report.
enum class Fit { kExact, kAtMost };

// For tests: links among threads. The transports of one factory can connect to each other.
TransportFactory MemoryTransportFactory(Fit fit = Fit::kExact);

}  // namespace ferry::server
