#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/time/time.h"
#include "absl/types/span.h"
#include "core/shape.h"
#include "core/status.h"

namespace ferry {

namespace v1 {
class TensorInfo;
class TensorRef;
}  // namespace v1
namespace cuda {
class Gpu;
}
namespace internal {
class Connection;
class Handle;
class PackedState;
class Stager;
class Staging;
class StagingArea;
class WeightSync;
}  // namespace internal

// A tensor's own bytes, in this process. They stay valid, and are not reused, for as long as any
// copy of this lives, even after the tensor has been moved or freed or the client has gone. On
// a GPU, data() is a device pointer, which also stays valid for the work already in any stream.
class Mapping {
 public:
  std::byte* data() const { return data_.get(); }
  int64_t size() const { return size_; }

  // The CUDA device, in this process's numbering. Absent if no bytes are on a GPU.
  std::optional<int> gpu() const { return gpu_; }

  template <typename T>
  absl::Span<T> As() const {
    return {reinterpret_cast<T*>(data()), size_ / sizeof(T)};
  }

 private:
  friend class Tensor;
  Mapping(std::shared_ptr<std::byte> data, int64_t size, std::optional<int> gpu)
      : data_(std::move(data)), size_(size), gpu_(gpu) {}

  std::shared_ptr<std::byte> data_;
  int64_t size_;
  std::optional<int> gpu_;
};

// A dense, row-major tensor in the daemon, or a contiguous view of one. Copies refer to the same
// tensor, which is freed with the last of them. Any thread may call any method.
class Tensor {
 public:
  DType dtype() const;
  Shape shape() const;
  std::string device() const;
  std::optional<Shard> shard() const;  // A view has none.
  int64_t numel() const { return ElementCount(shape()); }
  int64_t nbytes() const { return numel() * SizeOf(dtype()); }

  // Other ranks share its bytes, and no op may write to it.
  bool read_only() const;

  // Equal for two views that start at the same byte of the same tensor.
  std::pair<const void*, int64_t> identity() const {
    return {handle_.get(), window_ ? window_->offset_bytes : 0};
  }

  // The elements from `offset` on, in another shape. With a dtype, the bytes are read as that, and
  // `offset` counts its elements. The view follows the handle: after a move has emptied the tensor,
  // using it is an error.
  absl::StatusOr<Tensor> View(int64_t offset, Shape shape, std::optional<DType> dtype = {}) const;

  // Copy all the bytes to or from host memory, after earlier ops on them. `size` must be nbytes().
  absl::Status Read(void* data, int64_t size) const;
  absl::Status Write(const void* data, int64_t size) const;

  // The bytes without a copy, once earlier ops on them have ended. Needs a daemon on this node.
  // Wait for any later op on the tensor before touching them again. A write to the mapping of a
  // read-only tensor changes only that mapping.
  absl::StatusOr<Mapping> Map() const;

  // Moves it to "cpu" or "cuda:N", under the same handle.
  absl::Status To(const std::string& device) const;

  // Frees it now, for all copies and views. Repeating it is harmless.
  absl::Status Free() const;

 private:
  friend class Client;
  friend class Group;
  friend class internal::PackedState;
  friend class internal::WeightSync;
  friend class internal::Stager;
  friend class internal::Staging;
  friend class internal::StagingArea;
  struct Window {
    int64_t offset_bytes;
    Shape shape;
    DType dtype;
  };

  explicit Tensor(std::shared_ptr<internal::Handle> handle) : handle_(std::move(handle)) {}

  Tensor(std::shared_ptr<internal::Connection> connection, const v1::TensorInfo& info);

  // Refuses a tensor of another connection, whose handle could name something else on this one.
  // Since every op does this first, it also has the op wait for staged outputs within the tensor.
  absl::Status Admit(const internal::Connection& connection,
                     absl::Duration timeout = absl::InfiniteDuration()) const;
  v1::TensorRef Ref() const;

  // Admit() and Ref(), for an op without a Staging. Also waits for the caller's GPU stream.
  absl::Status Encode(const internal::Connection& connection, v1::TensorRef& ref) const;

  // Null unless it is on a GPU, and the program's streams may use it.
  cuda::Gpu* mapped_gpu() const;

  // Wait for earlier ops on these bytes: those that write through a mapping, and the daemon's.
  absl::Status AwaitClaims(absl::Duration timeout = absl::InfiniteDuration()) const;
  absl::Status AwaitDaemon(bool for_writing,
                           absl::Duration timeout = absl::InfiniteDuration()) const;

  // Copies in or out, as `writing` says.
  absl::Status Transfer(std::byte* data, int64_t size, bool writing) const;
  absl::Status TransferThrough(const Tensor& bounce, std::byte* data, bool writing) const;
  absl::StatusOr<Mapping> MapWhenReady(bool for_writing) const;

  std::shared_ptr<internal::Handle> handle_;
  std::optional<Window> window_;
};

}  // namespace ferry
