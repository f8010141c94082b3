#include "server/weights/common/held_shard.h"

namespace ferry::server {

void PinnedShards::Add(int rank, std::shared_ptr<HeldShard> shard,
                       std::shared_ptr<HeldShard> base) {
  if (base != nullptr && (shard->layout == nullptr || base->layout->id != shard->layout->id)) {
    base = nullptr;
  }
  MutexLock lock(mutex_);
  Entry& entry = entries_.emplace_back(rank, shard, base, shard->reader_count);
  lock.unlock();
  watches_.emplace_back(shard->evicted.get_token(), [this, &entry] { OnEvicted(entry); });
  if (base == nullptr) return;
  watches_.emplace_back(base->evicted.get_token(), [this, &entry] {
    const MutexLock guard(mutex_);
    entry.base = nullptr;
  });
}

void PinnedShards::OnEvicted(Entry& entry) {
  MutexLock lock(mutex_);
  if (std::shared_ptr<HeldShard> spilled = entry.shard->spilled) {
    entry.shard = std::move(spilled);
    return;
  }
  lock.unlock();
  on_lost_();
}

std::list<PinnedShards::Entry> PinnedShards::Entries() const {
  const MutexLock lock(mutex_);
  return entries_;
}

absl::Status PinnedShards::AwaitReady(const std::stop_token& stop) const {
  for (const Entry& entry : Entries()) {
    FERRY_RETURN_IF_ERROR(entry.shard->ready.Await(stop));
    if (entry.base != nullptr) FERRY_RETURN_IF_ERROR(entry.base->ready.Await(stop));
  }
  return absl::OkStatus();
}

bool PinnedShards::AreReady() const {
  std::stop_source at_once;
  at_once.request_stop();
  return AwaitReady(at_once.get_token()).ok();
}

Sources PinnedShards::Current() const {
  Sources sources;
  for (const auto& [rank, shard, base, reader_count] : Entries()) {
    // Tiles are checked against the shard's size, and the base may have no more than its layout
    // needs.
    const bool has_base = base != nullptr && base->storage->size == shard->storage->size;
    sources[rank] = {
        shard->bytes(), shard->checksums, has_base ? base->storage->data : nullptr, {shard, base}};
    if (shard->is_sealed())
      sources[rank].sealed_mapping = shard->storage->arena->shared_from_this();
  }
  return sources;
}

std::map<int, std::shared_ptr<HeldShard>> PinnedShards::ByRank() const {
  std::map<int, std::shared_ptr<HeldShard>> shards;
  for (const Entry& entry : Entries()) shards[entry.rank] = entry.shard;
  return shards;
}

absl::Status ShardGoneError() {
  return WithReason(
      absl::UnavailableError("the holder no longer has its shard; fetch a newer version"),
      Reason::kShardGone);
}

}  // namespace ferry::server
