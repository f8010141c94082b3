// Where other daemons reach this one.
#pragma once

#include <string>

#include "core/address.h"
#include "core/status.h"

namespace ferry::server {

struct Advertised {
  // `given` is an interface's name, an address or a host's name. An interface gives an address that
  // `listen` serves, and IPv4 before IPv6. InvalidArgument unless it is this node's.
  static absl::StatusOr<Advertised> Resolve(const std::string& given, const HostPort& listen);

  // Has NCCL and FlagCX use that interface, unless the user has set their variables. Before any
  // thread starts.
  void TellGpuLibraries() const;

  std::string host;  // For gRPC. Left unresolved, since a certificate may name it.
  std::string ip;    // For Gloo.
  std::string interface;
  bool is_loopback = false;
};

// An id that two processes share exactly if they share a loopback device.
std::string NetworkId();

std::string HostName();

}  // namespace ferry::server
