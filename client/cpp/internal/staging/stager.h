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

  // Gives up the cached buffers if that is what it takes.
  absl::StatusOr<Tensor> Allocate(v1::AllocateRequest request);

  // For a collective whose outputs the daemon makes on the GPU of `input`, and which cannot be
  // tried twice. Allocates and frees as much, so that the daemon finds the memory in its pool.
  void MakeRoomOnGpu(const Operand& input, int tensor_count, int copies_in_each);

  // Checks an array, and waits for earlier ops that are to write it. Returns the daemon's tensor
  // that has the same elements, if there is one. Otherwise the array is ready for direct access.
  absl::StatusOr<Operand> Resolve(const Operand& operand, bool for_writing,
                                  absl::Duration timeout = absl::InfiniteDuration());

  // The same for an array, which is not copied if no tensor has it.
  absl::StatusOr<std::optional<Tensor>> FindTensor(
      const Array& array, bool for_writing, absl::Duration timeout = absl::InfiniteDuration());

  struct Buffer {
    Tensor tensor;                      // Of uint8.
    std::shared_ptr<std::byte> mapped;  // Null if the daemon is remote.
    const cuda::Gpu* gpu;
  };

  // Of at least this size, on a GPU or the host. Small ones are cached, which saves two round trips
  // an op; the daemon pools the rest, and can take them back when memory is short. No stream may
  // still use one when it is returned or dropped.
  absl::StatusOr<Buffer> TakeBuffer(int64_t size, const cuda::Gpu* gpu);
  void ReturnBuffer(Buffer buffer);

 private:
  const std::shared_ptr<Connection> connection_;

  Mutex mutex_;
  std::multimap<std::pair<const cuda::Gpu*, int64_t>, Buffer> cached_
      ABSL_GUARDED_BY(mutex_);  // By place and size.
  int64_t cached_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace ferry::internal
