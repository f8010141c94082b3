#pragma once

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

  // What each cache of layouts or plans may keep of those that are not in use.
  int64_t memo_bytes() const { return memo_bytes_; }

  absl::StatusOr<std::shared_ptr<const ShardLayout>> Add(std::string serialized);

  // Blocks, to ask other daemons for those that are not here.
  absl::StatusOr<std::shared_ptr<const VersionLayout>> Of(const v1::Found& found,
                                                          const std::stop_token& stop);

  // The other side of that.
  absl::StatusOr<v1::WeightsResponse> Serve(uint64_t id);

 private:
  absl::StatusOr<std::shared_ptr<const ShardLayout>> Obtain(uint64_t id, const v1::Found& found,
                                                            const std::stop_token& stop);

  const Peers& peers_;
  const int64_t memo_bytes_;
  LruCache<ShardLayout> shards_;
  LruCache<VersionLayout> versions_;
};

}  // namespace ferry::server
