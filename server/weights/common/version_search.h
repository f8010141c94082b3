#pragma once

#include <optional>
#include <vector>

#include "server/weights/common/instant.h"
#include "server/weights/common/versions.h"

namespace ferry::server {

// One reader's search for a version to fetch. It yields the newest available version, and after
// each failure the next. While the coordinator is down it uses this node's own versions, unless the
// reader wants a tag or waits for a label: only a coordinator knows what those mean now.
//
// A state machine with no thread, clock, lock or socket, for one caller at a time.
class VersionSearch {
 public:
  // InvalidArgument if `newer_than` is no serial, or there is both a label and a tag.
  static absl::Status Check(const v1::VersionSelector& selector);

  // With nothing on this node to serve, it waits for the coordinator for the peer timeout, and for
  // the time of an `election` more.
  VersionSearch(ModelName name, v1::VersionSelector selector, Period peer_timeout, Instant now,
                Period election = {});

  // The model's versions on this node, with none that has been dropped.
  struct Local {
    std::vector<ManifestPointer> cached;
    std::vector<ManifestPointer> held;
    v1::Member self;
    uint64_t last_serial = 0;
    bool has_unconfirmed = false;  // On the disk, and not in `held`.
  };
  v1::CatalogRequest NextRequest(const Local& local, Instant now) const;

  // A version to try, or nullopt if the caller should ask again (after a pause, if the coordinator
  // did not answer). An error ends the search.
  absl::StatusOr<std::optional<v1::Found>> OnAnswer(absl::StatusOr<v1::WeightsResponse> answer,
                                                    const Local& local, Instant now);

  // The last version could not be fetched. An error ends the search.
  absl::Status OnFailed(const v1::Found& found, const absl::Status& error, Instant now);

 private:
  std::optional<v1::Found> FindHere(const Local& local) const;

  const ModelName name_;
  const v1::VersionSelector selector_;
  const Period peer_timeout_;
  const Instant gives_up_at_;
  Instant deadline_;
  std::vector<uint64_t> failed_attempt_ids_;
  absl::Status first_failure_;
  uint64_t failed_serial_ = 0;  // Of the version that gave `first_failure_`.
};

}  // namespace ferry::server
