#pragma once

#include <string>

#include "absl/time/time.h"
#include "core/status.h"
#include "proto/peer.pb.h"

namespace ferry::server {

// Raised whenever peer.proto, or what travels over a group's links, changes incompatibly.
inline constexpr int kPeerProtocolVersion = 12;

using PeerReply = Reply<v1::PeerResponse>;

// Calls to other daemons. Any thread may use it.
class PeerControl {
 public:
  virtual ~PeerControl() = default;

  // Does not block. Unavailable if no answer came; any other error is the daemon's own. `reply`
  // must not block.
  virtual void Call(const std::string& address, v1::PeerRequest request, absl::Duration timeout,
                    PeerReply reply) = 0;
};

}  // namespace ferry::server
