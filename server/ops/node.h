#pragma once

#include <memory>
#include <string>

#include "proto/node.pb.h"
#include "server/exec/client_registry.h"
#include "server/memory/memory_manager.h"
#include "server/runtime/event_loop.h"
#include "server/runtime/thread_pool.h"

namespace ferry::server {

// The parts of the daemon that calls work on. The Server owns them.
struct Node {
  std::string name;
  ThreadPool& threads;
  MemoryManager& memory;
  ClientRegistry& clients;
};

// A call's node, and the client on whose behalf it is made.
struct Caller {
  Node& node;
  std::shared_ptr<Client> client;
};

void DescribeNode(Node& node, Reply<v1::NodeStatus> reply);

}  // namespace ferry::server
