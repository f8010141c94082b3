#pragma once

#include <map>

#include "core/mutex.h"
#include "server/weights/common/peers.h"

namespace ferry::server {

// Passes each commit's manifest from holder to holder, down the tree of server/cluster/fan_out.h.
// The coordinator's update to a holder far down has only a brief manifest, and the two meet here in
// either order. Any thread may use it.
class ManifestRelay {
 public:
  ManifestRelay(const Peers& peers, EventLoop& loop) : peers_(peers), loop_(loop) {}

  // A whole manifest has come from the coordinator or from another holder. Does not block.
  void PassOn(const v1::Manifest& manifest);

  // Blocks until the whole manifest has come. Null if it takes a quarter of the peer timeout.
  ManifestPointer Await(const v1::Manifest& brief);

 private:
  // Shards that are offered again keep their version's id, under a new serial.
  using Key = std::pair<VersionId, uint64_t>;
  struct Slot {
    Future<absl::StatusOr<ManifestPointer>> manifest;
    bool has_come = false;
  };

  Slot& SlotOf(const v1::Manifest& manifest) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Peers& peers_;
  EventLoop& loop_;

  Mutex mutex_;
  std::map<Key, Slot> slots_ ABSL_GUARDED_BY(mutex_);  // Each for one peer timeout.
};

}  // namespace ferry::server
