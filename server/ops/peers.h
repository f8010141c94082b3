#pragma once

#include "server/node.h"

namespace ferry::server {

// Serves another daemon's request.
void ServePeer(Node& node, const v1::PeerRequest& request, PeerReply reply);

}  // namespace ferry::server
