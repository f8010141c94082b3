#pragma once

#include <list>
#include <map>
#include <memory>
#include <vector>

#include "core/mutex.h"
#include "proto/node.pb.h"
#include "server/memory/memory_manager.h"
#include "server/weights/common/held_shard.h"
#include "server/weights/common/versions.h"
#include "server/weights/spec/resolved_spec.h"
#include "server/weights/store/relayed_copy.h"

namespace ferry::server {

// A resolved spec without its tensor list, which may be long and is the same as the version's.
struct SlimSpec : ResolvedSpec {
  // Approximate memory use, in bytes.
  int64_t footprint() const {
    return 8 * std::ssize(contents) + std::ssize(layout.ranks[0].pieces) * int64_t{sizeof(Piece)};
  }
};

// A resolved spec's bytes of one version: whole, verified, and never written again.
struct CachedCopy {
  VersionId version_id() const { return IdOf(*manifest); }
  // The id under which another daemon pins this copy as a shard.
  ShardId id() const { return IdFor(version_id(), *resolved); }
  static ShardId IdFor(VersionId version_id, const ResolvedSpec& resolved) {
    return ShardId{Raw(version_id) ^ resolved.id};
  }

  ModelName name;
  ManifestPointer manifest;
  std::shared_ptr<const VersionLayout> layout;
  std::shared_ptr<const SlimSpec> resolved;
  std::shared_ptr<Storage> storage;      // Any other reference is a client's lease.
  std::shared_ptr<RelayedCopy> relayed;  // Null if this node does not pass the copy on.
};

// The copies fetched to this node. They outlive their readers: the cache keeps two per resolved
// spec, and any that are leased. Unused copies are evicted when memory is short, or when their
// metadata or file descriptors exceed a limit. Any thread may use it.
class CopyCache {
 public:
  using Pointer = std::shared_ptr<const CachedCopy>;

  CopyCache(MemoryManager& memory, int64_t most_record_bytes)
      : memory_(memory), most_record_bytes_(most_record_bytes) {}

  // The most recently used first.
  std::vector<Pointer> CopiesOf(const ModelName& name);
  // One for each version.
  std::vector<ManifestPointer> ManifestsOf(const ModelName& name);

  Pointer Find(const ModelName& name, VersionId version_id, uint64_t spec_id);

  // Let other daemons read cached copies after a version's holders have died. Offer() lists the
  // pieces that are still in their published dtype. AsShard() is null if the copy was evicted.
  v1::WeightsResponse Offer(VersionId version_id);
  std::shared_ptr<HeldShard> AsShard(ShardId copy_id);

  // Storage for a new copy. First evicts the spec's unused copies, except the newest.
  absl::StatusOr<std::shared_ptr<Storage>> Allocate(const ModelName& name,
                                                    const ResolvedSpec& resolved);

  Pointer Add(CachedCopy copy);
  void Drop(const v1::Drop& drop);

  // Budget::Evictor. These count only arenas in which every copy is unused.
  int64_t EvictableBytes();
  bool EvictOne();

  void Describe(v1::NodeStatus::Weights& status);

 private:
  std::list<Pointer> Extract(absl::FunctionRef<bool(const Pointer&)> is_unwanted)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::map<uint64_t, int64_t> IdleArenas() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::list<Pointer> ExtractExcess() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  MemoryManager& memory_;
  const int64_t most_record_bytes_;

  Mutex mutex_;
  std::map<ModelName, std::shared_ptr<Pool>> pools_ ABSL_GUARDED_BY(mutex_);
  std::list<Pointer> copies_ ABSL_GUARDED_BY(mutex_);  // The most recently used first.
};

}  // namespace ferry::server
