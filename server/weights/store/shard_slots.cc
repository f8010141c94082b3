#include "server/weights/store/shard_slots.h"

#include <algorithm>

#include "core/rounding.h"
#include "kernels/checksum/checksum.h"

namespace ferry::server {

ShardSlots::~ShardSlots() {
  if (sealable_pool_ != nullptr) sealable_pool_->Close();
}

absl::StatusOr<ShardSlots::Taken> ShardSlots::Take(TensorTable& tensors, int64_t bytes, int keep,
                                                   Writer writer) {
  Taken taken;
  const MutexLock taking(take_mutex_);
  MutexLock lock(mutex_);
  if (bytes != bytes_ || writer != writer_) {
    spares_.clear();
    if (const auto pool = std::exchange(sealable_pool_, nullptr)) pool->Close();
    ++generation_;
  }
  const auto before = std::pair(std::exchange(bytes_, bytes), wanted_count_);
  const int64_t generation = generation_;
  writer_ = writer;
  wanted_count_ = keep + 1;
  ++lent_count_;
  if (spares_.empty()) {
    rooms_.clear();
  } else {
    taken.storage = std::move(spares_.back());
    spares_.pop_back();
  }
  lock.unlock();

  if (taken.storage == nullptr) {
    absl::StatusOr<std::shared_ptr<Storage>> made = Allocate(tensors, bytes, writer);
    if (!made.ok()) {
      lock.lock();
      --lent_count_;
      if (bytes_ != before.first) sealable_pool_ = nullptr;
      std::tie(bytes_, wanted_count_) = before;
      lock.unlock();
      SetRoomAside();
      return made.status();
    }
    taken = {*made, (*made)->fresh};
  }
  SetRoomAside();
  Storage* const lent = taken.storage.get();
  taken.storage = {lent, [slots = weak_from_this(), storage = std::move(taken.storage),
                          generation](Storage*) mutable {
                     std::shared_ptr<Storage> own = std::move(storage);
                     if (const auto open = slots.lock()) open->Return(std::move(own), generation);
                   }};
  return taken;
}

absl::StatusOr<std::shared_ptr<Storage>> ShardSlots::Allocate(TensorTable& tensors, int64_t bytes,
                                                              Writer writer) {
  // Small shards share arenas, since a node may hold more of them than it has descriptors.
  if (writer == Writer::kClientUnsealed || bytes <= Pool::kLargestSharedBlock) {
    FERRY_ASSIGN_OR_RETURN(const Tensor made, tensors.Allocate(DeviceId(), DType::kUInt8, {bytes}));
    return made.storage;
  }
  if (sealable_pool_ == nullptr) {
    const int64_t checksum_bytes = StretchCount(bytes) * int64_t{sizeof(uint64_t)};
    FERRY_ASSIGN_OR_RETURN(sealable_pool_,
                           memory_.NewPool(DeviceId(), Protection::kSealable,
                                           RoundUp(checksum_bytes, memory_.host().granularity())));
  }
  return sealable_pool_->Allocate(bytes);
}

int64_t ShardSlots::MissingCount() const {
  return wanted_count_ + added_count_ - lent_count_ - std::ssize(spares_) - std::ssize(rooms_);
}

void ShardSlots::DropSurplus() {
  while (MissingCount() < 0 && !rooms_.empty()) rooms_.pop_back();
  while (MissingCount() < 0 && !spares_.empty()) spares_.pop_back();
}

bool ShardSlots::SetRoomAside() {
  MutexLock lock(mutex_);
  const int64_t count = MissingCount();
  const int64_t bytes = bytes_;
  lock.unlock();
  Budget& budget = memory_.host_budget();
  if (count > 0 && bytes > budget.limit() / count) return false;
  std::vector<Budget::Charge> rooms;
  while (std::ssize(rooms) < count) {
    absl::StatusOr<Budget::Charge> room = budget.Reserve(bytes, Budget::Evict::kNever);
    if (!room.ok()) return false;
    rooms.push_back(*std::move(room));
  }
  lock.lock();
  std::ranges::move(rooms, std::back_inserter(rooms_));
  DropSurplus();
  return true;
}

void ShardSlots::Return(std::shared_ptr<Storage> storage, int64_t generation) {
  MutexLock lock(mutex_);
  --lent_count_;
  if (generation == generation_ && !storage->abandoned) {
    spares_.push_back(std::move(storage));
    return DropSurplus();
  }
  lock.unlock();
  storage = nullptr;
  SetRoomAside();  // Or a cached copy could take the slot's room before the next publish.
}

std::shared_ptr<void> ShardSlots::AddSlot() {
  MutexLock lock(mutex_);
  const int64_t bytes = bytes_;
  lock.unlock();
  absl::StatusOr<Budget::Charge> room = memory_.host_budget().Reserve(bytes, Budget::Evict::kNever);
  if (!room.ok()) return nullptr;
  lock.lock();
  ++added_count_;
  rooms_.push_back(*std::move(room));
  return {this, [slots = weak_from_this()](void*) {
            const std::shared_ptr<ShardSlots> open = slots.lock();
            if (open == nullptr) return;
            const MutexLock guard(open->mutex_);
            --open->added_count_;
            open->DropSurplus();
          }};
}

}  // namespace ferry::server
