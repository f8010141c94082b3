// How each kind of collective runs on host memory. Each has a source file of its own.
#pragma once

#include "server/comm/host/host_round.h"

namespace ferry::server::host {

extern const HostAlgorithm kAllGather;
extern const HostAlgorithm kBroadcast;
// For gather, scatter and all_to_all, in which each block has one source and one destination.
extern const HostAlgorithm kExchange;
extern const HostAlgorithm kReduce;  // And all_reduce.
extern const HostAlgorithm kReduceScatter;

}  // namespace ferry::server::host
