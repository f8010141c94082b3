#pragma once

#include <functional>

#include "server/transport/transport.h"

namespace ferry::server {

// What a daemon can do on a link. It has at least one of the two factories.
struct LinkAbilities {
  TransportFactory gloo;
  TransportFactory ucx;
  bool encrypts = false;
  // Runs on any thread, when links use Gloo although this daemon has UCX.
  std::function<void()> on_fallback = [] {};
};

// Transports whose addresses list their abilities, as a LinkOffer. They connect by UCX if all nodes
// have it, and otherwise by Gloo. They encrypt if all nodes do. A cluster admits a daemon that does
// not only if its links cannot leave the host, or if all daemons trust the network.
TransportFactory NegotiatedTransportFactory(LinkAbilities abilities);

}  // namespace ferry::server
