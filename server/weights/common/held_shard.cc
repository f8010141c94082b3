#include "server/weights/common/held_shard.h"

namespace ferry::server {

void PinnedShards::Add(int rank, std::shared_ptr<HeldShard> shard,
                       std::shared_ptr<HeldShard> base) {
  if (base != nullptr && (shard->layout == nullptr || base->layout->id != shard->layout->id))
    base = nullptr;
  watches_.emplace_back(shard->evicted.get_token(), on_evicted_);
  if (base != nullptr) watches_.emplace_back(base->evicted.get_token(), on_evicted_);
  entries_.push_back({rank, std::move(shard), std::move(base)});
}

absl::StatusOr<Sources> PinnedShards::AwaitSources(const std::stop_token& stop) const {
  Sources sources;
  for (const auto& [rank, shard, base] : entries_) {
    FERRY_RETURN_IF_ERROR(shard->ready.Await(stop));
    const bool has_base = base != nullptr && base->ready.Await(stop).ok();
    // Tiles are checked against this size, and the base may have no more than its layout needs.
    sources[rank] = {
        shard->bytes(), shard->checksums,
        has_base && base->storage->size == shard->storage->size ? base->storage->data : nullptr};
  }
  return sources;
}

absl::Status ShardGoneError() {
  return WithReason(absl::UnavailableError("it no longer has its shard; fetch a newer version"),
                    Reason::kShardGone);
}

}  // namespace ferry::server
