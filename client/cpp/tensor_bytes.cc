// A tensor's Read and Write: by its mapping, through a mapped tensor of the host's, or by messages.
#include <algorithm>
#include <deque>

#include "client/cpp/internal/memory/handle.h"
#include "client/cpp/internal/rpc/connection.h"
#include "client/cpp/tensor.h"
#include "core/limits.h"

namespace ferry {
namespace {

constexpr int64_t kMessageBytes = 1 * kMiB;
constexpr int64_t kBounceBytes = 32 * kMiB;

v1::Call MessageFor(const v1::TensorRef& tensor, const std::byte* data, int64_t offset,
                    int64_t size, bool writing) {
  v1::Call call;
  if (writing) {
    *call.mutable_write()->mutable_tensor() = tensor;
    call.mutable_write()->set_offset_bytes(offset);
    call.mutable_write()->mutable_data()->assign(reinterpret_cast<const char*>(data) + offset,
                                                 size);
  } else {
    *call.mutable_read()->mutable_tensor() = tensor;
    call.mutable_read()->set_offset_bytes(offset);
    call.mutable_read()->set_size_bytes(size);
  }
  return call;
}

// With enough in flight to keep the link busy.
absl::Status TransferByMessages(internal::Connection& connection, const v1::TensorRef& tensor,
                                std::byte* data, int64_t size, bool writing) {
  constexpr size_t kMostInFlight = 8;
  const auto size_at = [&](int64_t offset) { return std::min(kMessageBytes, size - offset); };
  std::deque<internal::PendingResult> in_flight;
  int64_t sent = 0;
  int64_t taken = 0;
  do {  // Even for no bytes, so that a freed tensor is an error.
    for (; in_flight.size() < kMostInFlight && (sent < size || sent == 0); sent += kMessageBytes) {
      in_flight.push_back(connection.Start(MessageFor(tensor, data, sent, size_at(sent), writing)));
    }
    FERRY_ASSIGN_OR_RETURN(const v1::Result result, connection.Await(std::move(in_flight.front())));
    in_flight.pop_front();
    const std::string& chunk = result.read().data();
    if (!writing && std::ssize(chunk) != size_at(taken)) {
      return absl::DataLossError("the daemon sent a wrong length");
    }
    chunk.copy(reinterpret_cast<char*>(data) + taken, chunk.size());
    taken += kMessageBytes;
  } while (taken < size);
  return absl::OkStatus();
}

}  // namespace

absl::Status Tensor::Read(void* data, int64_t size) const {
  FERRY_RETURN_IF_ERROR(Transfer(static_cast<std::byte*>(data), size, /*writing=*/false));
  return handle_->connection().late_errors().Take();
}

absl::Status Tensor::Write(const void* data, int64_t size) const {
  if (read_only()) return ReadOnlyError();
  return Transfer(static_cast<std::byte*>(const_cast<void*>(data)), size, /*writing=*/true);
}

absl::Status Tensor::Transfer(std::byte* data, int64_t size, bool writing) const {
  if (size != nbytes()) {
    return InvalidArgument("the buffer has %d bytes, but %s has %d; use a View for a part", size,
                           FormatTensor(dtype(), shape()), nbytes());
  }
  internal::Connection& connection = handle_->connection();
  if (connection.mapper() != nullptr && device() == "cpu") {
    FERRY_ASSIGN_OR_RETURN(const Mapping mapping, MapWhenReady(writing));
    size = std::min(size, mapping.size());
    writing ? std::copy_n(data, size, mapping.data()) : std::copy_n(mapping.data(), size, data);
    return absl::OkStatus();
  }
  v1::TensorRef ref;
  FERRY_RETURN_IF_ERROR(Encode(connection, ref));
  // The daemon copies to and from the GPU, so that this process needs no context there.
  if (connection.mapper() != nullptr && size > kMessageBytes) {
    v1::Call call;
    call.mutable_allocate()->set_dtype(v1::DTYPE_UINT8);
    call.mutable_allocate()->add_shape(std::min(size, kBounceBytes));
    const absl::StatusOr<v1::Result> made = connection.Call(std::move(call));
    if (made.ok()) {
      return TransferThrough(Tensor({handle_, &connection}, made->allocate().tensor()), data,
                             writing);
    }
    if (!absl::IsResourceExhausted(made.status())) return made.status();
  }
  return TransferByMessages(connection, ref, data, size, writing);
}

absl::Status Tensor::TransferThrough(const Tensor& bounce, std::byte* data, bool writing) const {
  FERRY_ASSIGN_OR_RETURN(const Mapping mapping, bounce.MapWhenReady(/*for_writing=*/true));
  for (int64_t offset = 0; offset < nbytes(); offset += mapping.size()) {
    const int64_t size = std::min(mapping.size(), nbytes() - offset);
    FERRY_ASSIGN_OR_RETURN(const Tensor far, View(offset, {size}, DType::kUInt8));
    FERRY_ASSIGN_OR_RETURN(const Tensor near, bounce.View(0, {size}));
    v1::Call call;
    call.mutable_move()->set_keep_source(true);
    *call.mutable_move()->mutable_source() = (writing ? near : far).Ref();
    *call.mutable_move()->mutable_destination() = (writing ? far : near).Ref();
    if (writing) std::copy_n(data + offset, size, mapping.data());
    FERRY_RETURN_IF_ERROR(handle_->connection().Call(std::move(call)).status());
    if (!writing) std::copy_n(mapping.data(), size, data + offset);
  }
  return absl::OkStatus();
}

}  // namespace ferry
