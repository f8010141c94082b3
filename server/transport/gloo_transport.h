#pragma once

#include <string>

#include "server/transport/transport.h"

namespace ferry::server {

// With kBulk, Gloo's thread does not preempt another thread when it wakes. Otherwise it could spin
// on a lock that the preempted thread holds.
enum class Traffic { kUrgent, kBulk };

// Transports over Gloo's TCP pairs, on ephemeral ports of `host`. Each has a Gloo context of its
// own, since a failure spoils the whole context. They share a Gloo device, or a few for bulk. A
// device lives only as long as its transports do, because its thread never sleeps for more than 10
// ms.
//
// The process must ignore SIGPIPE.
TransportFactory GlooTransportFactory(std::string host, Traffic traffic = Traffic::kUrgent);

}  // namespace ferry::server
