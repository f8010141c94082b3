#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "server/memory/memory_manager.h"
#include "server/memory/tensor_table.h"

namespace ferry::server {

// The room for one rank's shards of one model, for as long as its publisher lives. A retired
// shard's memory waits here for the next, with its pages in place on both sides, however long a
// step takes. Any thread may use it.
class ShardSlots : public std::enable_shared_from_this<ShardSlots> {
 public:
  explicit ShardSlots(Budget& budget) : budget_(budget) {}

  struct Taken {
    std::shared_ptr<Storage> storage;
    bool lacks_pages = false;
  };

  // Host memory of the publisher's for the next shard. It also sets room aside for `keep` more, if
  // all of that is free.
  absl::StatusOr<Taken> Take(TensorTable& tensors, int64_t bytes, int keep);

  // Counts the storage as a shard's until the result is dropped, when it comes back here.
  std::shared_ptr<Storage> Lend(std::shared_ptr<Storage> storage);

 private:
  void SetRoomAside(int64_t taken_count);
  void Return(std::shared_ptr<Storage> storage);

  Budget& budget_;

  std::mutex mutex_;
  int64_t bytes_ = 0;  // Of each.
  int64_t wanted_count_ = 0;
  int64_t lent_count_ = 0;
  std::vector<std::shared_ptr<Storage>> spares_;
  Budget::Charge room_;
};

}  // namespace ferry::server
