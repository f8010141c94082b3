#include "server/memory/tensor_table.h"

#include <atomic>

#include "core/limits.h"

namespace ferry::server {
namespace {

uint64_t NextHandle() {
  static std::atomic<uint64_t> count = 0;
  return ++count;
}

absl::Status NoSuch(absl::string_view what, uint64_t id) {
  return absl::NotFoundError(absl::StrFormat(
      "this client has no %s %d; it has been freed, or belongs to another client", what, id));
}

absl::Status ClosedError() { return absl::UnavailableError("this client has ended"); }

}  // namespace

// Calls `done` when the arena is destroyed, or with Cancelled if this watch is destroyed first.
class TensorTable::ArenaWatch {
 public:
  ArenaWatch(const Arena& arena, Done done) : done_(std::move(done)), token_(arena.destroyed()) {
    callback_.emplace(token_, [this] { std::exchange(done_, nullptr)(absl::OkStatus()); });
  }
  ~ArenaWatch() {
    callback_.reset();
    if (done_) done_(absl::CancelledError("the client has ended, or has asked again"));
  }

  bool has_ended() const { return token_.stop_requested(); }

 private:
  Done done_;
  const std::stop_token token_;
  std::optional<std::stop_callback<std::function<void()>>> callback_;
};

TensorTable::TensorTable(MemoryManager& memory)
    : memory_(memory), holder_(static_cast<HolderId>(NextHandle())) {}

absl::StatusOr<Tensor> TensorTable::Allocate(DeviceId device, DType dtype, Shape shape) {
  FERRY_ASSIGN_OR_RETURN(const std::shared_ptr<Pool> pool, PoolOn(device));
  Tensor tensor = {.dtype = dtype, .shape = std::move(shape)};
  FERRY_ASSIGN_OR_RETURN(tensor.storage, pool->Allocate(tensor.bytes()));
  return tensor;
}

absl::StatusOr<std::shared_ptr<Pool>> TensorTable::PoolOn(DeviceId device) {
  const MutexLock lock(mutex_);
  if (closed_) return ClosedError();
  if (const auto pool = pools_.find(device); pool != pools_.end()) return pool->second;
  FERRY_ASSIGN_OR_RETURN(std::shared_ptr<Pool> pool,
                         memory_.NewPool(device, Protection::kWritable));
  return pools_[device] = std::move(pool);
}

absl::Status TensorTable::CheckRoom(size_t count, absl::string_view what) const {
  if (closed_) return ClosedError();
  if (count < kMaxTensors) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrFormat("this client has reached the limit of %d %s; free some", kMaxTensors, what));
}

absl::StatusOr<uint64_t> TensorTable::Add(Tensor tensor) {
  const MutexLock lock(mutex_);
  FERRY_RETURN_IF_ERROR(CheckRoom(tensors_.size(), "tensors"));
  return tensors_.emplace(NextHandle(), std::move(tensor)).first->first;
}

absl::StatusOr<Tensor> TensorTable::Find(uint64_t id) {
  const MutexLock lock(mutex_);
  const auto found = tensors_.find(id);
  if (found == tensors_.end()) return NoSuch("tensor", id);
  return found->second;
}

absl::Status TensorTable::Remove(uint64_t id) {
  const MutexLock lock(mutex_);
  return tensors_.erase(id) > 0 ? absl::OkStatus() : NoSuch("tensor", id);
}

void TensorTable::Replace(uint64_t id, const Storage* expected, Tensor replacement) {
  const MutexLock lock(mutex_);
  const auto found = tensors_.find(id);
  if (found != tensors_.end() && found->second.storage.get() == expected) {
    found->second = std::move(replacement);
  }
}

absl::StatusOr<uint64_t> TensorTable::Pin(std::shared_ptr<Storage> storage) {
  const MutexLock lock(mutex_);
  FERRY_RETURN_IF_ERROR(CheckRoom(pins_.size(), "pins"));
  return pins_.emplace(NextHandle(), std::move(storage)).first->first;
}

absl::Status TensorTable::Unpin(uint64_t pin_id) {
  const MutexLock lock(mutex_);
  return pins_.erase(pin_id) > 0 ? absl::OkStatus() : NoSuch("pin", pin_id);
}

absl::StatusOr<UniqueFd> TensorTable::ExportArena(uint64_t arena_id) {
  const MutexLock lock(mutex_);
  for (const auto& [device, pool] : pools_) {
    absl::StatusOr<UniqueFd> fd = pool->Export(arena_id, holder_);
    if (!absl::IsNotFound(fd.status())) return fd;
  }
  // A group's arena is in no client's pool.
  for (const auto& [id, storage] : pins_) {
    if (storage->arena != nullptr && storage->arena_id == arena_id)
      return storage->arena->Export(holder_);
  }
  return NoSuch("arena", arena_id);
}

std::vector<uint64_t> TensorTable::TakeDroppedArenas() {
  std::vector<uint64_t> dropped;
  const MutexLock lock(mutex_);
  for (const auto& [device, pool] : pools_) {
    for (const uint64_t id : pool->TakeDroppedArenas()) dropped.push_back(id);
  }
  return dropped;
}

void TensorTable::AwaitArena(uint64_t pin_id, Done done) {
  const MutexLock lock(mutex_);
  const auto pin = pins_.find(pin_id);
  if (pin == pins_.end() || pin->second->arena == nullptr) return done(NoSuch("pin", pin_id));
  std::erase_if(watches_, [](const auto& watch) { return watch.second->has_ended(); });
  const Storage& storage = *pin->second;
  watches_[storage.arena_id] = std::make_shared<ArenaWatch>(*storage.arena, std::move(done));
}

void TensorTable::Close() {
  MutexLock lock(mutex_);
  closed_ = true;
  const auto pools = std::exchange(pools_, {});
  std::vector<std::shared_ptr<Storage>> pinned;
  for (auto& [id, storage] : pins_) pinned.push_back(std::move(storage));
  pins_.clear();
  watches_.clear();
  tensors_.clear();
  lock.unlock();

  memory_.HoldWhileMapped(holder_, std::move(pinned));
  for (const auto& [device, pool] : pools) pool->Close();
}

int64_t TensorTable::size() {
  const MutexLock lock(mutex_);
  return std::ssize(tensors_);
}

}  // namespace ferry::server
