#include "client/cpp/handle.h"

namespace ferry::internal {
namespace {

v1::Call FreeCall(uint64_t id) {
  v1::Call call;
  call.mutable_free()->set_tensor_id(id);
  return call;
}

// It does not keep the connection open: once a client has ended, the daemon goes by the mapping.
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
  const std::lock_guard lock(mutex_);
  return info_;
}

absl::StatusOr<Pinned> Handle::Pin() {
  std::unique_lock lock(mutex_);
  if (const auto pinned = pinned_.lock()) return *pinned;
  const int64_t detach_count = detach_count_;
  lock.unlock();

  v1::Call call;
  call.mutable_pin()->set_tensor_id(id_);
  FERRY_ASSIGN_OR_RETURN(const v1::Result result, connection_->Call(std::move(call)));
  const auto owner = std::make_shared<PinOwner>();
  owner->connection = connection_;
  owner->pin_id = result.pin().pin_id();
  FERRY_ASSIGN_OR_RETURN(owner->mapping, connection_->mapper()->Map(result.pin()));

  const Pinned pinned = {
      {owner, owner->mapping.get()}, result.pin().size_bytes(), weak_from_this()};
  lock.lock();
  if (pinned.size > 0 && !result.pin().read_only() && detach_count == detach_count_ &&
      pinned_.expired()) {
    const auto retained = std::make_shared<const Pinned>(pinned);
    connection_->mapper()->Retain(retained);
    pinned_ = retained;
  }
  return pinned;
}

std::shared_ptr<const Pinned> Handle::retained_pin() {
  const std::lock_guard lock(mutex_);
  return pinned_.lock();
}

void Handle::Update(v1::TensorInfo info) {
  const std::lock_guard lock(mutex_);
  info_ = std::move(info);
  Unpin();
}

absl::Status Handle::Free() {
  FERRY_RETURN_IF_ERROR(connection_->CheckProcess());
  {
    const std::lock_guard lock(mutex_);
    Unpin();
    if (std::exchange(freed_, true)) return absl::OkStatus();
  }
  return connection_->Call(FreeCall(id_)).status();
}

void Handle::Unpin() {
  ++detach_count_;
  const std::shared_ptr<const Pinned> pinned = std::exchange(pinned_, {}).lock();
  if (pinned != nullptr && connection_->CheckProcess().ok()) {
    connection_->mapper()->Release(*pinned);
  }
}

}  // namespace ferry::internal
