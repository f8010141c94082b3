#include "client/cpp/tensor.h"

#include "client/cpp/internal/memory/handle.h"
#include "client/cpp/internal/rpc/connection.h"
#include "core/text.h"
#include "core/wire.h"

namespace ferry {
Tensor::Tensor(std::shared_ptr<internal::Connection> connection, const v1::TensorInfo& info)
    : handle_(std::make_shared<internal::Handle>(std::move(connection), info)) {}

DType Tensor::dtype() const {
  return window_ ? window_->dtype : static_cast<DType>(handle_->info().dtype());
}

Shape Tensor::shape() const {
  if (window_) return window_->shape;
  const v1::TensorInfo info = handle_->info();
  return {info.shape().begin(), info.shape().end()};
}

std::string Tensor::device() const {
  return handle_->connection().gpus().OwnName(handle_->info().device());
}

std::optional<Shard> Tensor::shard() const {
  const v1::TensorInfo info = handle_->info();
  if (window_ || !info.has_shard()) return std::nullopt;
  return FromProto(info.shard());
}

bool Tensor::read_only() const { return handle_->info().read_only(); }

absl::StatusOr<Tensor> Tensor::View(int64_t offset, Shape shape, std::optional<DType> dtype) const {
  const DType viewed = dtype.value_or(this->dtype());
  const int64_t width = SizeOf(viewed);
  FERRY_RETURN_IF_ERROR(CheckShape(shape));
  FERRY_RETURN_IF_ERROR(CheckViewBounds(offset, ElementCount(shape), nbytes() / width));
  const int64_t start = window_ ? window_->offset_bytes : 0;
  if (start % width != 0) {
    return InvalidArgument("this view starts at byte %d, where no %s can; view the whole tensor",
                           start, NameOf(viewed));
  }
  Tensor view = *this;
  view.window_ = {start + offset * width, std::move(shape), viewed};
  return view;
}

absl::StatusOr<Mapping> Tensor::Map() const {
  if (handle_->connection().mapper() == nullptr) {
    return InvalidArgument(
        "a remote daemon's tensor cannot be mapped; use Read and Write, or "
        "connect to unix:PATH");
  }
  FERRY_ASSIGN_OR_RETURN(Mapping mapping, MapWhenReady(/*for_writing=*/!read_only()));
  FERRY_RETURN_IF_ERROR(handle_->connection().late_errors().Take());
  return mapping;
}

absl::Status Tensor::AwaitClaims(absl::Duration timeout) const {
  const std::shared_ptr<const internal::Pinned> pinned = handle_->retained_pin();
  if (pinned == nullptr) return absl::OkStatus();
  std::byte* const start = pinned->data.get() + (window_ ? window_->offset_bytes : 0);
  return handle_->connection().AwaitClaims({start, dtype(), shape()}, timeout);
}

absl::Status Tensor::AwaitDaemon(bool for_writing, absl::Duration timeout) const {
  FERRY_ASSIGN_OR_RETURN(const bool busy, handle_->connection().IsBusy());
  if (!busy) return absl::OkStatus();
  v1::Call call;
  *call.mutable_synchronize()->mutable_tensor() = Ref();
  call.mutable_synchronize()->set_for_writing(for_writing);
  if (timeout != absl::InfiniteDuration()) {
    *call.mutable_synchronize()->mutable_task()->mutable_timeout() = ToProto(timeout);
  }
  return handle_->connection().Call(std::move(call)).status();
}

absl::StatusOr<Mapping> Tensor::MapWhenReady(bool for_writing) const {
  FERRY_RETURN_IF_ERROR(AwaitClaims());
  FERRY_RETURN_IF_ERROR(AwaitDaemon(for_writing));
  FERRY_ASSIGN_OR_RETURN(const internal::Pinned pinned,
                         handle_->Pin(internal::Handle::User::kProgram));
  std::optional<int> gpu;
  if (pinned.gpu != nullptr) gpu = pinned.gpu->info().ordinal;
  if (!window_) return Mapping(pinned.data, pinned.size, gpu);
  const int64_t width = SizeOf(dtype());
  FERRY_RETURN_IF_ERROR(
      CheckViewBounds(window_->offset_bytes / width, numel(), pinned.size / width));
  return Mapping({pinned.data, pinned.data.get() + window_->offset_bytes}, nbytes(), gpu);
}

absl::Status Tensor::To(const std::string& device) const {
  if (window_) return InvalidArgument("a view cannot change device; move the whole tensor");
  FERRY_RETURN_IF_ERROR(CheckName("device", device));
  internal::Connection& connection = handle_->connection();
  v1::TensorRef ref;
  FERRY_RETURN_IF_ERROR(Encode(connection, ref));
  v1::Call call;
  call.mutable_move_to_device()->set_tensor_id(ref.id());
  FERRY_ASSIGN_OR_RETURN(*call.mutable_move_to_device()->mutable_device(),
                         connection.gpus().DaemonName(device));
  FERRY_ASSIGN_OR_RETURN(const v1::Result result, connection.Call(std::move(call)));
  handle_->Update(result.move_to_device().tensor());
  return absl::OkStatus();
}

absl::Status Tensor::Free() const { return handle_->Free(); }

absl::Status Tensor::Admit(const internal::Connection& connection, absl::Duration timeout) const {
  if (&handle_->connection() != &connection) {
    return InvalidArgument(
        "the tensor %s belongs to another client; use it with the one that made it",
        FormatTensor(dtype(), shape()));
  }
  return AwaitClaims(timeout);
}

absl::Status Tensor::Encode(const internal::Connection& connection, v1::TensorRef& ref) const {
  FERRY_RETURN_IF_ERROR(Admit(connection));
  ref = Ref();
  cuda::Gpu* const gpu = mapped_gpu();
  if (gpu == nullptr) return absl::OkStatus();
  FERRY_ASSIGN_OR_RETURN(const auto stream, handle_->connection().gpus().CallersStream(*gpu));
  return stream->Synchronize();
}

cuda::Gpu* Tensor::mapped_gpu() const {
  const std::shared_ptr<const internal::Pinned> pinned = handle_->retained_pin();
  return pinned == nullptr ? nullptr : pinned->gpu;
}

v1::TensorRef Tensor::Ref() const {
  v1::TensorRef ref;
  ref.set_id(handle_->id());
  if (window_) {
    ref.mutable_view()->set_offset(window_->offset_bytes / SizeOf(window_->dtype));
    ref.mutable_view()->set_dtype(ToProto(window_->dtype));
    *ref.mutable_view()->mutable_shape() = ToProto(window_->shape);
  }
  return ref;
}

}  // namespace ferry
