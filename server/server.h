#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "server/options.h"

namespace ferry::server {

struct Advertised;
class DescriptorServer;
class Endpoint;
struct EndpointOptions;
class Etcd;
class GrpcPeerControl;
class Listener;
class NodeParts;
class RingServer;
class SocketLock;

// The daemon. It serves from Start() until it is destroyed.
class Server {
 public:
  static absl::StatusOr<std::unique_ptr<Server>> Start(ServerOptions options);
  ~Server();

  // With the real port. Empty if TCP is off.
  const std::optional<HostPort>& listen_address() const { return listen_address_; }

  // Returns zero, and refuses new clients, if the daemon has no published shards and has had no
  // client for `limit`. Otherwise returns how long to wait before asking again.
  absl::Duration RetireIfIdleFor(absl::Duration limit);

  // Refuses new clients and new work from now on.
  void StartDraining();
  // Whether the accepted work has ended, and clients have had a moment to read the results. Ask
  // often, and from one thread.
  bool HasDrained();

 private:
  Server() = default;

  absl::Status BindUnix(const ServerOptions& options);
  absl::Status BindTcp(const ServerOptions& options, const Advertised& advertised,
                       const EndpointOptions& endpoint);
  absl::Status BindMetrics(const HostPort& address);
  void ReportGpuHealth();

  // Each member may depend on those declared before it.
  std::unique_ptr<SocketLock> socket_lock_;
  std::unique_ptr<GrpcPeerControl> peers_;
  std::unique_ptr<Etcd> etcd_;
  std::unique_ptr<NodeParts> parts_;
  std::unique_ptr<RingServer> rings_;
  std::unique_ptr<DescriptorServer> descriptors_;
  std::vector<std::unique_ptr<Endpoint>> endpoints_;
  std::unique_ptr<Listener> metrics_;
  std::optional<HostPort> listen_address_;
  std::chrono::steady_clock::time_point weights_last_busy_;
};

}  // namespace ferry::server
