#include "client/cpp/internal/memory/handle.h"

#include <algorithm>

#include "client/cpp/internal/memory/deferred_free.h"
#include "core/limits.h"

namespace ferry::internal {
namespace {

// Smaller copies share their arenas, and are quick to map.
constexpr int64_t kLargestUnkeptBytes = 4 * kMiB;

v1::Call FreeCall(uint64_t id) {
  v1::Call call;
  call.mutable_free()->set_tensor_id(id);
  return call;
}

// Unpins when destroyed. The connection may close first: the daemon then waits for the unmap.
struct PinOwner {
  ~PinOwner() {
    if (const std::shared_ptr<Connection> open = connection.lock()) {
      v1::Call call;
      call.mutable_unpin()->set_pin_id(pin_id);
      open->Post(std::move(call));
    }
  }

  std::weak_ptr<Connection> connection;
  uint64_t pin_id = 0;
  std::shared_ptr<std::byte> mapping;
};

}  // namespace

Handle::~Handle() {
  Unpin();
  if (!freed_) connection_->Post(FreeCall(id_));
}

v1::TensorInfo Handle::info() {
  const MutexLock lock(mutex_);
  return info_;
}

absl::StatusOr<Pinned> Handle::Pin(User user) {
  MutexLock lock(mutex_);
  if (const auto pinned = pinned_.lock()) return *pinned;
  if (auto mapped = shared_mapping_ ? shared_mapping_->lock() : nullptr) {
    return Pinned{std::move(mapped), info_.shape(0), weak_from_this()};
  }
  const int64_t detach_count = detach_count_;
  lock.unlock();

  v1::Call call;
  call.mutable_pin()->set_tensor_id(id_);
  FERRY_ASSIGN_OR_RETURN(const v1::Result result, connection_->Call(std::move(call)));
  auto owner = std::make_shared<PinOwner>();
  owner->connection = connection_;
  owner->pin_id = result.pin().pin_id();
  if (const v1::PinResponse& pin = result.pin();
      user == User::kWeightSync &&
      (pin.sealable() || (pin.read_only() && pin.size_bytes() > kLargestUnkeptBytes))) {
    FERRY_ASSIGN_OR_RETURN(const std::shared_ptr<KeptArena> kept, Keep(pin));
    owner->mapping = {kept, kept->data() + pin.offset_bytes()};
    return Pinned{{owner, owner->mapping.get()}, pin.size_bytes(), weak_from_this(), nullptr, kept};
  }
  ArenaMapper& mapper = *connection_->mapper();
  cuda::Gpu* gpu = nullptr;
  if (result.pin().size_bytes() > 0 && result.pin().device() != "cpu") {
    FERRY_ASSIGN_OR_RETURN(gpu, connection_->gpus().Find(result.pin().device()));
  }
  FERRY_ASSIGN_OR_RETURN(owner->mapping,
                         gpu ? mapper.MapOnGpu(result.pin(), *gpu) : mapper.Map(result.pin()));
  if (gpu != nullptr && user == User::kProgram) {
    owner = {owner.get(),
             [gpu, owner](PinOwner*) mutable { DropWhenIdle(*gpu, std::move(owner)); }};
  }

  const Pinned pinned = {
      {owner, owner->mapping.get()}, result.pin().size_bytes(), weak_from_this(), gpu};
  lock.lock();
  if (pinned.size > 0 && !result.pin().read_only() && detach_count == detach_count_ &&
      pinned_.expired()) {
    const auto retained = std::make_shared<const Pinned>(pinned);
    connection_->mapper()->Retain(retained);
    pinned_ = retained;
  }
  if (shared_mapping_ && detach_count == detach_count_) shared_mapping_ = pinned.data;
  return pinned;
}

absl::StatusOr<std::shared_ptr<KeptArena>> Handle::Keep(const v1::PinResponse& pin) {
  ArenaMapper& mapper = *connection_->mapper();
  return mapper.Keep(pin, [&] {
    v1::Call call;
    call.mutable_await_arena()->set_pin_id(pin.pin_id());
    connection_->Watch(std::move(call), [&mapper, id = pin.arena_id()] { mapper.Forget(id); });
  });
}

void Handle::ShareMappings() {
  const MutexLock lock(mutex_);
  shared_mapping_.emplace();
}

std::shared_ptr<const Pinned> Handle::retained_pin() {
  const MutexLock lock(mutex_);
  return pinned_.lock();
}

void Handle::Update(v1::TensorInfo info) {
  const MutexLock lock(mutex_);
  // A no-op move keeps the storage. Keep the pin too, which tells the daemon of live views.
  if (info.device() == info_.device() && std::ranges::equal(info.shape(), info_.shape())) return;
  info_ = std::move(info);
  Unpin();
}

absl::Status Handle::Free() {
  FERRY_RETURN_IF_ERROR(connection_->CheckProcess());
  {
    const MutexLock lock(mutex_);
    Unpin();
    if (std::exchange(freed_, true)) return absl::OkStatus();
  }
  return connection_->Call(FreeCall(id_)).status();
}

void Handle::Unpin() {
  ++detach_count_;
  shared_mapping_.reset();
  const std::shared_ptr<const Pinned> pinned = std::exchange(pinned_, {}).lock();
  if (pinned != nullptr && connection_->CheckProcess().ok()) {
    connection_->mapper()->Release(*pinned);
  }
}

}  // namespace ferry::internal
