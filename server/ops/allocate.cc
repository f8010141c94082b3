#include "core/wire.h"
#include "server/ops/operands.h"
#include "server/ops/ops.h"

namespace ferry::server::ops {

absl::StatusOr<Op> Allocate(const Caller& caller, v1::AllocateRequest& request,
                            v1::AllocateResponse& response) {
  FERRY_ASSIGN_OR_RETURN(const DType dtype, FromProto(request.dtype()));
  FERRY_ASSIGN_OR_RETURN(const Shape shape, FromProto(request.shape()));
  FERRY_ASSIGN_OR_RETURN(const DeviceId device, DeviceId::Parse(request.device()));
  std::optional<Shard> shard;
  if (request.has_shard()) {
    shard = FromProto(request.shard());
    FERRY_RETURN_IF_ERROR(CheckShard(*shard, shape));
  }
  FERRY_ASSIGN_OR_RETURN(Tensor tensor, caller.client->tensors().Allocate(device, dtype, shape));
  tensor.shard = std::move(shard);
  FERRY_ASSIGN_OR_RETURN(*response.mutable_tensor(), Register(*caller.client, tensor));

  const bool fresh = tensor.storage->fresh;
  const PrepareKernel kernel = {tensor.data(), tensor.bytes(), fresh, request.zeroed() && !fresh};
  return Op{.stream = StreamId::kNone,
            .writes = {tensor},
            .start = RunKernel(tensor.device(), kernel),
            .finish = [client = caller.client, id = response.tensor().id(),
                       storage = tensor.storage](const absl::Status& outcome) {
              if (!outcome.ok()) Abandon(*client, id, *storage);
            }};
}

absl::StatusOr<v1::DescribeResponse> Describe(const Caller& caller,
                                              const v1::DescribeRequest& request) {
  FERRY_ASSIGN_OR_RETURN(const Tensor tensor, caller.client->tensors().Find(request.tensor_id()));
  v1::DescribeResponse response;
  *response.mutable_tensor() = DescribeTensor(request.tensor_id(), tensor);
  return response;
}

absl::StatusOr<v1::FreeResponse> Free(const Caller& caller, const v1::FreeRequest& request) {
  FERRY_RETURN_IF_ERROR(caller.client->tensors().Remove(request.tensor_id()));
  return v1::FreeResponse();
}

}  // namespace ferry::server::ops
