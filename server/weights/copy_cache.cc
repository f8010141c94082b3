#include "server/weights/copy_cache.h"

#include <algorithm>

namespace ferry::server {
namespace {

// Under the cache's lock, nothing can start to use a copy that is unused.
bool IsUnused(const CopyCache::Pointer& copy) {
  return copy.use_count() == 1 && copy->storage.use_count() == 1;
}

}  // namespace

std::vector<CopyCache::Pointer> CopyCache::CopiesOf(const ModelName& name) {
  std::vector<Pointer> copies;
  const std::lock_guard lock(mutex_);
  for (const Pointer& copy : copies_) {
    if (copy->name == name) copies.push_back(copy);
  }
  return copies;
}

CopyCache::Pointer CopyCache::Find(const ModelName& name, uint64_t version_id, uint64_t target_id) {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find_if(copies_, [&](const Pointer& copy) {
    return copy->version_id() == version_id && copy->target().id == target_id && copy->name == name;
  });
  if (found == copies_.end()) return nullptr;
  copies_.splice(copies_.begin(), copies_, found);
  return *found;
}

absl::StatusOr<std::shared_ptr<void>> CopyCache::TakeTurn(const ModelName& name,
                                                          const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Gate> turns = models_[name].turns;
  lock.unlock();
  FERRY_ASSIGN_OR_RETURN(std::shared_ptr<void> turn, turns->Enter(stop));
  return std::make_shared<std::pair<std::shared_ptr<Gate>, std::shared_ptr<void>>>(turns,
                                                                                   std::move(turn));
}

absl::StatusOr<std::shared_ptr<Storage>> CopyCache::Allocate(const ModelName& name,
                                                             const Target& target) {
  std::unique_lock lock(mutex_);
  const auto is_of_target = [&](const Pointer& copy) {
    return copy->target().id == target.id && copy->name == name;
  };
  uint64_t newest = 0;
  for (const Pointer& copy : copies_) {
    if (is_of_target(copy)) newest = std::max(newest, copy->manifest.info().serial());
  }
  std::list<Pointer> replaced = Extract([&](const Pointer& copy) {
    return is_of_target(copy) && copy->manifest.info().serial() < newest && IsUnused(copy);
  });
  std::shared_ptr<Pool>& own = models_[name].pool;
  if (own == nullptr) {
    FERRY_ASSIGN_OR_RETURN(own, memory_.NewPool(DeviceId(), Protection::kReadOnly));
  }
  const std::shared_ptr<Pool> pool = own;
  lock.unlock();  // Allocating may evict.
  replaced.clear();
  return pool->Allocate(target.size_bytes);
}

void CopyCache::Add(Pointer copy) {
  const std::lock_guard lock(mutex_);
  copies_.push_front(std::move(copy));
}

void CopyCache::Hear(const v1::Verdict& verdict) {
  if (!verdict.dropped()) return;
  const ModelName name = ModelName::Of(verdict);
  std::unique_lock lock(mutex_);
  std::list<Pointer> dropped = Extract([&](const Pointer& copy) {
    return copy->name == name &&
           (verdict.dropped_model() ||
            std::ranges::count(verdict.retired_version_ids(), copy->version_id()) > 0);
  });
  const auto model =
      verdict.dropped_model() ? models_.extract(name) : decltype(models_)::node_type();
  lock.unlock();
  dropped.clear();
  if (model && model.mapped().pool != nullptr) model.mapped().pool->Close();
}

bool CopyCache::EvictOne() {
  Pointer destroyed_unlocked;
  const std::lock_guard lock(mutex_);
  const auto oldest = std::find_if(copies_.rbegin(), copies_.rend(), IsUnused);
  if (oldest == copies_.rend()) return false;
  destroyed_unlocked = std::move(*oldest);
  copies_.erase(std::prev(oldest.base()));
  return true;
}

void CopyCache::Describe(v1::NodeStatus::Weights& status) {
  const std::lock_guard lock(mutex_);
  status.set_copy_count(std::ssize(copies_));
  std::map<ModelName, v1::NodeStatus::Weights::Fetched> newest;
  for (const Pointer& copy : copies_) {
    status.set_copy_bytes(status.copy_bytes() + copy->storage->size);
    auto& fetched = copy->name.WriteTo(newest[copy->name]);
    if (copy->manifest.info().serial() < fetched.serial()) continue;
    fetched.set_serial(copy->manifest.info().serial());
    fetched.set_version(copy->manifest.info().version());
  }
  for (auto& [name, fetched] : newest) *status.add_fetched() = std::move(fetched);
}

std::list<CopyCache::Pointer> CopyCache::Extract(
    absl::FunctionRef<bool(const Pointer&)> is_unwanted) {
  std::list<Pointer> extracted;
  for (auto next = copies_.begin(); next != copies_.end();) {
    const auto copy = next++;
    if (is_unwanted(*copy)) extracted.splice(extracted.end(), copies_, copy);
  }
  return extracted;
}

}  // namespace ferry::server
