#pragma once

#include <memory>
#include <optional>

#include "core/status.h"
#include "server/options.h"
#include "server/rpc/endpoint.h"
#include "server/socket_lock.h"

namespace ferry::server {

// The daemon. It serves from Start() until it is destroyed.
class Server {
 public:
  static absl::StatusOr<std::unique_ptr<Server>> Start(const ServerOptions& options);
  ~Server();

  // With the real port. Empty if TCP is off.
  const std::optional<HostPort>& listen_address() const { return listen_address_; }

 private:
  Server() = default;

  absl::Status Bind(const ServerOptions& options);

  std::optional<HostPort> listen_address_;
  std::unique_ptr<SocketLock> socket_lock_;
  std::vector<std::unique_ptr<Endpoint>> endpoints_;
};

}  // namespace ferry::server
