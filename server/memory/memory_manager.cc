#include "server/memory/memory_manager.h"

#include "absl/strings/str_join.h"

namespace ferry::server {
namespace {

constexpr absl::Duration kUpkeepPeriod = absl::Milliseconds(500);

// Longer than a training step, whose tensors should find their pages ready each time.
constexpr std::chrono::seconds kKeepEmptyArenas(30);

}  // namespace

MemoryManager::MemoryManager(EventLoop& loop, ThreadPool& threads, std::unique_ptr<Device> host,
                             int64_t host_limit_bytes)
    : loop_(loop), threads_(threads) {
  AddDevice(std::move(host), host_limit_bytes);
  ScheduleUpkeep();
}

MemoryManager::~MemoryManager() {
  // A view stays valid even after the daemon has exited.
  for (const auto& [arena, storages] : held_) arena->LeaveToHolders();
}

void MemoryManager::AddDevice(std::unique_ptr<Device> device, int64_t limit_bytes) {
  const DeviceId id = device->id();
  const std::lock_guard lock(reclaim_mutex_);
  devices_[id] = {
      .device = std::move(device),
      .budget = std::make_unique<Budget>(limit_bytes, "the memory of " + id.ToString(),
                                         "free some tensors, or raise ferryd's --memory_limit",
                                         [this] { Reclaim(Pool::Clock::time_point::max()); })};
}

absl::StatusOr<std::shared_ptr<Pool>> MemoryManager::NewPool(DeviceId device,
                                                             Protection protection) {
  const auto found = devices_.find(device);
  if (found == devices_.end()) {
    const auto name = [](std::string* out, const auto& entry) { *out += entry.first.ToString(); };
    return absl::UnavailableError(absl::StrFormat("this daemon has no device %s; use one of: %s",
                                                  device.ToString(),
                                                  absl::StrJoin(devices_, ", ", name)));
  }
  Entry& entry = found->second;
  auto pool = std::make_shared<Pool>(*entry.device, *entry.budget, protection);
  const std::lock_guard lock(mutex_);
  entry.pools.push_back(pool);
  return pool;
}

void MemoryManager::HoldWhileMapped(std::vector<std::shared_ptr<Storage>> storages) {
  const std::lock_guard lock(mutex_);
  for (const std::shared_ptr<Storage>& storage : storages) {
    if (storage->arena != nullptr) held_[storage->arena].push_back(storage);
  }
}

std::vector<MemoryManager::Usage> MemoryManager::usage() {
  std::vector<Usage> usage;
  for (auto& [id, entry] : devices_) {
    usage.push_back({id, entry.budget->limit(), 0, entry.budget->reserved()});
    for (const auto& pool : LivePools(entry)) usage.back().used_bytes += pool->used_bytes();
  }
  return usage;
}

std::vector<std::shared_ptr<Pool>> MemoryManager::LivePools(Entry& entry) {
  std::vector<std::shared_ptr<Pool>> live;
  const std::lock_guard lock(mutex_);
  for (const std::weak_ptr<Pool>& weak : entry.pools) {
    if (std::shared_ptr<Pool> pool = weak.lock()) live.push_back(std::move(pool));
  }
  entry.pools.assign(live.begin(), live.end());
  return live;
}

void MemoryManager::Reclaim(Pool::Clock::time_point empty_before) {
  const std::lock_guard reclaiming(reclaim_mutex_);
  decltype(held_) unmapped;
  {
    const std::lock_guard lock(mutex_);
    for (auto next = held_.begin(); next != held_.end();) {
      const auto held = next++;
      if (!held->first->IsHeldElsewhere()) unmapped.insert(held_.extract(held));
    }
  }
  unmapped.clear();
  for (auto& [id, entry] : devices_) {
    for (const auto& pool : LivePools(entry)) pool->Trim(empty_before);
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
