#include "client/cpp/tensor.h"

#include <algorithm>
#include <cstring>
#include <deque>

#include "absl/functional/function_ref.h"
#include "client/cpp/connection.h"
#include "client/cpp/handle.h"
#include "core/limits.h"
#include "core/text.h"
#include "core/wire.h"

namespace ferry {
namespace {

// Moves `size` bytes in chunks, with enough in flight to keep the link busy.
absl::Status Pipeline(
    internal::Connection& connection, int64_t size,
    absl::FunctionRef<v1::Call(int64_t offset, int64_t size)> make_call,
    absl::FunctionRef<absl::Status(int64_t offset, int64_t size, const v1::Result&)> take) {
  constexpr int64_t kChunkBytes = 1 * kMiB;
  constexpr size_t kChunksInFlight = 8;
  const auto size_at = [&](int64_t offset) { return std::min(kChunkBytes, size - offset); };
  std::deque<internal::PendingResult> in_flight;
  int64_t sent = 0;
  int64_t taken = 0;
  do {  // Even for no bytes, so that a freed tensor is an error.
    for (; in_flight.size() < kChunksInFlight && (sent < size || sent == 0); sent += kChunkBytes) {
      in_flight.push_back(connection.Start(make_call(sent, size_at(sent))));
    }
    FERRY_ASSIGN_OR_RETURN(const v1::Result result, connection.Await(std::move(in_flight.front())));
    in_flight.pop_front();
    FERRY_RETURN_IF_ERROR(take(taken, size_at(taken), result));
    taken += kChunkBytes;
  } while (taken < size);
  return absl::OkStatus();
}

}  // namespace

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

std::string Tensor::device() const { return handle_->info().device(); }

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

absl::Status Tensor::Read(void* data, int64_t size) const {
  FERRY_RETURN_IF_ERROR(CheckSize(size));
  internal::Connection& connection = handle_->connection();
  if (connection.mapper() != nullptr) {
    FERRY_ASSIGN_OR_RETURN(const Mapping mapping, MapWhenReady(/*for_writing=*/false));
    std::copy_n(mapping.data(), std::min(size, mapping.size()), static_cast<std::byte*>(data));
    return absl::OkStatus();
  }
  v1::Call call;
  FERRY_RETURN_IF_ERROR(Encode(connection, *call.mutable_read()->mutable_tensor()));
  return Pipeline(
      connection, size,
      [&](int64_t offset, int64_t count) {
        call.mutable_read()->set_offset_bytes(offset);
        call.mutable_read()->set_size_bytes(count);
        return call;
      },
      [&](int64_t offset, int64_t count, const v1::Result& result) {
        const std::string& chunk = result.read().data();
        if (std::ssize(chunk) != count) {
          return absl::DataLossError("the daemon sent a wrong length");
        }
        chunk.copy(static_cast<char*>(data) + offset, count);
        return absl::OkStatus();
      });
}

absl::Status Tensor::Write(const void* data, int64_t size) const {
  if (read_only()) return ReadOnlyError();
  FERRY_RETURN_IF_ERROR(CheckSize(size));
  internal::Connection& connection = handle_->connection();
  if (connection.mapper() != nullptr) {
    FERRY_ASSIGN_OR_RETURN(const Mapping mapping, MapWhenReady(/*for_writing=*/true));
    std::copy_n(static_cast<const std::byte*>(data), std::min(size, mapping.size()),
                mapping.data());
    return absl::OkStatus();
  }
  v1::Call blank;
  FERRY_RETURN_IF_ERROR(Encode(connection, *blank.mutable_write()->mutable_tensor()));
  return Pipeline(
      connection, size,
      [&](int64_t offset, int64_t count) {
        v1::Call call = blank;
        call.mutable_write()->set_offset_bytes(offset);
        call.mutable_write()->mutable_data()->assign(static_cast<const char*>(data) + offset,
                                                     count);
        return call;
      },
      [](int64_t, int64_t, const v1::Result&) { return absl::OkStatus(); });
}

absl::StatusOr<Mapping> Tensor::Map() const {
  if (handle_->connection().mapper() == nullptr) {
    return InvalidArgument(
        "a remote daemon's tensor cannot be mapped; use Read and Write, or "
        "connect to unix:PATH");
  }
  return MapWhenReady(/*for_writing=*/!read_only());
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
  FERRY_ASSIGN_OR_RETURN(const internal::Pinned pinned, handle_->Pin());
  if (!window_) return Mapping(pinned.data, pinned.size);
  const int64_t width = SizeOf(dtype());
  FERRY_RETURN_IF_ERROR(
      CheckViewBounds(window_->offset_bytes / width, numel(), pinned.size / width));
  return Mapping({pinned.data, pinned.data.get() + window_->offset_bytes}, nbytes());
}

absl::Status Tensor::To(const std::string& device) const {
  if (window_) return InvalidArgument("a view cannot change device; move the whole tensor");
  FERRY_RETURN_IF_ERROR(CheckName("device", device));
  v1::Call call;
  call.mutable_move_to_device()->set_tensor_id(handle_->id());
  call.mutable_move_to_device()->set_device(device);
  FERRY_ASSIGN_OR_RETURN(const v1::Result result, handle_->connection().Call(std::move(call)));
  handle_->Update(result.move_to_device().tensor());
  return absl::OkStatus();
}

absl::Status Tensor::Free() const { return handle_->Free(); }

absl::Status Tensor::Encode(const internal::Connection& connection, v1::TensorRef& ref,
                            absl::Duration timeout) const {
  if (&handle_->connection() != &connection) {
    return InvalidArgument(
        "the tensor %s belongs to another client; use it with the one that made it",
        FormatTensor(dtype(), shape()));
  }
  ref = Ref();
  return AwaitClaims(timeout);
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

absl::Status Tensor::CheckSize(int64_t size) const {
  if (size == nbytes()) return absl::OkStatus();
  return InvalidArgument("the buffer has %d bytes, but %s has %d; use a View for a part", size,
                         FormatTensor(dtype(), shape()), nbytes());
}

}  // namespace ferry
