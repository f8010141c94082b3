#include "server/weights/relay/block_tracker.h"

namespace ferry::server {

template <typename Visit>
void BlockTracker::ForEachBlock(const SourcePlan& source_plan, const ReadRequest::Parcel& parcel,
                                Visit visit) const {
  for (size_t i = parcel.first_tile; i < parcel.end_tile; ++i) {
    const TileDestination& destination = source_plan.destinations[i];
    const int64_t end =
        destination.to.End(source_plan.read_request.tiles[i].shape, SizeOf(destination.dtype));
    for (int block = copy_.BlockAt(destination.to.offset); block <= copy_.BlockAt(end - 1);
         ++block) {
      if (was_missing_[block]) visit(block);
    }
  }
}

BlockTracker::BlockTracker(RelayedCopy& copy, const std::vector<SourcePlan>& source_plans)
    : copy_(copy),
      is_resumed_(copy.missing_bytes() < copy.identity().size),
      tiles_to_come_(copy.block_count()) {
  for (int block = 0; block < copy.block_count(); ++block) was_missing_.push_back(!copy.Has(block));
  for (const SourcePlan& source_plan : source_plans) {
    for (const ReadRequest::Parcel& parcel : source_plan.read_request.parcels) {
      ForEachBlock(source_plan, parcel, [&](int block) { ++tiles_to_come_[block]; });
    }
  }
  for (int block = 0; block < copy.block_count(); ++block) {
    if (was_missing_[block] && tiles_to_come_[block] == 0) copy.Add(block);
  }
}

std::optional<std::vector<uint32_t>> BlockTracker::NeededParcels(
    const SourcePlan& source_plan) const {
  if (!is_resumed_) return std::nullopt;
  std::vector<uint32_t> needed;
  for (uint32_t index = 0; index < source_plan.read_request.parcels.size(); ++index) {
    bool is_needed = false;
    ForEachBlock(source_plan, source_plan.read_request.parcels[index],
                 [&](int) { is_needed = true; });
    if (is_needed) needed.push_back(index);
  }
  return needed;
}

void BlockTracker::OnDelivered(const SourcePlan& source_plan, const ReadRequest::Parcel& parcel) {
  ForEachBlock(source_plan, parcel, [&](int block) {
    if (--tiles_to_come_[block] == 0) copy_.Add(block);
  });
}

}  // namespace ferry::server
