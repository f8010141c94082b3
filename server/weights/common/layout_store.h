#pragma once

#include <set>

#include "server/runtime/lru_cache.h"
#include "server/weights/common/peers.h"
#include "server/weights/common/version_layout.h"

namespace ferry::server {

// Layouts by their hashes. They seldom change from one version to the next, so each is parsed,
// sent and merged only once. Any thread may use it.
class LayoutStore {
 public:
  LayoutStore(const Peers& peers, int64_t memo_bytes)
      : peers_(peers), memo_bytes_(memo_bytes), shards_(16, memo_bytes), versions_(8, memo_bytes) {}

  // The limit on unused entries in each LRU cache of layouts or plans.
  int64_t memo_bytes() const { return memo_bytes_; }

  absl::StatusOr<std::shared_ptr<const ShardLayout>> Add(std::string serialized);

  // The version's merged layout. Blocks while it asks other daemons for unknown shard layouts.
  absl::StatusOr<std::shared_ptr<const VersionLayout>> Of(const v1::Found& found,
                                                          const std::stop_token& stop);

  // Answers another daemon's request for a shard layout.
  absl::StatusOr<v1::WeightsResponse> Serve(uint64_t id);

 private:
  absl::StatusOr<std::shared_ptr<const ShardLayout>> Obtain(uint64_t id,
                                                            const std::set<int>& holders,
                                                            const v1::Found& found,
                                                            const std::stop_token& stop);

  const Peers& peers_;
  const int64_t memo_bytes_;
  LruCache<ShardLayout> shards_;
  LruCache<VersionLayout> versions_;
};

}  // namespace ferry::server
