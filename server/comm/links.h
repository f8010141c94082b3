#pragma once

#include <memory>
#include <stop_token>

#include "server/comm/address_exchange.h"
#include "server/comm/group_services.h"
#include "server/comm/placement.h"
#include "server/runtime/ids.h"
#include "server/transport/transport.h"

namespace ferry::server {

// Links this node to the epoch's others, which all call it too. Blocks until all are linked, or
// until `stop` is requested.
//
// Gloo takes the first connection to a port for its peer, so a link counts only once the epoch's id
// has crossed it. If any link fails, all nodes start again with new ports.
absl::StatusOr<std::shared_ptr<Transport>> ConnectLinks(EpochId epoch_id,
                                                        const Placement& placement,
                                                        const GroupServices& services,
                                                        AddressExchange& addresses,
                                                        std::stop_token stop);

}  // namespace ferry::server
