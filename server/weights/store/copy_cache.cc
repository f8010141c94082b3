#include "server/weights/store/copy_cache.h"

#include <algorithm>
#include <set>

#include "plan/transfer_wire.h"
#include "server/runtime/deferred.h"
#include "server/runtime/descriptor_limit.h"
#include "server/weights/common/drop_log.h"

namespace ferry::server {
namespace {

// Bounded, since each fetch scans all copies for bytes that it can reuse.
constexpr size_t kMostCopies = 1024;
// The most recent copies are never excess, so that a small prefetched copy survives until read.
constexpr int kSparedCopies = 16;

// Under the cache's lock, nothing can start to use a copy that is unused.
bool IsUnused(const CopyCache::Pointer& copy) {
  return copy.use_count() == 1 && copy->storage.use_count() == 1;
}

// The metadata bytes and arenas that copies use. A shared layout, spec or arena counts once.
class Overhead {
 public:
  void Count(const CachedCopy& copy, int sign) {
    Count(copy.manifest.get(),
          kKiB + std::ssize(copy.manifest->info().metadata()) +
              int64_t{128} * copy.manifest->shards_size(),
          sign);
    Count(copy.layout.get(), copy.layout->footprint(), sign);
    Count(copy.resolved.get(), copy.resolved->footprint(), sign);
    if (copy.storage->arena != nullptr) arena_count += Count(copy.storage->arena, 0, sign);
  }

  int64_t record_bytes = 0;
  int arena_count = 0;

 private:
  // Returns `sign` when adding the first user of `shared` or removing its last, and otherwise 0.
  int Count(const void* shared, int64_t bytes, int sign) {
    if ((users_[shared] += sign) != (sign > 0 ? 1 : 0)) return 0;
    record_bytes += sign * bytes;
    return sign;
  }

