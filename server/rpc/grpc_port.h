#pragma once

#include <memory>

#include "server/rpc/incoming_call.h"
#include "server/rpc/submit_port.h"

namespace ferry::server {

// For a Clients.Submit call.
std::shared_ptr<SubmitPort> NewGrpcPort(std::shared_ptr<IncomingCall> call);

}  // namespace ferry::server
