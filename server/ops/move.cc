#include "core/cast_check.h"
#include "server/ops/operands.h"
#include "server/ops/ops.h"

namespace ferry::server::ops {
namespace {

absl::StatusOr<Op> Copy(Client& client, const Tensor& source, const Tensor& destination) {
  // Only a GPU's queue can reach both its own memory and another device's.
  Device& device = destination.device().id().is_gpu() ? destination.device() : source.device();
  Op op = {.reads = {source}, .writes = {destination}};
  if (&source.device() == &destination.device() || source.numel() >= destination.numel()) {
    op.start = RunKernel(device, CastKernel{source.view(), destination.view()});
    return op;
  }
  // The source crosses once, and is broadcast on the other side.
  FERRY_ASSIGN_OR_RETURN(
      const Tensor crossed,
      client.tensors().Allocate(destination.device().id(), source.dtype, source.shape));
  op.start = RunKernel(device, CastKernel{source.view(), crossed.view()});
  RunLast(destination.device(), CastKernel{crossed.view(), destination.view()}, op);
  op.writes.push_back(crossed);
  return op;
}

// Copies `source` into `destination`, and leaves the handle `id` with `replacement`.
//
// The handle changes now, so that ops accepted after this one see it as the move leaves it. If the
// move fails, the handle gets the source back, and those ops fail too.
absl::StatusOr<Op> CopyAndReplace(const std::shared_ptr<Client>& client, uint64_t id,
                                  const Tensor& source, const Tensor& destination,
                                  const Tensor& replacement) {
  FERRY_ASSIGN_OR_RETURN(Op op, Copy(*client, source, destination));
  client->tensors().Replace(id, source.storage.get(), replacement);
  op.writes.push_back(replacement);
  op.finish = [client, id, source, storage = replacement.storage](const absl::Status& outcome) {
    if (outcome.ok()) return;
    storage->abandoned = true;
    client->tensors().Replace(id, storage.get(), source);
  };
  return op;
}

}  // namespace

absl::StatusOr<Op> Move(const Caller& caller, v1::MoveRequest& request,
                        v1::MoveResponse& response) {
  Client& client = *caller.client;
  FERRY_ASSIGN_OR_RETURN(const Tensor source, Resolve(client, request.source(), "the source"));
  FERRY_ASSIGN_OR_RETURN(const Tensor destination,
                         Resolve(client, request.destination(), "the destination"));
  const uint64_t id = request.source().id();
  FERRY_ASSIGN_OR_RETURN(const Tensor whole, client.tensors().Find(id));
  *response.mutable_source() = DescribeTensor(id, whole);
  if (id == request.destination().id() && source.data() == destination.data() &&
      source.dtype == destination.dtype && source.shape == destination.shape) {
    return Op{.start = DoNothing};
  }
  if (!request.keep_source()) {
    if (request.source().has_view()) {
      return InvalidArgument("the source is a view, which cannot be emptied; move a whole tensor");
    }
    if (id == request.destination().id()) {
      return InvalidArgument("the destination is a view of the source; use separate memory");
    }
  }
  FERRY_RETURN_IF_ERROR(CheckMove(source.view(), destination.view()));
  if (request.keep_source()) {
    if (Overlap(source, destination)) return CheckSeparate(source, destination);
    return Copy(client, source, destination);
  }

  FERRY_ASSIGN_OR_RETURN(Tensor emptied,
                         client.tensors().Allocate(source.device().id(), source.dtype, {0}));
  emptied.shard = source.shard;
  *response.mutable_source() = DescribeTensor(id, emptied);
  return CopyAndReplace(caller.client, id, source, destination, emptied);
}

absl::StatusOr<Op> MoveToDevice(const Caller& caller, v1::MoveToDeviceRequest& request,
                                v1::MoveToDeviceResponse& response) {
  TensorTable& tensors = caller.client->tensors();
  const uint64_t id = request.tensor_id();
  FERRY_ASSIGN_OR_RETURN(const Tensor source, tensors.Find(id));
  FERRY_ASSIGN_OR_RETURN(const DeviceId device, DeviceId::Parse(request.device()));
  if (device == source.device().id()) {
    *response.mutable_tensor() = DescribeTensor(id, source);
    return Op{.start = DoNothing};
  }
  FERRY_ASSIGN_OR_RETURN(Tensor moved, tensors.Allocate(device, source.dtype, source.shape));
  moved.shard = source.shard;
  *response.mutable_tensor() = DescribeTensor(id, moved);
  return CopyAndReplace(caller.client, id, source, moved, moved);
}

}  // namespace ferry::server::ops
