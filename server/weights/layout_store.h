#pragma once

#include "server/weights/memo.h"
#include "server/weights/peers.h"
#include "server/weights/version_layout.h"

namespace ferry::server {

// Layouts by their hashes. They seldom change from one version to the next, so each is parsed,
// sent and merged only once. Any thread may use it.
class LayoutStore {
 public:
  explicit LayoutStore(const Peers& peers) : peers_(peers) {}

  absl::StatusOr<std::shared_ptr<const ShardLayout>> Add(std::string serialized);

  // Blocks, to ask the holders for those that are not here.
  absl::StatusOr<std::shared_ptr<const VersionLayout>> Of(const v1::Manifest& manifest,
                                                          const std::stop_token& stop);

  // The other side of that.
  absl::StatusOr<v1::WeightsResponse> Serve(uint64_t id);

 private:
  const Peers& peers_;
  Memo<ShardLayout> shards_{16};
  Memo<VersionLayout> versions_{8};
};

}  // namespace ferry::server
