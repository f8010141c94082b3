#include "server/weights/store/delta_bases.h"

#include <algorithm>

#include "server/weights/store/shard_slots.h"

namespace ferry::server {
namespace {

constexpr size_t kMostReadersOfABase = size_t{1} << 16;

}  // namespace

// Whether eviction frees memory: the base's extra slot, or a retired shard that nothing else holds.
bool DeltaBases::Base::IsEvictable() const {
  return shard.use_count() == 1 || (!shard->has_readers() && !shard->slots.expired());
}

void DeltaBases::Update(absl::FunctionRef<void(Base&)> change) {
  std::list<Base> destroyed_unlocked;
  const MutexLock lock(mutex_);
  for (auto next = bases_.begin(); next != bases_.end();) {
    const auto base = next++;
    change(*base);
    if (base->readers.empty()) destroyed_unlocked.splice(destroyed_unlocked.end(), bases_, base);
  }
}

void DeltaBases::Keep(const Reader& reader, const ModelName& name,
                      const std::vector<std::shared_ptr<HeldShard>>& shards) {
  // The earlier bases go first, since their slots may be all the room that there is.
  Update([&](Base& base) {
    if (base.shard->name == name && std::ranges::count(shards, base.shard) == 0) {
      base.readers.erase(reader);
    }
  });
  for (const std::shared_ptr<HeldShard>& shard : shards) {
    const std::shared_ptr<ShardSlots> slots = shard->slots.lock();
    std::shared_ptr<void> slot;
    if (slots != nullptr && Find(shard->id) == nullptr) {
      slot = slots->AddSlot();
      if (slot == nullptr) continue;
    }
    {
      const MutexLock lock(mutex_);
      auto base = std::ranges::find(bases_, shard, &Base::shard);
      if (base == bases_.end()) base = bases_.insert(base, {std::move(slot), shard});
      if (base->readers.size() < kMostReadersOfABase) base->readers.insert(reader);
      bases_.splice(bases_.begin(), bases_, base);
    }
    int count = 0;
    Update([&](Base& base) {
      const bool is_of_rank = base.shard->name == name && base.shard->rank == shard->rank;
      if (is_of_rank && ++count > kMostOfARank) base.readers.clear();
    });
  }
}

std::shared_ptr<HeldShard> DeltaBases::Find(ShardId shard_id) {
  const MutexLock lock(mutex_);
  const auto base =
      std::ranges::find(bases_, shard_id, [](const Base& any) { return any.shard->id; });
  return base == bases_.end() ? nullptr : base->shard;
}

void DeltaBases::ForgetMember(MemberId member_id) {
  Update([&](Base& base) {
    std::erase_if(base.readers, [&](const Reader& any) { return any.member_id == member_id; });
  });
}

void DeltaBases::ForgetModel(const ModelName& name, std::optional<int64_t> label) {
  Update([&](Base& base) {
    if (base.shard->name == name && (!label || label == base.shard->label)) base.readers.clear();
  });
}

int64_t DeltaBases::EvictableBytes() {
  int64_t bytes = 0;
  Update([&](const Base& base) { bytes += base.IsEvictable() ? base.shard->storage->size : 0; });
  return bytes;
}

bool DeltaBases::EvictOne() {
  std::list<Base> destroyed_unlocked;
  const MutexLock lock(mutex_);
  const auto oldest = std::find_if(bases_.rbegin(), bases_.rend(), std::mem_fn(&Base::IsEvictable));
  if (oldest == bases_.rend()) return false;
  destroyed_unlocked.splice(destroyed_unlocked.end(), bases_, std::prev(oldest.base()));
  return true;
}

}  // namespace ferry::server
