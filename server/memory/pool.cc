#include "server/memory/pool.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "core/rounding.h"

namespace ferry::server {
namespace {

constexpr int64_t kAlignment = 256;
constexpr int64_t kSmallestSharedArena = 1 * kMiB;
constexpr int64_t kLargestSharedArena = 64 * kMiB;

uint64_t NextArenaId() {
  static std::atomic<uint64_t> count = 0;
  return ++count;
}

}  // namespace

absl::StatusOr<std::shared_ptr<Storage>> Pool::Allocate(int64_t bytes) {
  if (bytes == 0) return std::shared_ptr<Storage>(new Storage{.device = &device_});
  const bool shared = bytes <= kLargestSharedBlock;
  const int64_t block_size = RoundUp(bytes, shared ? kAlignment : device_.granularity());
  {
    const MutexLock lock(mutex_);
    // A large tensor takes a whole arena, if that wastes no more than a quarter.
    const auto range = shared ? shared_ranges_.Take(block_size)
                              : whole_arenas_.TakeWhole(block_size, block_size + block_size / 4);
    if (range) return HandOut(range->place, range->size, bytes);
  }

  // Unlocked, because the budget may reclaim from this very pool. Shared arenas grow with their
  // total, unless the budget has room only for the block itself.
  const int64_t roomy = std::clamp(shared_bytes_ / 2, kSmallestSharedArena, kLargestSharedArena);
  absl::StatusOr<Entry> entry =
      NewEntry(shared ? std::max(roomy, block_size) : block_size, shared, Budget::Evict::kNever);
  if (!entry.ok()) {
    // Empty arenas, of any client, also hold descriptors and a GPU's memory.
    Trim();
    budget_.Reclaim();
    entry = NewEntry(block_size, shared, Budget::Evict::kIfNeeded);
  }
  if (absl::IsResourceExhausted(entry.status()) && device_.id().is_gpu()) {
    return WithReason(entry.status(), Reason::kGpuFull);
  }
  FERRY_RETURN_IF_ERROR(entry.status());

  const uint64_t id = NextArenaId();
  const MutexLock lock(mutex_);
  if (shared) shared_bytes_ += entry->size;
  if (entry->size > block_size) FreeListOf(shared).Add({id, block_size}, entry->size - block_size);
  entries_.emplace(id, *std::move(entry));
  return HandOut({id, 0}, block_size, bytes);
}

absl::StatusOr<Pool::Entry> Pool::NewEntry(int64_t size, bool shared, Budget::Evict evict) {
  Entry entry = {.size = RoundUp(size, device_.granularity()), .shared = shared};
  FERRY_ASSIGN_OR_RETURN(entry.charge, budget_.Reserve(entry.size, evict));
  FERRY_ASSIGN_OR_RETURN(entry.arena, device_.Allocate(entry.size + trailer_bytes_, protection_));
  return entry;
}

std::shared_ptr<Storage> Pool::HandOut(FreeList::Place place, int64_t block_size, int64_t bytes) {
  Entry& entry = entries_.at(place.arena_id);
  const bool fresh = place.offset >= entry.high_water;
  entry.high_water = std::max(entry.high_water, place.offset + block_size);
  ++entry.block_count;
  used_bytes_ += bytes;
  return {new Storage{.device = &device_,
                      .data = entry.arena->base() + place.offset,
                      .size = bytes,
                      .arena = entry.arena.get(),
                      .arena_id = place.arena_id,
                      .arena_size = entry.size + trailer_bytes_,
                      .protection = protection_,
                      .fresh = fresh},
          [pool = shared_from_this(), place, block_size](Storage* storage) {
            pool->Release(place, block_size, storage->size);
            delete storage;
          }};
}

void Pool::Release(FreeList::Place place, int64_t block_size, int64_t bytes) {
  Entries::node_type destroyed_unlocked;
  const MutexLock lock(mutex_);
  Entry& entry = entries_.at(place.arena_id);
  FreeListOf(entry.shared).Add(place, block_size);
  used_bytes_ -= bytes;
  if (--entry.block_count > 0) return;
  entry.empty_since = Clock::now();
  if (closed_) destroyed_unlocked = Drop(place.arena_id);
}

absl::StatusOr<UniqueFd> Pool::Export(uint64_t arena_id, HolderId holder) {
  const MutexLock lock(mutex_);
  const auto entry = entries_.find(arena_id);
  if (entry == entries_.end()) return absl::NotFoundError(absl::StrCat("no arena ", arena_id));
  entry->second.exported = true;
  return entry->second.arena->Export(holder);
}

std::vector<uint64_t> Pool::TakeDroppedArenas() {
  const MutexLock lock(mutex_);
  return std::exchange(dropped_, {});
}

void Pool::Trim(Clock::time_point cutoff) {
  Entries destroyed_unlocked;
  const MutexLock lock(mutex_);
  for (auto next = entries_.begin(); next != entries_.end();) {
    const auto& [id, entry] = *next++;
    if (entry.block_count == 0 && entry.empty_since < cutoff) destroyed_unlocked.insert(Drop(id));
  }
}

void Pool::Close() {
  {
    const MutexLock lock(mutex_);
    closed_ = true;
  }
  Trim();
}

Pool::Entries::node_type Pool::Drop(uint64_t arena_id) {
  Entries::node_type node = entries_.extract(arena_id);
  const Entry& entry = node.mapped();
  FreeListOf(entry.shared).RemoveArena(arena_id);
  if (entry.shared) shared_bytes_ -= entry.size;
  if (entry.exported) dropped_.push_back(arena_id);
  return node;
}

}  // namespace ferry::server
