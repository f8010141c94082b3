#pragma once

#include "proto/clients.pb.h"
#include "server/node.h"

namespace ferry::server {

// Serves one call of a client, be it unary or from a stream. The result has the call's id.
void Dispatch(const Caller& caller, v1::Call& call, absl::AnyInvocable<void(v1::Result)> on_result);

}  // namespace ferry::server
