#pragma once

#include <list>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "core/mutex.h"
#include "server/weights/common/held_shard.h"

namespace ferry::server {

// The shards from which other nodes last fetched. A holder keeps them after they retire, while
// memory is free, so that a reader that skips versions still gets a delta. Each base takes one
// shard slot in addition to its trainer's `keep` + 1. Any thread may use it.
class DeltaBases {
 public:
  // Bases per rank of a model. Beyond this, the least recently fetched is evicted.
  static constexpr int kMostOfARank = 8;

  // One daemon's fetches of one resolved spec.
  struct Reader {
    auto operator<=>(const Reader&) const = default;

    MemberId member_id = {};
    uint64_t spec_id = 0;
  };

  // Replaces the reader's earlier bases for this model with `shards`.
  void Keep(const Reader& reader, const ModelName& name,
            const std::vector<std::shared_ptr<HeldShard>>& shards);
  // Null if the shard is not a base.
  std::shared_ptr<HeldShard> Find(ShardId shard_id);

  void ForgetMember(MemberId member_id);
  void ForgetModel(const ModelName& name, std::optional<int64_t> label = std::nullopt);

  // Budget::Evictor.
  int64_t EvictableBytes();
  bool EvictOne();

 private:
  struct Base {
    bool IsEvictable() const;

    std::shared_ptr<void> slot;  // Declared first, so that it outlives `shard`.
    std::shared_ptr<HeldShard> shard;
    std::set<Reader> readers;
  };

  // Applies `change` to every base, and frees those left with no reader.
  void Update(absl::FunctionRef<void(Base&)> change);

  Mutex mutex_;
  std::list<Base> bases_ ABSL_GUARDED_BY(mutex_);  // The most recently fetched first.
};

}  // namespace ferry::server
