#pragma once

#include <memory>
#include <vector>

#include "core/mutex.h"
#include "server/memory/memory_manager.h"
#include "server/memory/tensor_table.h"

namespace ferry::server {

// Memory reserved for one rank's shards of one model, while its publisher lives. A *slot* is lent
// to a shard, or is a *spare*, or is only a charge on the budget. A spare is a retired shard's
// memory, still paged in for daemon and client, so reusing it is fast. Any thread may use it.
class ShardSlots : public std::enable_shared_from_this<ShardSlots> {
 public:
  explicit ShardSlots(MemoryManager& memory) : memory_(memory) {}
  ~ShardSlots();

  // Who fills the shard. Once an arena has been sealed, only its first writer can fill it again.
  enum class Writer { kClientUnsealed, kClient, kDaemon };

  struct Taken {
    std::shared_ptr<Storage> storage;
    bool lacks_pages = false;
  };

  // Host memory for the next shard: a sealable arena or, for a small shard, the publisher's own
  // memory. Dropping it returns it here. Also reserves `keep` more slots, if they all fit.
  absl::StatusOr<Taken> Take(TensorTable& tensors, int64_t bytes, int keep, Writer writer);

  // Reserves the slots that are missing, if they all fit in free memory. False if they do not.
  bool SetRoomAside();

  // One more slot, until the result is dropped. Null if there is no free room.
  std::shared_ptr<void> AddSlot();

 private:
  absl::StatusOr<std::shared_ptr<Storage>> Allocate(TensorTable& tensors, int64_t bytes,
                                                    Writer writer)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(take_mutex_);
  void Return(std::shared_ptr<Storage> storage, int64_t generation);
  int64_t MissingCount() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void DropSurplus() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  MemoryManager& memory_;

  // One Take() at a time, since each may change the size of all slots.
  Mutex take_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  Writer writer_ ABSL_GUARDED_BY(take_mutex_) = Writer::kClient;
  std::shared_ptr<Pool> sealable_pool_ ABSL_GUARDED_BY(take_mutex_);

  // Never held while reserving: the budget may reclaim a shard, which comes back here.
  Mutex mutex_;
  int64_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;  // The size of each slot.
  int64_t wanted_count_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t added_count_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t lent_count_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<std::shared_ptr<Storage>> spares_ ABSL_GUARDED_BY(mutex_);
  std::vector<Budget::Charge> rooms_ ABSL_GUARDED_BY(mutex_);
  // Rises when the size or the writer changes, after which older storage is no use as a spare.
  int64_t generation_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace ferry::server
