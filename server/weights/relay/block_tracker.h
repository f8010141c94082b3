#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "server/weights/spec/source_plan.h"
#include "server/weights/store/relayed_copy.h"

namespace ferry::server {

// For a copy that is filled from shards: adds each missing block once all its tiles have arrived.
class BlockTracker {
 public:
  // Requires that all bytes outside the tiles are in place. Adds the blocks that have no tile.
  BlockTracker(RelayedCopy& copy, const std::vector<SourcePlan>& source_plans);

  // The parcels that reach into a missing block, or nullopt if the copy has no block yet.
  std::optional<std::vector<uint32_t>> NeededParcels(const SourcePlan& source_plan) const;

  // At most once for each parcel, on any thread.
  void OnDelivered(const SourcePlan& source_plan, const ReadRequest::Parcel& parcel);

 private:
  // Calls `visit(block)` for each tile and each block that it reaches into and that was missing.
  template <typename Visit>
  void ForEachBlock(const SourcePlan& source_plan, const ReadRequest::Parcel& parcel,
                    Visit visit) const;

  RelayedCopy& copy_;
  const bool is_resumed_;
  std::vector<bool> was_missing_;                // By block.
  std::vector<std::atomic<int>> tiles_to_come_;  // By block.
};

}  // namespace ferry::server
