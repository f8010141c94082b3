#pragma once

#include "server/cluster/cluster.h"
#include "server/memory/memory_manager.h"
#include "server/runtime/blocking_pool.h"
#include "server/runtime/event_loop.h"
#include "server/transport/transport.h"

namespace ferry::server {

class CclBackends;

// The parts of the daemon that groups use. They outlive every group's work.
struct GroupServices {
  Cluster& cluster;
  EventLoop& loop;
  BlockingPool& blocking;
  MemoryManager& memory;
  TransportFactory new_transport;
  CclBackends* ccl = nullptr;
};

}  // namespace ferry::server
