#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "core/status.h"
#include "server/cluster/cluster.h"
#include "server/comm/group_registry.h"
#include "server/exec/client_registry.h"
#include "server/memory/memory_manager.h"
#include "server/ops/node.h"
#include "server/options.h"
#include "server/rpc/descriptor_server.h"
#include "server/rpc/endpoint.h"
#include "server/rpc/grpc_peer_control.h"
#include "server/runtime/blocking_pool.h"
#include "server/runtime/event_loop.h"
#include "server/runtime/thread_pool.h"
#include "server/socket_lock.h"
#include "server/weights/weights.h"

namespace ferry::server {

// The daemon. It serves from Start() until it is destroyed.
class Server {
 public:
  static absl::StatusOr<std::unique_ptr<Server>> Start(const ServerOptions& options);
  ~Server();

  // With the real port. Empty if TCP is off.
  const std::optional<HostPort>& listen_address() const { return listen_address_; }

  // Returns zero, and takes no more clients, if it has held nothing that anyone would miss for
  // `limit`. Otherwise returns how long to wait before asking again.
  absl::Duration RetireIfIdleFor(absl::Duration limit);

 private:
  Server(const ServerOptions& options, std::unique_ptr<EventLoop> loop);

  absl::Status Bind(const ServerOptions& options);
  absl::Status JoinCluster();
  void ReportGpuHealth();

  // Each may use those above it.
  std::unique_ptr<SocketLock> socket_lock_;
  const std::unique_ptr<EventLoop> loop_;
  ThreadPool threads_;
  GpuSet gpus_;
  MemoryManager memory_;
  ClientRegistry clients_;
  GrpcPeerControl peers_;
  Cluster cluster_;
  BlockingPool blocking_;
  CclBackends ccl_;
  GroupRegistry groups_;
  Weights weights_;
  Node node_;
  std::unique_ptr<DescriptorServer> descriptors_;
  std::vector<std::unique_ptr<Endpoint>> endpoints_;
  std::optional<HostPort> listen_address_;
};

}  // namespace ferry::server
