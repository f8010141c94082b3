#pragma once

#include <memory>

#include "server/comm/ccl/ccl_backends.h"
#include "server/node.h"
#include "server/options.h"
#include "server/weights/weights.h"

namespace ferry::server {

// All of a daemon that lies behind its sockets.
class NodeParts {
 public:
  struct Network {
    PeerControl& peers;
    TransportFactory for_groups;
    TransportFactory for_weights;
  };

  // `options` must have a name and a memory limit.
  NodeParts(const ServerOptions& options, std::unique_ptr<EventLoop> loop, Network network);

  Node& node() { return node_; }
  EventLoop& loop() { return *loop_; }

  // Once other daemons can reach it. Fails only if the coordinator refuses it, since one that is
  // absent may yet start.
  absl::Status JoinCluster();

  // Before it is destroyed, call these in turn. The first answers every call, and refuses new ones.
  void Close();
  void StopThreads();

 private:
  // Each may use those above it.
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
