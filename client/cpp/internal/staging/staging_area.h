// Internal: one op's copies on one device. The op's Staging owns it; the Stager lends its buffer.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "client/cpp/internal/staging/stager.h"

namespace ferry::internal {

enum class Use { kRead, kWrite, kReadAndWrite };

// The staged arrays share one buffer in the daemon. On a GPU the area also orders the op with the
// caller's stream, even if it stages no array.
class StagingArea {
 public:
  struct Staged {
    Array array;
    Use use;
    v1::TensorRef* ref;
    int64_t offset = 0;  // In the buffer.
    std::optional<Tensor> slot;
  };

  // `gpu` is null for the host. The stager must outlive this.
  StagingArea(Stager& stager, cuda::Gpu* gpu) : stager_(stager), gpu_(gpu) {}
  StagingArea(const StagingArea&) = delete;
  ~StagingArea();

  std::vector<Staged>& staged() { return staged_; }
  const std::shared_ptr<Lane>& lane() const { return lane_; }

  // Gives each array its slot.
  absl::Status Allocate();

  // On a GPU, the copies go in the caller's stream, and `task` is to wait for them.
  absl::Status CopyIn(v1::TaskOptions& task);

  // Has CopyIn() leave the one array to CopyInLate(), which the op follows through `staged_bytes`.
  // Call that once the call has been started.
  void PutOffCopy(v1::TensorRef& staged_bytes) { staged_bytes_ref_ = &staged_bytes; }
  void CopyInLate();

  // Queues the output copies behind the lane's `done`. Call once the daemon has recorded that.
  absl::Status CopyBackWhenDone();

  // Call once the op has succeeded. On return, the outputs are in their arrays.
  absl::Status Finish();

 private:
  absl::Status QueueCopiesBack();
  void StopWaitingForTheDaemon();

  Stager& stager_;
  cuda::Gpu* const gpu_;
  std::vector<Staged> staged_;
  std::optional<Stager::Buffer> buffer_;
  std::shared_ptr<Lane> lane_;  // Until the GPU is known to have done our copies.
  bool copying_back_ = false;
  v1::TensorRef* staged_bytes_ref_ = nullptr;
  int64_t* staged_bytes_ = nullptr;  // In the buffer.
};

// Refuses outputs that overlap each other.
absl::Status CheckApart(absl::Span<const Array* const> outputs);

// Copy a host array's elements, in row-major order, to and from dense bytes.
void PackOnHost(const Array& array, std::byte* dense);
void UnpackOnHost(const std::byte* dense, const Array& array);

// Copy between a host array and a tensor of as many bytes, after earlier ops on the tensor.
absl::Status Upload(const Array& array, const Tensor& tensor);
absl::Status Download(const Tensor& tensor, const Array& array);

}  // namespace ferry::internal
