#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "core/mutex.h"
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

  // Finds a device other than the host, when it is first wanted. The device must outlive this.
  struct Opened {
    Device* device = nullptr;
    int64_t limit_bytes = 0;
  };
  using Opener = std::function<absl::StatusOr<Opened>(DeviceId)>;

  MemoryManager(EventLoop& loop, ThreadPool& threads, std::unique_ptr<Device> host,
                int64_t host_limit_bytes, Opener open = nullptr);
  ~MemoryManager();

  // Unavailable if there is no such device.
  absl::StatusOr<std::shared_ptr<Pool>> NewPool(DeviceId device, Protection protection,
                                                int64_t trailer_bytes = 0);

  Device& host() { return *host_; }
  Budget& host_budget() { return *host_budget_; }
  // For memory other than tensors that callers can make large: messages, and shards' metadata.
  Budget& overhead_budget() { return overhead_budget_; }

  // Keeps storage that an ended client may still be viewing, until that client has unmapped it.
  void HoldWhileMapped(HolderId holder, std::vector<std::shared_ptr<Storage>> storages);

  std::vector<Usage> usage();

 private:
  struct Entry {
    Device* device = nullptr;
    std::unique_ptr<Budget> budget;
    std::vector<std::weak_ptr<Pool>> pools;  // Guarded by `mutex_`.
  };

  Entry& AddDevice(Opened opened);
  std::vector<Entry*> Entries();
  std::vector<std::shared_ptr<Pool>> LivePools(Entry& entry);
  void Reclaim(Pool::Clock::time_point empty_before);
  void ScheduleUpkeep();

  EventLoop& loop_;
  ThreadPool& threads_;
  const std::unique_ptr<Device> host_;
  const Opener open_;
  Budget* host_budget_ = nullptr;
  Budget overhead_budget_;

  // Held while memory is being given back, so that an allocation in need waits for it.
  Mutex reclaim_mutex_;
  Mutex mutex_;
  std::map<DeviceId, Entry> devices_ ABSL_GUARDED_BY(mutex_);  // None is ever removed.
  std::map<std::pair<Arena*, HolderId>, std::vector<std::shared_ptr<Storage>>> held_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::server
