#pragma once

#include <string>

#include "server/transport/transport.h"

namespace ferry::server {

struct UcxTransports {
  std::string version;
  TransportFactory factory;
};

// Transports over UCX's tagged send and receive. The arguments are those of UcxLibrary::Open().
// Each has a worker and a thread of its own. Deadlines are ours: UCX does not notice a frozen peer.
absl::StatusOr<UcxTransports> OpenUcx(const std::string& file, const std::string& tcp_interface);

}  // namespace ferry::server
