#pragma once

#include <memory>

#include "server/comm/communicator.h"
#include "server/comm/placement.h"
#include "server/device/device.h"
#include "server/transport/transport.h"

namespace ferry::server {

// For host tensors: direct copies within a node, and `transport` between nodes, over which each
// byte reaches a node once. The transport may be null if there is only one node.
std::unique_ptr<Communicator> NewHostCommunicator(Placement placement, std::unique_ptr<Queue> queue,
                                                  std::shared_ptr<Transport> transport);

}  // namespace ferry::server
