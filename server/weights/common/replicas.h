// Whether the ranks that have the same elements of a tensor have the same bytes. Pure functions.
//
// Ranks with the same layout are *twins*, and compare one digest of all their pieces. One of each
// set of twins then compares each box that it shares with the others.
#pragma once

#include <map>
#include <vector>

#include "absl/functional/function_ref.h"
#include "proto/peer_weights.pb.h"
#include "server/weights/common/version_layout.h"

namespace ferry::server {

// The holder's side. A region's digest depends only on its elements in row-major order.
absl::StatusOr<std::vector<uint64_t>> TakeDigests(const v1::DigestRequest& request,
                                                  const ShardLayout& layout,
                                                  absl::Span<const std::byte> shard);

class ReplicaCheck {
 public:
  using Requests = std::map<int, v1::DigestRequest>;  // By rank, with no shard id.
  using Digests = std::map<int, std::vector<uint64_t>>;

  static absl::StatusOr<ReplicaCheck> Plan(const VersionLayout& version);

  // Mismatch names a tensor and two ranks. `ask` is not called if nothing is replicated.
  absl::Status Run(const VersionLayout& version,
                   absl::FunctionRef<absl::StatusOr<Digests>(const Requests&)> ask) const;

  int64_t footprint() const;

 private:
  // A region of a rank's request.
  struct Side {
    int rank = 0;
    int region = 0;
  };
  struct Overlap {
    int tensor = 0;
    Box box;
    Side first;
    Side second;
  };

  absl::Status AddOverlaps(const VersionLayout& version, const Layout& distinct);

  Requests requests_;
  std::vector<std::pair<int, int>> twins_;
  std::vector<Overlap> overlaps_;
};

}  // namespace ferry::server
