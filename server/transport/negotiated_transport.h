#pragma once

#include <functional>

#include "server/transport/transport.h"

namespace ferry::server {

// What a daemon can do on a link. It has at least one of the two factories.
struct LinkAbilities {
  TransportFactory gloo;
  TransportFactory ucx;
  bool encrypts = false;  // Otherwise it does only if another node asks.
  // Runs on any thread, when links use Gloo although this daemon has UCX.
  std::function<void()> on_fallback = [] {};
};

// Transports whose addresses list their abilities, as a LinkOffer. They connect by UCX if all nodes
// have it, and otherwise by Gloo. They encrypt if any node wants that.
TransportFactory NegotiatedTransportFactory(LinkAbilities abilities);

}  // namespace ferry::server
