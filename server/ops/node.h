#pragma once

#include <memory>
#include <stop_token>

#include "proto/node.pb.h"
#include "server/cluster/cluster.h"
#include "server/comm/ccl/ccl_backends.h"
#include "server/comm/group_registry.h"
#include "server/exec/client_registry.h"
#include "server/memory/memory_manager.h"
#include "server/runtime/thread_pool.h"

namespace ferry::server {

class Weights;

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
};

// A call's node, and the client on whose behalf it is made.
struct Caller {
  Node& node;
  std::shared_ptr<Client> client;
  std::stop_token hung_up;  // Requested if a reply can no longer be delivered.
};

void DescribeNode(Node& node, Reply<v1::NodeStatus> reply);

// Serves another daemon's request.
void ServePeer(Node& node, const v1::PeerRequest& request, PeerReply reply);

}  // namespace ferry::server
