#include "server/comm/shared_results.h"

namespace ferry::server {

absl::StatusOr<std::shared_ptr<Storage>> SharedResults::Take(uint64_t sequence, int64_t bytes) {
  const MutexLock lock(mutex_);
  if (pool_ == nullptr) {
    FERRY_ASSIGN_OR_RETURN(pool_, memory_.NewPool(DeviceId(), Protection::kReadOnly));
  }
  std::weak_ptr<Storage>& taken = taken_[{sequence, bytes}];
  std::shared_ptr<Storage> storage = taken.lock();
  if (storage == nullptr) {
    FERRY_ASSIGN_OR_RETURN(storage, pool_->Allocate(bytes));
    taken = storage;
  }
  return storage;
}

void SharedResults::Forget(uint64_t sequence) {
  const MutexLock lock(mutex_);
  taken_.erase(taken_.begin(), taken_.lower_bound({sequence + 1, 0}));
}

void SharedResults::Close() {
  const MutexLock lock(mutex_);
  if (pool_ != nullptr) pool_->Close();
}

}  // namespace ferry::server
