#include "client/cpp/internal/staging/stager.h"

#include <algorithm>
#include <bit>

#include "client/cpp/internal/memory/deferred_free.h"
#include "client/cpp/internal/memory/handle.h"
#include "core/limits.h"

namespace ferry::internal {
namespace {

constexpr int64_t kSmallestBuffer = 4 * kKiB;
constexpr int64_t kLargestCachedBuffer = 1 * kMiB;
constexpr int64_t kMostCachedBytes = 8 * kMiB;

}  // namespace

absl::StatusOr<Tensor> Stager::Allocate(v1::AllocateRequest request) {
  v1::Call call;
  *call.mutable_allocate() = std::move(request);
  absl::StatusOr<v1::Result> result = connection_->Call(call);
  if (absl::IsResourceExhausted(result.status())) {
    {
      const MutexLock lock(mutex_);
      cached_.clear();
      cached_bytes_ = 0;
    }
    FlushDeferredFrees();
    result = connection_->Await(connection_->Start(call));
  }
  FERRY_RETURN_IF_ERROR(result.status());
  return Tensor(connection_, result->allocate().tensor());
}

void Stager::MakeRoomOnGpu(const Operand& input, int tensor_count, int copies_in_each) {
  // Errors are ignored here, since the collective itself reports them.
  if (!connection_->gpus().can_free_cache()) return;
  const std::string device = std::visit([](const auto& any) { return any.device(); }, input);
  const auto* array = std::get_if<Array>(&input);
  if (device == "cpu" || (array != nullptr && !CheckArray(*array).ok())) return;
  const absl::StatusOr<std::string> daemon_name = connection_->gpus().DaemonName(device);
  if (!daemon_name.ok()) return;
  v1::AllocateRequest request;
  request.set_dtype(v1::DTYPE_UINT8);
  request.add_shape(copies_in_each);
  request.add_shape(std::visit([](const auto& any) { return any.nbytes(); }, input));
  request.set_device(*daemon_name);
  std::vector<Tensor> held;
  while (std::ssize(held) < tensor_count) {
    absl::StatusOr<Tensor> tensor = Allocate(request);
    if (!tensor.ok()) return;
    held.push_back(*std::move(tensor));
  }
}

absl::StatusOr<Operand> Stager::Resolve(const Operand& operand, bool for_writing,
                                        absl::Duration timeout) {
  const auto* array = std::get_if<Array>(&operand);
  if (array == nullptr) return operand;
  FERRY_ASSIGN_OR_RETURN(std::optional<Tensor> tensor, FindTensor(*array, for_writing, timeout));
  if (tensor) return *std::move(tensor);
  return operand;
}

absl::StatusOr<std::optional<Tensor>> Stager::FindTensor(const Array& array, bool for_writing,
                                                         absl::Duration timeout) {
  FERRY_RETURN_IF_ERROR(connection_->IsBusy().status());
  FERRY_RETURN_IF_ERROR(CheckArray(array));
  if (for_writing) FERRY_RETURN_IF_ERROR(CheckWritable(array));
  FERRY_RETURN_IF_ERROR(connection_->AwaitClaims(array, timeout));

  const Extent extent = ExtentOf(array);
  ArenaMapper* const mapper = connection_->mapper();
  const std::shared_ptr<const Pinned> pinned = mapper ? mapper->Find(extent.begin) : nullptr;
  std::shared_ptr<Handle> handle = pinned ? pinned->handle.lock() : nullptr;
  if (handle == nullptr) return std::nullopt;

  const Tensor tensor(std::move(handle));
  const auto start =
      static_cast<int64_t>(extent.begin - reinterpret_cast<uintptr_t>(pinned->data.get()));
  const int64_t width = SizeOf(array.dtype);
  if (IsDense(array) && start % width == 0) {
    return tensor.View(start / width, array.shape, array.dtype);
  }
  FERRY_ASSIGN_OR_RETURN(
      const Tensor spanned,
      tensor.View(start, {static_cast<int64_t>(extent.end - extent.begin)}, DType::kUInt8));
  FERRY_RETURN_IF_ERROR(spanned.AwaitDaemon(for_writing, timeout));
  return std::nullopt;
}

absl::StatusOr<Stager::Buffer> Stager::TakeBuffer(int64_t size, const cuda::Gpu* gpu) {
  if (size <= kLargestCachedBuffer) {
    size = static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max(size, kSmallestBuffer)));
    const MutexLock lock(mutex_);
    if (auto buffer = cached_.extract({gpu, size})) {
      cached_bytes_ -= size;
      return std::move(buffer.mapped());
    }
  }
  v1::AllocateRequest request;
  request.set_dtype(v1::DTYPE_UINT8);
  request.add_shape(size);
  if (gpu != nullptr) {
    FERRY_ASSIGN_OR_RETURN(*request.mutable_device(),
                           connection_->gpus().DaemonName(gpu->info().device));
  }
  FERRY_ASSIGN_OR_RETURN(Tensor tensor, Allocate(std::move(request)));
  if (connection_->mapper() == nullptr) return Buffer{std::move(tensor), nullptr, gpu};
  FERRY_ASSIGN_OR_RETURN(const Pinned pinned, tensor.handle_->Pin(Handle::User::kLibrary));
  return Buffer{std::move(tensor), pinned.data, gpu};
}

void Stager::ReturnBuffer(Buffer buffer) {
  const int64_t size = buffer.tensor.nbytes();
  const MutexLock lock(mutex_);
  if (size > kLargestCachedBuffer || cached_bytes_ + size > kMostCachedBytes) return;
  const std::pair key(buffer.gpu, size);
  cached_.emplace(key, std::move(buffer));
  cached_bytes_ += size;
}

}  // namespace ferry::internal