  absl::flat_hash_map<const void*, int> users_;
};

}  // namespace

std::vector<CopyCache::Pointer> CopyCache::CopiesOf(const ModelName& name) {
  std::vector<Pointer> copies;
  const MutexLock lock(mutex_);
  for (const Pointer& copy : copies_) {
    if (copy->name == name) copies.push_back(copy);
  }
  return copies;
}

std::vector<ManifestPointer> CopyCache::ManifestsOf(const ModelName& name) {
  std::vector<ManifestPointer> manifests;
  std::set<VersionId> seen;
  const MutexLock lock(mutex_);
  for (const Pointer& copy : copies_) {
    if (copy->name == name && seen.insert(copy->version_id()).second) {
      manifests.push_back(copy->manifest);
    }
  }
  return manifests;
}

CopyCache::Pointer CopyCache::Find(const ModelName& name, VersionId version_id, uint64_t spec_id) {
  const MutexLock lock(mutex_);
  const auto found = std::ranges::find_if(copies_, [&](const Pointer& copy) {
    return copy->version_id() == version_id && copy->resolved->id == spec_id && copy->name == name;
  });
  if (found == copies_.end()) return nullptr;
  copies_.splice(copies_.begin(), copies_, found);
  return *found;
}

v1::WeightsResponse CopyCache::Offer(VersionId version_id) {
  v1::WeightsResponse response;
  const MutexLock lock(mutex_);
  for (const Pointer& copy : copies_) {
    if (copy->version_id() != version_id) continue;
    const std::vector<ResolvedSpec::Buffer>& buffers = copy->resolved->buffers;
    RankLayout rank = copy->resolved->layout.ranks[0];
    std::erase_if(rank.pieces, [&](const Piece& piece) {
      return buffers[piece.buffer].dtype != rank.buffers[piece.buffer].dtype;
    });
    if (rank.pieces.empty()) continue;
    v1::CopyOffer& offer = *response.add_copies();
    offer.set_id(Raw(copy->id()));
    *offer.mutable_layout()->mutable_layout() = ToProto(Layout{.ranks = {std::move(rank)}});
    for (const ResolvedSpec::Buffer& buffer : buffers) {
      offer.mutable_layout()->add_offsets_bytes(buffer.offset);
    }
  }
  return response;
}

std::shared_ptr<HeldShard> CopyCache::AsShard(ShardId copy_id) {
  const MutexLock lock(mutex_);
  const auto found = std::ranges::find(copies_, copy_id, &CachedCopy::id);
  if (found == copies_.end()) return nullptr;
  const auto shard = std::make_shared<HeldShard>(HeldShard{.storage = (*found)->storage});
  if ((*found)->relayed != nullptr) shard->checksums = (*found)->relayed->checksums();
  shard->ready.Set(absl::OkStatus());
  return shard;
}

absl::StatusOr<std::shared_ptr<Storage>> CopyCache::Allocate(const ModelName& name,
                                                             const ResolvedSpec& resolved) {
  MutexLock lock(mutex_);
  const auto is_of_spec = [&](const Pointer& copy) {
    return copy->resolved->id == resolved.id && copy->name == name;
  };
  uint64_t newest = 0;
  for (const Pointer& copy : copies_) {
    if (is_of_spec(copy)) newest = std::max(newest, copy->manifest->info().serial());
  }
  std::list<Pointer> replaced = Extract([&](const Pointer& copy) {
    return is_of_spec(copy) && copy->manifest->info().serial() < newest && IsUnused(copy);
  });
  std::shared_ptr<Pool>& own = pools_[name];
  if (own == nullptr) {
    FERRY_ASSIGN_OR_RETURN(own, memory_.NewPool(DeviceId(), Protection::kReadOnly));
  }
  const std::shared_ptr<Pool> pool = own;
  lock.unlock();  // Allocating may evict.
  replaced.clear();
  return pool->Allocate(resolved.size_bytes);
}

CopyCache::Pointer CopyCache::Add(CachedCopy copy) {
  Deferred after;
  const MutexLock lock(mutex_);
  const auto sibling = std::ranges::find(copies_, copy.version_id(), &CachedCopy::version_id);
  if (sibling != copies_.end() &&
      (*sibling)->manifest->info().serial() == copy.manifest->info().serial()) {
    copy.manifest = (*sibling)->manifest;
  }
  Pointer added = copies_.emplace_front(std::make_shared<const CachedCopy>(std::move(copy)));

  std::list<Pointer> excess = ExtractExcess();
  std::set<std::shared_ptr<Pool>> shrunk;
  for (const Pointer& evicted : excess) {
    if (pools_.contains(evicted->name)) shrunk.insert(pools_.at(evicted->name));
  }
  after.Add([excess = std::move(excess), shrunk = std::move(shrunk)]() mutable {
    excess.clear();
    for (const std::shared_ptr<Pool>& pool : shrunk) pool->Trim();
  });
  for (auto next = pools_.begin(); next != pools_.end();) {
    const auto pool = next++;
    if (pool->second.use_count() <= 1) {  // Each of its copies would hold it too.
      after.Add([unused = pools_.extract(pool)] {});
    }
  }
  return added;
}

// The smallest go first: they cost the least to fetch again, and their records are the same size.
std::list<CopyCache::Pointer> CopyCache::ExtractExcess() {
  Overhead overhead;
  std::multimap<int64_t, std::list<Pointer>::iterator> by_size;
  int index = 0;
  for (auto copy = copies_.begin(); copy != copies_.end(); ++copy) {
    if (!IsUnused(*copy)) continue;
    overhead.Count(**copy, 1);
    if (++index <= kSparedCopies) continue;
    by_size.emplace_hint(by_size.lower_bound((*copy)->storage->size), (*copy)->storage->size, copy);
  }
  std::list<Pointer> excess;
  const int most_arenas = MostIdleArenas();
  for (const auto& [size, copy] : by_size) {
    if (copies_.size() <= kMostCopies && overhead.record_bytes <= most_record_bytes_ &&
        overhead.arena_count <= most_arenas) {
      break;
    }
    overhead.Count(**copy, -1);
    excess.splice(excess.end(), copies_, copy);
  }
  return excess;
}

void CopyCache::Drop(const v1::Drop& drop) {
  MutexLock lock(mutex_);
  std::list<Pointer> dropped = Extract([&](const Pointer& copy) {
    const v1::VersionInfo& info = copy->manifest->info();
    return Covers(drop, copy->name, info.version(), info.serial()) ||
           std::ranges::count(drop.version_ids(), info.id()) > 0;
  });
  const auto pool =
      drop.has_version() ? decltype(pools_)::node_type() : pools_.extract(ModelName::Of(drop));
  lock.unlock();
  dropped.clear();
  if (pool && pool.mapped() != nullptr) pool.mapped()->Close();
}

// The size of each arena whose copies are all unused, by arena id.
std::map<uint64_t, int64_t> CopyCache::IdleArenas() const {
  std::map<uint64_t, int64_t> idle;
  for (const Pointer& copy : copies_) idle[copy->storage->arena_id] = copy->storage->arena_size;
  for (const Pointer& copy : copies_) {
    if (!IsUnused(copy)) idle.erase(copy->storage->arena_id);
  }
  return idle;
}

int64_t CopyCache::EvictableBytes() {
  const MutexLock lock(mutex_);
  int64_t bytes = 0;
  for (const auto& [id, size] : IdleArenas()) bytes += size;
  return bytes;
}

bool CopyCache::EvictOne() {
  std::list<Pointer> destroyed_unlocked;
  const MutexLock lock(mutex_);
  const std::map<uint64_t, int64_t> idle = IdleArenas();
  const auto oldest = std::find_if(copies_.rbegin(), copies_.rend(), [&](const Pointer& copy) {
    return idle.contains(copy->storage->arena_id);
  });
  if (oldest == copies_.rend()) return false;
  const uint64_t arena_id = (*oldest)->storage->arena_id;
  destroyed_unlocked =
      Extract([&](const Pointer& copy) { return copy->storage->arena_id == arena_id; });
  return true;
}

void CopyCache::Describe(v1::NodeStatus::Weights& status) {
  const MutexLock lock(mutex_);
  status.set_copy_count(std::ssize(copies_));
  for (const Pointer& copy : copies_) {
    status.set_copy_bytes(status.copy_bytes() + copy->storage->size);
  }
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
