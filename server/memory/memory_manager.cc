#include "server/memory/memory_manager.h"

#include "absl/strings/str_cat.h"
#include "core/limits.h"

namespace ferry::server {
namespace {

constexpr absl::Duration kUpkeepPeriod = absl::Milliseconds(500);

// Longer than a training step, whose tensors should find their pages ready each time.
constexpr std::chrono::seconds kKeepEmptyArenas(30);

}  // namespace

MemoryManager::MemoryManager(EventLoop& loop, ThreadPool& threads, std::unique_ptr<Device> host,
                             int64_t host_limit_bytes, Opener open)
    : loop_(loop),
      threads_(threads),
      host_(std::move(host)),
      open_(std::move(open)),
      overhead_budget_(std::max(512 * kMiB, host_limit_bytes / 4),
                       "the daemon's memory for messages and layouts",
                       "send less at once, drop some models, or raise ferryd's --memory_limit") {
  host_budget_ = AddDevice({host_.get(), host_limit_bytes}).budget.get();
  ScheduleUpkeep();
}

MemoryManager::~MemoryManager() {
  // A view stays valid even after the daemon has exited.
  for (const auto& [key, storages] : held_) key.first->LeaveToHolders();
}

// Adding a device again changes nothing.
MemoryManager::Entry& MemoryManager::AddDevice(Opened opened) {
  const DeviceId id = opened.device->id();
  const MutexLock lock(mutex_);
  Entry& entry = devices_[id];
  if (entry.device != nullptr) return entry;
  entry.device = opened.device;
  entry.budget =
      std::make_unique<Budget>(opened.limit_bytes, "the memory of " + id.ToString(),
                               absl::StrCat("free some tensors, or raise ferryd's ",
                                            id.is_gpu() ? "--gpu_memory_limit" : "--memory_limit"),
                               [this] { Reclaim(Pool::Clock::time_point::max()); });
  return entry;
}

std::vector<MemoryManager::Entry*> MemoryManager::Entries() {
  std::vector<Entry*> entries;
  const MutexLock lock(mutex_);
  for (auto& [id, entry] : devices_) entries.push_back(&entry);
  return entries;
}

absl::StatusOr<std::shared_ptr<Pool>> MemoryManager::NewPool(DeviceId device, Protection protection,
                                                             int64_t trailer_bytes) {
  Opened opened = {host_.get()};
  if (device != host_->id()) {
    FERRY_ASSIGN_OR_RETURN(opened, open_(device));
  }
  Entry& entry = AddDevice(opened);
  auto pool = std::make_shared<Pool>(*entry.device, *entry.budget, protection, trailer_bytes);
  const MutexLock lock(mutex_);
  entry.pools.push_back(pool);
  return pool;
}

void MemoryManager::HoldWhileMapped(HolderId holder,
                                    std::vector<std::shared_ptr<Storage>> storages) {
  const MutexLock lock(mutex_);
  for (const std::shared_ptr<Storage>& storage : storages) {
    if (storage->arena != nullptr && storage->arena->IsHeldBy(holder)) {
      held_[{storage->arena, holder}].push_back(storage);
    }
  }
}

std::vector<MemoryManager::Usage> MemoryManager::usage() {
  std::vector<Usage> usage;
  for (Entry* entry : Entries()) {
    usage.push_back({entry->device->id(), entry->budget->limit(), 0, entry->budget->reserved()});
    for (const auto& pool : LivePools(*entry)) usage.back().used_bytes += pool->used_bytes();
  }
  return usage;
}

std::vector<std::shared_ptr<Pool>> MemoryManager::LivePools(Entry& entry) {
  std::vector<std::shared_ptr<Pool>> live;
  const MutexLock lock(mutex_);
  for (const std::weak_ptr<Pool>& weak : entry.pools) {
    if (std::shared_ptr<Pool> pool = weak.lock()) live.push_back(std::move(pool));
  }
  entry.pools.assign(live.begin(), live.end());
  return live;
}

void MemoryManager::Reclaim(Pool::Clock::time_point empty_before) {
  const MutexLock reclaiming(reclaim_mutex_);
  decltype(held_) unmapped;
  {
    const MutexLock lock(mutex_);
    for (auto next = held_.begin(); next != held_.end();) {
      const auto held = next++;
      const auto [arena, holder] = held->first;
      if (!arena->IsHeldBy(holder)) unmapped.insert(held_.extract(held));
    }
  }
  unmapped.clear();
  for (Entry* entry : Entries()) {
    for (const auto& pool : LivePools(*entry)) pool->Trim(empty_before);
  }
}

void MemoryManager::ScheduleUpkeep() {
  // Not on the loop itself: giving back gigabytes would hold up deadlines.
  loop_.After(kUpkeepPeriod, [this] {
    threads_.Run([this] {
      Reclaim(Pool::Clock::now() - kKeepEmptyArenas);
      ScheduleUpkeep();
    });
  });
}

}  // namespace ferry::server
