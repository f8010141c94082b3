#pragma once

#include "proto/planner.pb.h"
#include "server/ops/node.h"

namespace ferry::server {

// Does not block. A request whose caller has hung up before its turn is dropped.
void ServePlanTransfer(Node& node, v1::PlanTransferRequest request, std::stop_token hung_up,
                       Reply<v1::PlanTransferResponse> reply);

}  // namespace ferry::server
