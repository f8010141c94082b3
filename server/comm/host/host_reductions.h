// The collectives that reduce. Each node first combines its own ranks, in rank order, into a
// *partial*. The partials are then combined in node order, so the bits of a result depend only on
// the inputs and on which ranks share a node.
#pragma once

#include "server/comm/host/host_round.h"

namespace ferry::server {

extern const HostAlgorithm kHostReduce;  // And all_reduce.
extern const HostAlgorithm kHostReduceScatter;

}  // namespace ferry::server
