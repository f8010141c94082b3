#pragma once

#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "core/mutex.h"
#include "server/memory/memory_manager.h"
#include "server/memory/tensor.h"

namespace ferry::server {

// One client's memory: its handles, its pins, and the pools behind them. Any thread may use it.
class TensorTable {
 public:
  explicit TensorTable(MemoryManager& memory);

  // A tensor with no handle yet. Requires a shape that passed CheckShape().
  absl::StatusOr<Tensor> Allocate(DeviceId device, DType dtype, Shape shape);

  // Handles are unique in the daemon, so another client's is simply not found.
  absl::StatusOr<uint64_t> Add(Tensor tensor);
  absl::StatusOr<Tensor> Find(uint64_t id);
  absl::Status Remove(uint64_t id);

  // Points the handle at `replacement`, if it is still open and still has the storage `expected`.
  void Replace(uint64_t id, const Storage* expected, Tensor replacement);

  // A pin keeps storage from being reused while the client may be viewing it.
  absl::StatusOr<uint64_t> Pin(std::shared_ptr<Storage> storage);
  absl::Status Unpin(uint64_t pin_id);

  absl::StatusOr<UniqueFd> ExportArena(uint64_t arena_id);
  std::vector<uint64_t> TakeDroppedArenas();

  // Calls `done` once the pin's arena has been destroyed, perhaps under some lock.
  void AwaitArena(uint64_t pin_id, Done done);

  // Frees everything, except that pinned bytes stay for as long as they are mapped.
  void Close();

  int64_t size();

 private:
  class ArenaWatch;

  absl::StatusOr<std::shared_ptr<Pool>> PoolOn(DeviceId device);
  absl::Status CheckRoom(size_t count, absl::string_view what) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  MemoryManager& memory_;
  const HolderId holder_;

  Mutex mutex_;
  std::map<DeviceId, std::shared_ptr<Pool>> pools_ ABSL_GUARDED_BY(mutex_);
  std::unordered_map<uint64_t, Tensor> tensors_ ABSL_GUARDED_BY(mutex_);
  std::unordered_map<uint64_t, std::shared_ptr<Storage>> pins_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, std::shared_ptr<ArenaWatch>> watches_ ABSL_GUARDED_BY(mutex_);  // By arena.
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace ferry::server
