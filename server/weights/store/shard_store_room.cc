// ShardStore's part in finding memory for a publish: it bounds the backlog, and evicts or spills.
#include <algorithm>

#include "absl/time/clock.h"
#include "server/runtime/log.h"
#include "server/weights/store/shard_store.h"
#include "server/weights/store/spill.h"

namespace ferry::server {
namespace {

// How long a publish waits for readers to release evicted shards.
constexpr absl::Duration kPatienceForRoom = absl::Seconds(2);

// Pending shards per rank. The lower limit applies while pending shards take over 1/4 of memory.
constexpr int kMostPending = 4;
constexpr int kMostPendingWhenLarge = 2;
// A pending shard younger than this is not given up: the trainer may just be fast.
constexpr std::chrono::seconds kPatienceForCommit(1);

}  // namespace

absl::StatusOr<ShardSlots::Taken> ShardStore::Reserve(Client& client, const std::string& model,
                                                      int rank, int64_t bytes, int keep,
                                                      ShardSlots::Writer writer,
                                                      const std::stop_token& stop) {
  const ModelName name = {client.options().name_space, model};
  const std::shared_ptr<ShardSlots> slots = SlotsOf(client, name, rank);
  const bool may_fit = bytes <= memory_.host_budget().limit();
  if (may_fit) FERRY_RETURN_IF_ERROR(BoundBacklog(name, rank, bytes, stop));
  absl::StatusOr<ShardSlots::Taken> taken = slots->Take(client.tensors(), bytes, keep, writer);
  if (absl::IsResourceExhausted(taken.status()) && may_fit && MakeRoom(name, rank)) {
    const absl::Time deadline = absl::Now() + kPatienceForRoom;
    while (absl::IsResourceExhausted(taken.status()) && absl::Now() < deadline) {
      FERRY_RETURN_IF_ERROR(Pause(kPollingPause, stop));
      taken = slots->Take(client.tensors(), bytes, keep, writer);
    }
    if (!taken.ok() && IsRetiredShardInUse(name)) {
      taken = Annotate(taken.status(), "a reader on this node is still copying an older version");
    }
  }
  FERRY_RETURN_IF_ERROR(Annotate(taken.status(), "cannot publish " + name.ToString()));
  while (!slots->SetRoomAside() && bases_.EvictOne()) {
    // A trainer's room comes before any model's delta bases.
  }
  return taken;
}

absl::Status ShardStore::BoundBacklog(const ModelName& name, int rank, int64_t bytes,
                                      const std::stop_token& stop) {
  for (bool must_wait = false;; must_wait = false) {
    Update([&](Inventory& own) {
      mutex_.AssertHeld();
      const Inventory::Backlog backlog = own.BacklogOf(name, rank);
      if (backlog.count < kMostPendingWhenLarge) return Inventory::Actions();
      int64_t pending_bytes = bytes;
      for (const auto& [id, entry] : entries_) {
        if (entry.on_outcome) pending_bytes += entry.shard->storage->size;
      }
      const bool is_large = pending_bytes > memory_.host_budget().limit() / 4;
      const int most = is_large ? kMostPendingWhenLarge : kMostPending;
      must_wait = backlog.count >= most && !backlog.is_stuck &&
                  EventLoop::Clock::now() < backlog.oldest + kPatienceForCommit;
      return must_wait ? Inventory::Actions() : own.TrimBacklog(name, rank, most - 1);
    });
    if (!must_wait) return absl::OkStatus();
    FERRY_RETURN_IF_ERROR(Pause(kPollingPause, stop));
  }
}

// Evicts what it can of the model. Returns whether any memory may become free as a result.
bool ShardStore::MakeRoom(const ModelName& name, int rank) {
  const MutexLock making_room(room_mutex_);
  bases_.ForgetModel(name);
  bool may_come = false;
  Deferred after;
  Update([&](Inventory& own) {
    mutex_.AssertHeld();
    for (const VersionId id : own.VersionIdsOf(name)) {
      for (auto& [its_rank, shard] : archive_.Unload(id)) {  // Still on disk.
        after.Add([freed = std::move(shard)]() mutable { freed = nullptr; });
        may_come = true;
      }
    }
    for (const auto& [its_name, retired] : retired_) {
      std::shared_ptr<HeldShard> shard = its_name == name ? retired.lock() : nullptr;
      if (shard == nullptr) continue;
      after.Add([this, &name, shard = std::move(shard)]() mutable {
        Evict(name, *std::exchange(shard, nullptr));
      });
      may_come = true;
    }
    bool has_live_publisher = false;
    for (const auto& [id, entry] : entries_) {
      if (entry.shard->name != name || !entry.on_outcome) continue;
      may_come = true;  // This shard's commit would retire an older shard.
      has_live_publisher |= entry.shard->rank == rank && publishers_.contains(entry.publisher_id);
    }
    const bool may_commit = has_live_publisher && !own.BacklogOf(name, rank).is_stuck;
    return may_commit ? Inventory::Actions() : own.TrimBacklog(name, rank, 0);
  });
  return may_come;
}

bool ShardStore::IsRetiredShardInUse(const ModelName& name) {
  const MutexLock lock(mutex_);
  return std::ranges::any_of(retired_, [&](const auto& retired) {
    return retired.first == name && !retired.second.expired();
  });
}

void ShardStore::Evict(const ModelName& name, HeldShard& shard) {
  if (shard.has_readers() && !shard.is_dropped && !shard.evicted.stop_requested()) {
    const auto spilled = Spill(shard, spill_folder_, spill_budget_, stopping_.get_token());
    shard.spilled = spilled.value_or(nullptr);
    if (!spilled.ok()) {
      LogWarning("a slow fetch of %s must start again: %s", name.ToString(),
                 spilled.status().message());
    }
  }
  shard.evicted.request_stop();
}

}  // namespace ferry::server
