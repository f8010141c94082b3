// Internal: staging copies a program's arrays to and from buffers that the daemon can reach.
// A Stager, one per client, caches those buffers and finds the arrays that need no copy.
// A Staging, one per op, stages the op's operands, with one StagingArea per device.
#pragma once

#include <map>
#include <memory>

#include "client/cpp/internal/rpc/connection.h"
#include "client/cpp/operand.h"
#include "core/mutex.h"

namespace ferry::internal {

// Safe to use from several threads.
class Stager {
 public:
  explicit Stager(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {}

  const std::shared_ptr<Connection>& connection() const { return connection_; }

  // If memory is short, frees the cached buffers and retries once.
  absl::StatusOr<Tensor> Allocate(v1::AllocateRequest request);

  // Call before a collective whose outputs the daemon allocates on `input`'s GPU, since it cannot
  // be retried. Allocates and frees that much memory, so that the daemon finds it in its pool.
  void MakeRoomOnGpu(const Operand& input, int tensor_count, int copies_in_each);

  // Checks an array, and waits for earlier ops that are to write it. Returns the daemon's tensor
  // that has the same elements, if there is one. Otherwise the array is ready for direct access.
  absl::StatusOr<Operand> Resolve(const Operand& operand, bool for_writing,
                                  absl::Duration timeout = absl::InfiniteDuration());

  // Resolve() for an array. Nullopt if no tensor of the daemon has the same elements.
  absl::StatusOr<std::optional<Tensor>> FindTensor(
      const Array& array, bool for_writing, absl::Duration timeout = absl::InfiniteDuration());

  struct Buffer {
    Tensor tensor;                      // Of uint8.
    std::shared_ptr<std::byte> mapped;  // Null if the daemon is remote.
    const cuda::Gpu* gpu;
  };

  // A buffer of at least `size` bytes, on the host if `gpu` is null. Small buffers are cached here,
  // which saves two round trips per op; the daemon pools the rest, and can reclaim them. No stream
  // may still be using a buffer when it is returned or dropped.
  absl::StatusOr<Buffer> TakeBuffer(int64_t size, const cuda::Gpu* gpu);
  void ReturnBuffer(Buffer buffer);

 private:
  const std::shared_ptr<Connection> connection_;

  Mutex mutex_;
  // By GPU and size.
  std::multimap<std::pair<const cuda::Gpu*, int64_t>, Buffer> cached_ ABSL_GUARDED_BY(mutex_);
  int64_t cached_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace ferry::internal
