#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "server/device/device.h"
#include "server/memory/budget.h"
#include "server/memory/pool.h"
#include "server/runtime/event_loop.h"
#include "server/runtime/thread_pool.h"

namespace ferry::server {

// The node's devices, each with a budget, and the upkeep of the pools that draw on them. Any thread
// may use it. Stop `loop` and `threads` before destroying it.
class MemoryManager {
 public:
  struct Usage {
    DeviceId device;
    int64_t limit_bytes = 0;
    int64_t used_bytes = 0;
    int64_t reserved_bytes = 0;
  };

  MemoryManager(EventLoop& loop, ThreadPool& threads, std::unique_ptr<Device> host,
                int64_t host_limit_bytes);
  ~MemoryManager();

  // Before any client connects.
  void AddDevice(std::unique_ptr<Device> device, int64_t limit_bytes);

  // Unavailable, with the devices that there are, if there is no such device.
  absl::StatusOr<std::shared_ptr<Pool>> NewPool(DeviceId device, Protection protection);

  Device& host() { return *devices_.at({}).device; }
  Budget& host_budget() { return *devices_.at({}).budget; }

  // Keeps storage that an ended client may still be viewing, until no process maps its arena.
  void HoldWhileMapped(std::vector<std::shared_ptr<Storage>> storages);

  std::vector<Usage> usage();

 private:
  struct Entry {
    std::unique_ptr<Device> device;
    std::unique_ptr<Budget> budget;
    std::vector<std::weak_ptr<Pool>> pools;  // Guarded by `mutex_`.
  };

  std::vector<std::shared_ptr<Pool>> LivePools(Entry& entry);
  void Reclaim(Pool::Clock::time_point empty_before);
  void ScheduleUpkeep();

  EventLoop& loop_;
  ThreadPool& threads_;
  std::map<DeviceId, Entry> devices_;

  // Held while memory is being given back, so that an allocation in need waits for it.
  std::mutex reclaim_mutex_;
  std::mutex mutex_;
  std::map<Arena*, std::vector<std::shared_ptr<Storage>>> held_;
};

}  // namespace ferry::server
