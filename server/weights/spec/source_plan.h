// From a transfer plan to the read requests that fill one copy. Pure functions.
#pragma once

#include <memory>
#include <vector>

#include "plan/read_request.h"
#include "plan/transfer.h"
#include "server/weights/spec/resolved_spec.h"
#include "server/weights/spec/tiler.h"

namespace ferry::server {

struct SourcePlan {
  // The source that stands for this node's other copies.
  static constexpr int kSiblings = -1;

  int node = 0;
  ReadRequest read_request;
  std::string serialized_request;
  std::vector<TileDestination> destinations;  // For each tile.
};

// What a resolved spec takes from the version's ranks, if this node has no other copy.
struct CopyPlan {
  // `node` is the reader's, numbered as in `version`. InvalidArgument if the ranks leave a gap.
  static absl::StatusOr<CopyPlan> Make(std::shared_ptr<const VersionLayout> version,
                                       ResolvedSpec resolved, int node);

  // Approximate memory use, in bytes.
  int64_t footprint() const;

  std::shared_ptr<const VersionLayout> version;
  int node = 0;
  ResolvedSpec resolved;  // With no list of tensors: they are the version's.
  std::vector<Transfer> transfers;
  std::vector<int> source_nodes;  // The nodes that `transfers` read, ascending.
};

// `siblings` are this node's other copies of the version. Bytes that they have are read from them,
// and not from another node. A node may have several source plans.
absl::StatusOr<std::vector<SourcePlan>> PlanSources(
    const CopyPlan& plan, const std::vector<const ResolvedSpec*>& siblings, int64_t parcel_bytes);

// How a client fills its own tensors from this node's shards, with no cached copy in between.
struct DirectRead {
  int64_t footprint() const { return std::ssize(serialized_plan); }

  std::vector<int> ranks;       // The rank of each of the plan's sources.
  std::string serialized_plan;  // A ReadPlan.
};

// The result has no ranks if some tile is on another node, or is to be quantized.
absl::StatusOr<DirectRead> PlanDirectRead(const CopyPlan& plan);

}  // namespace ferry::server
