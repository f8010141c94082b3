#pragma once

#include <memory>

#include "proto/peer.pb.h"
#include "server/comm/ccl/ccl_backends.h"
#include "server/comm/communicator.h"
#include "server/comm/placement.h"
#include "server/transport/transport.h"

namespace ferry::server {

// Runs collectives on GPU tensors with NCCL or FlagCX. The library's communicators are created at
// the first collective, which shows each rank's GPU, and again if a rank changes its GPU.
// `transport` may be null if there is only one node.
std::unique_ptr<Communicator> NewCclCommunicator(CclBackends& backends, const v1::Epoch& epoch,
                                                 Placement placement,
                                                 std::shared_ptr<Transport> transport);

}  // namespace ferry::server
