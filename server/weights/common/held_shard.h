#pragma once

#include <list>
#include <memory>
#include <stop_token>
#include <vector>

#include "core/mutex.h"
#include "server/memory/pool.h"
#include "server/runtime/ids.h"
#include "server/runtime/waiting.h"
#include "server/weights/common/model_name.h"
#include "server/weights/common/source.h"
#include "server/weights/common/version_layout.h"

namespace ferry::server {

class ShardSlots;

// One rank's part of a version, on the host.
struct HeldShard {
  absl::Span<const std::byte> bytes() const {
    return {storage->data, static_cast<size_t>(storage->size)};
  }
  // If so, only the daemon can write to the bytes, or the publisher through OpenForWriting().
  bool is_sealed() const { return storage->protection != Protection::kWritable; }
  bool has_readers() const { return reader_count.use_count() > 1; }

  std::shared_ptr<const ShardLayout> layout;  // Null for a cached copy that stands in for a shard.
  std::shared_ptr<Storage> storage;
  std::vector<uint64_t> checksums;
  Future<absl::Status> ready;  // The bytes and the checksums are in place.
  // Tells readers to release the shard: it was dropped, or is retired and a publish needs the room.
  std::stop_source evicted;
  // A file-backed copy from which fetches can continue. Set, if at all, before `evicted`.
  std::shared_ptr<HeldShard> spilled;
  bool is_dropped = false;                                        // Set before it is retired.
  std::shared_ptr<void> reader_count = std::make_shared<char>();  // Each fetch shares it.

  // The fields below are set only for a shard published here, and not for one loaded from a file.
  ShardId id = {};
  ModelName name;
  int64_t label = 0;
  int rank = 0;
  std::weak_ptr<ShardSlots> slots;
};

// The shards that one fetch reads on this node. After the last Add(), any thread may use it.
class PinnedShards {
 public:
  // `on_lost` says that a shard was evicted and not spilled. It may run on any thread, and must not
  // destroy this.
  explicit PinnedShards(std::function<void()> on_lost) : on_lost_(std::move(on_lost)) {}

  // `base` may be null. It is kept only until it is evicted.
  void Add(int rank, std::shared_ptr<HeldShard> shard, std::shared_ptr<HeldShard> base);

  absl::Status AwaitReady(const std::stop_token& stop) const;
  bool AreReady() const;  // Does not block.

  // Requires AwaitReady(). Hold the result only briefly: a publish may be waiting for its memory.
  Sources Current() const;
  std::map<int, std::shared_ptr<HeldShard>> ByRank() const;

 private:
  struct Entry {
    int rank;
    std::shared_ptr<HeldShard> shard;
    std::shared_ptr<HeldShard> base;
    std::shared_ptr<void> reader_count;
  };

  std::list<Entry> Entries() const;
  void OnEvicted(Entry& entry);

  const std::function<void()> on_lost_;
  mutable Mutex mutex_;
  std::list<Entry> entries_ ABSL_GUARDED_BY(mutex_);
  std::list<std::stop_callback<std::function<void()>>> watches_;
};

// Unavailable, with Reason::kShardGone.
absl::Status ShardGoneError();

}  // namespace ferry::server
