// Internal: what a client's ops share in working on its process's own arrays.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "client/cpp/connection.h"
#include "client/cpp/operand.h"

namespace ferry::internal {

// Safe to use from several threads.
class Stager {
 public:
  explicit Stager(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {}

  const std::shared_ptr<Connection>& connection() const { return connection_; }

  // Gives up the cached buffers if that is what it takes.
  absl::StatusOr<Tensor> Allocate(v1::AllocateRequest request);

  // Checks an array, and waits for earlier ops that are to write it. Returns the daemon's tensor
  // that has the same elements, if there is one. Otherwise the array is ready for direct access.
  absl::StatusOr<Operand> Resolve(const Operand& operand, bool for_writing,
                                  absl::Duration timeout = absl::InfiniteDuration());

  // A uint8 tensor of at least this size. Small ones are cached, which saves two round trips an op;
  // the daemon pools the rest, and can take them back when memory is short.
  absl::StatusOr<Tensor> TakeBuffer(int64_t size);
  void ReturnBuffer(Tensor buffer);

 private:
  const std::shared_ptr<Connection> connection_;

  std::mutex mutex_;
  std::multimap<int64_t, Tensor> cached_;  // By size.
  int64_t cached_bytes_ = 0;
};

}  // namespace ferry::internal
