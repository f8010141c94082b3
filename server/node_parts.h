#pragma once

#include <memory>

#include "server/comm/ccl/ccl_backends.h"
#include "server/node.h"
#include "server/options.h"
#include "server/weights/weights.h"

namespace ferry::server {

// The daemon without its sockets and RPC servers.
class NodeParts {
 public:
  struct Network {
    PeerControl& peers;
    TransportFactory for_groups;
    TransportFactory for_weights;
    Etcd* etcd = nullptr;
  };

  // `options` must have a name and a memory limit.
  NodeParts(const ServerOptions& options, std::unique_ptr<EventLoop> loop, Network network);

  Node& node() { return node_; }
  EventLoop& loop() { return *loop_; }

  // Call once other daemons can reach this one. Fails only if the coordinator refuses the daemon,
  // since an absent coordinator may yet start.
  absl::Status JoinCluster();

  // Call both, in order, before destruction. Close() answers every call, and refuses new ones.
  void Close();
  void StopThreads();

 private:
  // Each member may depend on those declared before it.
  const std::unique_ptr<EventLoop> loop_;
  ThreadPool threads_;
  GpuSet gpus_;
  MemoryManager memory_;
  ClientRegistry clients_;
  Cluster cluster_;
  BlockingPool blocking_;
  CclBackends ccl_;
  GroupRegistry groups_;
  Weights weights_;
  Node node_;
};

}  // namespace ferry::server
