#pragma once

#include <list>
#include <memory>
#include <stop_token>
#include <vector>

#include "server/memory/pool.h"
#include "server/runtime/waiting.h"
#include "server/weights/common/source.h"
#include "server/weights/common/version_layout.h"

namespace ferry::server {

// One rank's part of a version, on the host.
struct HeldShard {
  absl::Span<const std::byte> bytes() const {
    return {storage->data, static_cast<size_t>(storage->size)};
  }

  std::shared_ptr<const ShardLayout> layout;  // Null for a cached copy that stands in for a shard.
  std::shared_ptr<Storage> storage;
  std::vector<uint64_t> checksums;
  Future<absl::Status> ready;  // The bytes and the checksums are in place.
  // Requested when it has been retired and a publish needs its room, so that readers let go.
  std::stop_source evicted;
};

// The shards that one fetch reads on this node.
class PinnedShards {
 public:
  // `on_evicted` may run on any thread, and must not destroy this.
  explicit PinnedShards(std::function<void()> on_evicted) : on_evicted_(std::move(on_evicted)) {}

  // `base` may be null.
  void Add(int rank, std::shared_ptr<HeldShard> shard, std::shared_ptr<HeldShard> base);

  // Blocks until they can be read. The result is valid for as long as this is.
  absl::StatusOr<Sources> AwaitSources(const std::stop_token& stop) const;

 private:
  struct Entry {
    int rank;
    std::shared_ptr<HeldShard> shard;
    std::shared_ptr<HeldShard> base;
  };

  const std::function<void()> on_evicted_;
  std::vector<Entry> entries_;
  std::list<std::stop_callback<std::function<void()>>> watches_;
};

// Unavailable, with Reason::kShardGone.
absl::Status ShardGoneError();

}  // namespace ferry::server
