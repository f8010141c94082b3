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

absl::StatusOr<Handle::Pinned> Handle::Pin() {
  const std::lock_guard lock(mutex_);
  if (const auto pinned = pinned_.lock()) return *pinned;
  v1::Call call;
  call.mutable_pin()->set_tensor_id(id_);
  FERRY_ASSIGN_OR_RETURN(const v1::Result result, connection_->Call(std::move(call)));
  const auto owner = std::make_shared<PinOwner>();
  owner->connection = connection_;
  owner->pin_id = result.pin().pin_id();
  FERRY_ASSIGN_OR_RETURN(owner->mapping, connection_->mapper()->Map(result.pin()));

  const auto pinned =
      std::make_shared<Pinned>(Pinned{{owner, owner->mapping.get()}, result.pin().size_bytes()});
  connection_->mapper()->Retain(id_, pinned);
  pinned_ = pinned;
  return *pinned;
}

void Handle::Update(v1::TensorInfo info) {
  const std::lock_guard lock(mutex_);
  info_ = std::move(info);
  Unpin();
}

absl::Status Handle::Free() {
  const std::lock_guard lock(mutex_);
  Unpin();
  if (std::exchange(freed_, true)) return absl::OkStatus();
  return connection_->Call(FreeCall(id_)).status();
}

void Handle::Unpin() {
  if (!pinned_.expired() && connection_->CheckProcess().ok()) connection_->mapper()->Release(id_);
}

}  // namespace ferry::internal
