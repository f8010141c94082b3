#include "server/weights/store/shard_slots.h"

#include <algorithm>

namespace ferry::server {

absl::StatusOr<ShardSlots::Taken> ShardSlots::Take(TensorTable& tensors, int64_t bytes, int keep) {
  const std::lock_guard lock(mutex_);
  room_ = {};
  if (bytes != bytes_) spares_.clear();
  Taken taken;
  if (spares_.empty()) {
    absl::StatusOr<Tensor> made = tensors.Allocate(DeviceId(), DType::kUInt8, {bytes});
    if (!made.ok()) {
      SetRoomAside(0);
      return made.status();
    }
    taken = {made->storage, made->storage->fresh};
  } else {
    taken.storage = std::move(spares_.back());
    spares_.pop_back();
  }
  bytes_ = bytes;
  wanted_count_ = keep + 1;
  SetRoomAside(1);
  return taken;
}

void ShardSlots::SetRoomAside(int64_t taken_count) {
  const int64_t count = wanted_count_ - taken_count - lent_count_ - std::ssize(spares_);
  if (count <= 0 || bytes_ > budget_.limit() / count) return;
  if (auto room = budget_.Reserve(count * bytes_, Budget::Evict::kNever); room.ok()) {
    room_ = *std::move(room);
  }
}

std::shared_ptr<Storage> ShardSlots::Lend(std::shared_ptr<Storage> storage) {
  const std::lock_guard lock(mutex_);
  ++lent_count_;
  Storage* const lent = storage.get();
  return {lent, [slots = weak_from_this(), storage = std::move(storage)](Storage*) mutable {
            std::shared_ptr<Storage> own = std::move(storage);
            if (const std::shared_ptr<ShardSlots> open = slots.lock()) open->Return(std::move(own));
          }};
}

void ShardSlots::Return(std::shared_ptr<Storage> storage) {
  const std::lock_guard lock(mutex_);
  --lent_count_;
  if (storage->size == bytes_ && lent_count_ + std::ssize(spares_) < wanted_count_) {
    spares_.push_back(std::move(storage));
  }
}

}  // namespace ferry::server
