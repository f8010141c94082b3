// The collectives that only copy. Each byte reaches a node once, however many ranks there want it.
#pragma once

#include "server/comm/host/host_round.h"

namespace ferry::server {

extern const HostAlgorithm kHostAllGather;
extern const HostAlgorithm kHostBroadcast;

// For gather, scatter and all_to_all, in which each block has one source and one destination.
extern const HostAlgorithm kHostExchange;

}  // namespace ferry::server
