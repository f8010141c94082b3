#pragma once

#include <atomic>
#include <chrono>
#include <map>
#include <memory>
#include <vector>

#include "core/limits.h"
#include "core/mutex.h"
#include "server/device/device.h"
#include "server/memory/budget.h"
#include "server/memory/free_list.h"

namespace ferry::server {

// A tensor's bytes. They go back to their pool when the last reference is dropped.
struct Storage {
  Device* device = nullptr;
  std::byte* data = nullptr;
  int64_t size = 0;

  // Null and 0 when there are no bytes.
  Arena* arena = nullptr;
  uint64_t arena_id = 0;
  int64_t arena_size = 0;

  // The arena's protection. Several clients may share a read-only arena.
  Protection protection = Protection::kWritable;

  // No byte of it has been used before, so it holds zeros and has no pages yet.
  bool fresh = false;
  // The op that was to fill it has failed, so ops that were queued to use it must fail too.
  std::atomic<bool> abandoned = false;
};

// One client's arenas on one device, or one group's read-only arenas. An arena never changes owner,
// so no client sees another's bytes. Small tensors share arenas, since mappings and descriptors are
// scarce. A large tensor has its own, so that a small one cannot keep that memory allocated. Any
// thread may use it.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  using Clock = std::chrono::steady_clock;

  // A larger tensor has an arena of its own.
  static constexpr int64_t kLargestSharedBlock = 4 * kMiB;

  // Each arena has `trailer_bytes` more at its end, which the budget does not count.
  Pool(Device& device, Budget& budget, Protection protection = Protection::kWritable,
       int64_t trailer_bytes = 0)
      : device_(device), budget_(budget), protection_(protection), trailer_bytes_(trailer_bytes) {}

  // Aligned to 256 bytes.
  absl::StatusOr<std::shared_ptr<Storage>> Allocate(int64_t bytes);

  // NotFound unless the arena is this pool's.
  absl::StatusOr<UniqueFd> Export(uint64_t arena_id, HolderId holder);

  // The exported arenas that have been given up since the last call.
  std::vector<uint64_t> TakeDroppedArenas();

  // Gives up the arenas that have been empty since before `cutoff`.
  void Trim(Clock::time_point cutoff = Clock::time_point::max());

  // From now on, an arena is given up as soon as it is empty.
  void Close();

  int64_t used_bytes() const { return used_bytes_; }

 private:
  struct Entry {
    Budget::Charge charge;  // First, so that it outlasts the memory.
    std::shared_ptr<Arena> arena;
    int64_t size = 0;
    bool shared = false;
    bool exported = false;
    int64_t block_count = 0;
    int64_t high_water = 0;
    Clock::time_point empty_since;
  };
  using Entries = std::map<uint64_t, Entry>;

  absl::StatusOr<Entry> NewEntry(int64_t size, bool shared, Budget::Evict evict);
  FreeList& FreeListOf(bool shared) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return shared ? shared_ranges_ : whole_arenas_;
  }
  std::shared_ptr<Storage> HandOut(FreeList::Place place, int64_t block_size, int64_t bytes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Release(FreeList::Place place, int64_t block_size, int64_t bytes);
  Entries::node_type Drop(uint64_t arena_id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Device& device_;
  Budget& budget_;
  const Protection protection_;
  const int64_t trailer_bytes_;
  std::atomic<int64_t> used_bytes_ = 0;
  std::atomic<int64_t> shared_bytes_ = 0;

  Mutex mutex_;
  Entries entries_ ABSL_GUARDED_BY(mutex_);
  FreeList shared_ranges_ ABSL_GUARDED_BY(mutex_);
  FreeList whole_arenas_ ABSL_GUARDED_BY(mutex_);
  std::vector<uint64_t> dropped_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace ferry::server
