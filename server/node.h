#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>

#include "proto/node.pb.h"
#include "server/cluster/cluster.h"
#include "server/comm/ccl/ccl_backends.h"
#include "server/comm/group_registry.h"
#include "server/exec/client_registry.h"
#include "server/memory/memory_manager.h"
#include "server/runtime/thread_pool.h"
#include "server/telemetry/op_log.h"
#include "server/transport/transport_choice.h"

namespace ferry::server {

class Weights;

// How the daemon can be reached, for its status and its diagnosis.
struct NodeSetup {
  std::string socket;
  std::optional<gid_t> socket_group;
  std::string state_dir;
  std::string metrics_address;
  // For TCP. `advertised_ip` is empty if the advertised name resolves to no local address.
  std::string listen;
  std::string advertised_ip;
  bool only_this_host = false;
  bool has_token = false;
  bool has_tls = false;
  bool trusts_network = false;
  TransportChoice::Report transport;
};

// The parts of the daemon that calls work on. The Server owns them.
struct Node {
  ThreadPool& threads;
  MemoryManager& memory;
  ClientRegistry& clients;
  Cluster& cluster;
  GroupRegistry& groups;
  BlockingPool& blocking;
  GpuSet& gpus;
  CclBackends& ccl;
  Weights& weights;
  EventLoop& loop;

  NodeSetup setup;
  OpLog op_log;
  std::atomic<bool> is_draining = false;
};

// A call's node, and the client on whose behalf it is made.
struct Caller {
  Node& node;
  std::shared_ptr<Client> client;
  std::stop_token hung_up;  // Requested if a reply can no longer be delivered.
};

inline absl::Status DrainingError() {
  return absl::UnavailableError(
      "the daemon is shutting down, and takes no new work; connect again once it has restarted");
}

}  // namespace ferry::server
