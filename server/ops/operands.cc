#include "server/ops/operands.h"

#include "core/wire.h"

namespace ferry::server {
namespace {

absl::StatusOr<Tensor> Lookup(Client& client, const v1::TensorRef& ref) {
  FERRY_ASSIGN_OR_RETURN(Tensor tensor, client.tensors().Find(ref.id()));
  if (!ref.has_view()) return tensor;
  FERRY_ASSIGN_OR_RETURN(Shape shape, FromProto(ref.view().shape()));
  DType dtype = tensor.dtype;
  if (ref.view().dtype() != v1::DTYPE_UNSPECIFIED) {
    FERRY_ASSIGN_OR_RETURN(dtype, FromProto(ref.view().dtype()));
  }
  FERRY_RETURN_IF_ERROR(
      CheckViewBounds(ref.view().offset(), ElementCount(shape), tensor.bytes() / SizeOf(dtype)));
  return Tensor{.dtype = dtype,
                .shape = std::move(shape),
                .storage = std::move(tensor.storage),
                .offset_bytes = ref.view().offset() * SizeOf(dtype),
                .read_only = tensor.read_only};
}

}  // namespace

absl::StatusOr<Tensor> Resolve(Client& client, const v1::TensorRef& ref, absl::string_view role) {
  if (ref.id() == 0) return InvalidArgument("%s is missing; give a tensor's id", role);
  absl::StatusOr<Tensor> tensor = Lookup(client, ref);
  FERRY_RETURN_IF_ERROR(Annotate(tensor.status(), role));
  return tensor;
}

v1::TensorInfo DescribeTensor(uint64_t id, const Tensor& tensor) {
  v1::TensorInfo info;
  info.set_id(id);
  info.set_dtype(ToProto(tensor.dtype));
  *info.mutable_shape() = ToProto(tensor.shape);
  info.set_device(tensor.device().id().ToString());
  if (tensor.shard) *info.mutable_shard() = ToProto(*tensor.shard);
  info.set_read_only(tensor.read_only);
  return info;
}

absl::StatusOr<v1::TensorInfo> Register(Client& client, const Tensor& tensor) {
  FERRY_ASSIGN_OR_RETURN(const uint64_t id, client.tensors().Add(tensor));
  return DescribeTensor(id, tensor);
}

void Abandon(Client& client, uint64_t id, Storage& storage) {
  storage.abandoned = true;
  client.tensors().Remove(id).IgnoreError();
}

absl::Status CheckSeparate(const Tensor& source, const Tensor& destination) {
  if (&source.device() != &destination.device()) {
    return DevicesDifferError(source.device().id().ToString(),
                              destination.device().id().ToString());
  }
  if (Overlap(source, destination)) {
    return InvalidArgument("the source and the destination overlap; use separate memory");
  }
  return absl::OkStatus();
}

}  // namespace ferry::server
