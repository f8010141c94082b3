#pragma once

#include <stop_token>

#include "server/weights/catalog/model_versions.h"
#include "server/weights/common/layout_store.h"
#include "server/weights/common/replicas.h"

namespace ferry::server {

// Checks a version before it commits: its ranks agree on each tensor, leave no gap, have some
// bytes, and have the same bytes wherever they overlap. Any thread may use it.
class VersionChecker {
 public:
  VersionChecker(const Peers& peers, LayoutStore& layouts)
      : peers_(peers), layouts_(layouts), checks_(8, layouts.memo_bytes()) {}

  // Blocks while it asks the holders for checksums. `completed` is when the last rank offered.
  absl::StatusOr<ModelVersions::Contents> Check(const v1::Manifest& manifest, Instant completed,
                                                const std::stop_token& stop);

 private:
  absl::StatusOr<ReplicaCheck::Digests> Ask(const v1::Manifest& manifest,
                                            const ReplicaCheck::Requests& requests,
                                            const std::stop_token& stop) const;

  const Peers& peers_;
  LayoutStore& layouts_;
  LruCache<ReplicaCheck> checks_;
};

}  // namespace ferry::server
