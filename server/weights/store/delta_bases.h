#pragma once

#include <list>
#include <memory>
#include <set>
#include <vector>

#include "core/mutex.h"
#include "server/weights/common/held_shard.h"

namespace ferry::server {

// The shards that other nodes have last made their cached copies from. A holder keeps them past
// their retirement while memory is free, so that a reader that skips versions still gets a delta.
// Each takes a slot beyond its trainer's `keep` + 1. Any thread may use it.
class DeltaBases {
 public:
  // For one rank of one model. Past this, the base that was fetched longest ago goes.
  static constexpr int kMostOfARank = 8;

  // One cached copy, from version to version.
  struct Reader {
    auto operator<=>(const Reader&) const = default;

    MemberId member_id = {};
    uint64_t spec_id = 0;
  };

  // These shards replace the reader's earlier ones of the model.
  void Keep(const Reader& reader, const ModelName& name,
            const std::vector<std::shared_ptr<HeldShard>>& shards);
  // Null if it is not here.
  std::shared_ptr<HeldShard> Find(ShardId shard_id);

  void ForgetMember(MemberId member_id);
  void ForgetModel(const ModelName& name);

  // For the Budget.
  int64_t EvictableBytes();
  bool EvictOne();

 private:
  struct Base {
    bool IsEvictable() const;

    std::shared_ptr<void> slot;  // First, so that the shard returns to its slots before this goes.
    std::shared_ptr<HeldShard> shard;
    std::set<Reader> readers;
  };

  // Visits all, and lets go of the bases that are left with no reader.
  void Update(absl::FunctionRef<void(Base&)> change);

  Mutex mutex_;
  std::list<Base> bases_ ABSL_GUARDED_BY(mutex_);  // The most recently fetched first.
};

}  // namespace ferry::server
