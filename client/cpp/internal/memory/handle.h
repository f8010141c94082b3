// Internal: what all copies and views of one Tensor share.
#pragma once

#include <cstddef>
#include <memory>

#include "client/cpp/internal/rpc/connection.h"
#include "core/mutex.h"
#include "proto/types.pb.h"

namespace ferry::internal {

// Frees the daemon's tensor when destroyed. Safe to use from several threads.
class Handle : public std::enable_shared_from_this<Handle> {
 public:
  Handle(std::shared_ptr<Connection> connection, v1::TensorInfo info)
      : connection_(std::move(connection)), id_(info.id()), info_(std::move(info)) {}
  ~Handle();

  Connection& connection() const { return *connection_; }
  uint64_t id() const { return id_; }
  v1::TensorInfo info();

  // Requires a local daemon. kProgram: GPU bytes stay pinned until the program's GPU work has
  // ended. kLibrary: the caller must hold the pin until its own work has ended. kWeightSync: a
  // large shard or cached copy is mapped as a KeptArena.
  enum class User { kProgram, kLibrary, kWeightSync };
  absl::StatusOr<Pinned> Pin(User user);

  // For a read-only tensor that has many views: all that are mapped at one time share a mapping.
  void ShareMappings();

  // Null unless its bytes have been pinned, and may be written.
  std::shared_ptr<const Pinned> retained_pin();

  // After a move, which may have given the tensor other storage.
  void Update(v1::TensorInfo info);

  absl::Status Free();

 private:
  absl::StatusOr<std::shared_ptr<KeptArena>> Keep(const v1::PinResponse& pin);
  void Unpin() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::shared_ptr<Connection> connection_;
  const uint64_t id_;

  Mutex mutex_;  // Never held while waiting for the daemon.
  v1::TensorInfo info_ ABSL_GUARDED_BY(mutex_);
  std::weak_ptr<const Pinned> pinned_ ABSL_GUARDED_BY(mutex_);
  int64_t detach_count_ ABSL_GUARDED_BY(mutex_) = 0;  // How often the handle has lost its storage.
  bool freed_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<std::weak_ptr<std::byte>> shared_mapping_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::internal
